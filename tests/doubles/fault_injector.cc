// Preloaded into gradmesh's programs, it strikes inside chosen calls. A file in $FAULT_DIRECTORY
// that is named after a call arms it. It has three lines: an action, a part of the command line of
// the processes that it is for, and a part of the path that the call must be about. The actions
// are:
//   kill, stop, sleep SECONDS   once, before the call
//   fail ERRNO, drop            in place of the call, for as long as the file is there
// Each strike adds a line with the process's id to CALL.fired.

#include <dlfcn.h>
#include <mpi.h>
#include <unistd.h>

#include <algorithm>
#include <cerrno>
#include <chrono>
#include <csignal>
#include <filesystem>
#include <fstream>
#include <string>
#include <thread>

namespace {

bool IsThisProcess(const std::string& part) {
  std::string command;
  std::getline(std::ifstream("/proc/self/cmdline"), command, '\n');
  std::ranges::replace(command, '\0', ' ');
  return command.find(part) != std::string::npos;
}

std::string PathOf(int descriptor) {
  std::error_code error;
  return std::filesystem::read_symlink("/proc/self/fd/" + std::to_string(descriptor), error);
}

// Returns whether to leave out the call.
template <typename Path>
bool Strike(const char* call, Path path) {
  static const char* const directory = std::getenv("FAULT_DIRECTORY");
  if (directory == nullptr) return false;
  const std::string name = std::string(directory) + "/" + call;
  if (access(name.c_str(), F_OK) != 0) return false;
  std::string action;
  std::string process;
  std::string place;
  std::getline(std::getline(std::getline(std::ifstream(name), action), process), place);
  if (action.empty() || !IsThisProcess(process) ||
      std::string(path()).find(place) == std::string::npos) {
    return false;
  }

  const bool lasts = action == "drop" || action.starts_with("fail ");
  if (!lasts && unlink(name.c_str()) != 0) return false;
  std::ofstream(name + ".fired", std::ios::app) << getpid() << '\n';
  if (action == "kill" || action == "stop") kill(getpid(), action == "kill" ? SIGKILL : SIGSTOP);
  if (action.starts_with("sleep ")) {
    std::this_thread::sleep_for(std::chrono::duration<double>(std::stod(action.substr(6))));
  }
  if (action.starts_with("fail ")) errno = std::stoi(action.substr(5));
  return lasts;
}

template <typename Function>
Function* Real(const char* name) {
  return reinterpret_cast<Function*>(dlsym(RTLD_NEXT, name));
}

const char* NoPath() { return ""; }

}  // namespace

// NOLINTBEGIN(readability-inconsistent-declaration-parameter-name)
extern "C" {

ssize_t pwrite(int descriptor, const void* bytes, size_t count, off_t offset) {
  static const auto real = Real<decltype(pwrite)>("pwrite");
  return Strike("pwrite", [&] { return PathOf(descriptor); })
             ? -1
             : real(descriptor, bytes, count, offset);
}

int fsync(int descriptor) {
  static const auto real = Real<decltype(fsync)>("fsync");
  return Strike("fsync", [&] { return PathOf(descriptor); }) ? -1 : real(descriptor);
}

int rename(const char* from, const char* to) noexcept {
  static const auto real = Real<int(const char*, const char*)>("rename");
  return Strike("rename", [&] { return std::string(to) + "$"; }) ? -1 : real(from, to);
}

int MPI_Isend(const void* data, int count, MPI_Datatype type, int peer, int tag, MPI_Comm comm,
              MPI_Request* request) {
  static const auto real = Real<decltype(MPI_Isend)>("MPI_Isend");
  return real(data, count, type, Strike("MPI_Isend", NoPath) ? MPI_PROC_NULL : peer, tag, comm,
              request);
}

// The matrix product of a step.
void sgemm_(void* a, void* b, void* c, void* d, void* e, void* f, void* g, void* h, void* i,
            void* j, void* k, void* l, void* m) {
  static const auto real = Real<decltype(sgemm_)>("sgemm_");
  Strike("sgemm", NoPath);
  real(a, b, c, d, e, f, g, h, i, j, k, l, m);
}

}  // extern "C"
// NOLINTEND(readability-inconsistent-declaration-parameter-name)
