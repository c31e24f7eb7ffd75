// This library is preloaded into gradmesh's programs, and injects faults into chosen calls. A file
// in $FAULT_DIRECTORY that is named after a call arms it. The name "storage" stands for every call
// that opens, looks for, writes, syncs or renames a file, SQLite's included. The name
// "no_space" stands for a write that a full disk has refused, and is for the action `watch`.
//
// The file has three lines: an action, a part of the command line of the processes that it is for,
// and a part of the path that the call must be about. The actions are:
//   kill, stop, sleep SECONDS   happen once, before the call
//   hang                        blocks each call for as long as the file is there
//   fail ERRNO, drop            replace each call for as long as the file is there
//   slow SECONDS                delays each call for as long as the file is there
//   watch                       changes nothing, and so only shows that the call is made
// Each action but `slow` adds a line with the process's id to CALL.fired.
//
// If $NFS_DIRECTORY is set, each process is a host of its own that has this folder from NFS: its
// writes are extended to whole pages, and no other process sees its locks on directories. For each
// write there, $FAULT_DIRECTORY/writers gets a line with the process's id and the path.

#include <dlfcn.h>
#include <mpi.h>
#include <pthread.h>
#include <sys/file.h>
#include <sys/stat.h>
#include <sys/syscall.h>
#include <unistd.h>

#include <algorithm>
#include <cerrno>
#include <chrono>
#include <csignal>
#include <cstdarg>
#include <filesystem>
#include <fstream>
#include <map>
#include <mutex>
#include <string>
#include <thread>

#include "tests/doubles/nfs_pages.h"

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

// This makes the system call itself, because this library replaces `access`.
bool IsArmed(const std::string& file) { return syscall(SYS_access, file.c_str(), F_OK) == 0; }

void SleepAsIn(const std::string& action) {
  const double seconds = std::stod(action.substr(action.find(' ')));
  std::this_thread::sleep_for(std::chrono::duration<double>(seconds));
}

// Injects the fault that is armed for this call, if any. Returns whether to leave out the call.
template <typename Path>
bool Strike(const char* call, Path path) {
  static const char* const directory = std::getenv("FAULT_DIRECTORY");
  if (directory == nullptr) return false;
  const std::string name = std::string(directory) + "/" + call;
  if (!IsArmed(name)) return false;
  std::string action;
  std::string process;
  std::string place;
  std::getline(std::getline(std::getline(std::ifstream(name), action), process), place);
  if (action.empty() || !IsThisProcess(process) ||
      std::string(path()).find(place) == std::string::npos) {
    return false;
  }

  if (action.starts_with("slow ")) {
    SleepAsIn(action);
    return false;
  }
  const bool replaces = action == "drop" || action.starts_with("fail ");
  const bool lasts = replaces || action == "hang" || action == "watch";
  if (!lasts && unlink(name.c_str()) != 0) return false;
  std::ofstream(name + ".fired", std::ios::app) << getpid() << '\n';
  if (action == "kill" || action == "stop") kill(getpid(), action == "kill" ? SIGKILL : SIGSTOP);
  if (action.starts_with("sleep ")) SleepAsIn(action);
  while (action == "hang" && IsArmed(name)) {
    std::this_thread::sleep_for(std::chrono::milliseconds(10));
  }
  if (action.starts_with("fail ")) errno = std::stoi(action.substr(5));
  return replaces;
}

template <typename Function>
Function* Real(const char* name) {
  return reinterpret_cast<Function*>(dlsym(RTLD_NEXT, name));
}

const char* NoPath() { return ""; }

bool StrikeStorage(const char* path) {
  return Strike("storage", [&] { return path; });
}

bool StrikeStorage(int descriptor) {
  return Strike("storage", [&] { return PathOf(descriptor); });
}

// This process as a client of the NFS server that has $NFS_DIRECTORY.
class NfsHost {
 public:
  // Returns null unless the file is on that server.
  static NfsHost* Of(int descriptor) {
    static const char* const directory = std::getenv("NFS_DIRECTORY");
    static auto* const host = new NfsHost;
    return directory != nullptr && PathOf(descriptor).starts_with(directory) ? host : nullptr;
  }

  static struct stat InfoOf(int descriptor) {
    struct stat info = {};
    fstat(descriptor, &info);
    return info;
  }

  void Refresh(int descriptor) {
    const std::scoped_lock lock(mutex_);
    const struct stat info = InfoOf(descriptor);
    std::string copy(info.st_size, '\0');
    if (pread(descriptor, copy.data(), copy.size(), 0) < 0) return;
    files_[info.st_ino] = gradmesh::doubles::NfsPages(std::move(copy));
  }

  bool Write(int descriptor, std::string_view bytes, off_t offset) {
    const std::scoped_lock lock(mutex_);
    std::ofstream(std::string(std::getenv("FAULT_DIRECTORY")) + "/writers", std::ios::app)
        << getpid() << ' ' << PathOf(descriptor) << '\n';
    const struct stat info = InfoOf(descriptor);
    const auto sent = files_[info.st_ino].Extend({offset, bytes}, info.st_size);
    return syscall(SYS_pwrite64, descriptor, sent.bytes.data(), sent.bytes.size(), sent.offset) ==
           std::ssize(sent.bytes);
  }

 private:
  std::mutex mutex_;
  std::map<ino_t, gradmesh::doubles::NfsPages> files_;
};

ssize_t WriteWith(decltype(pwrite)* real, int descriptor, const void* bytes, size_t count,
                  off_t offset) {
  if (StrikeStorage(descriptor)) return -1;
  NfsHost* const host = NfsHost::Of(descriptor);
  if (host == nullptr) {
    const ssize_t written = real(descriptor, bytes, count, offset);
    if (written < 0 && errno == ENOSPC) {
      Strike("no_space", [&] { return PathOf(descriptor); });
      errno = ENOSPC;
    }
    return written;
  }
  const std::string_view text(static_cast<const char*>(bytes), count);
  return host->Write(descriptor, text, offset) ? std::ssize(text) : -1;
}

// The mode is passed on even if the caller gave none, since the flags then say to ignore it.
int OpenWith(int (*real)(const char*, int, ...), const char* path, int flags, va_list rest) {
  const mode_t mode = va_arg(rest, mode_t);
  const int descriptor = StrikeStorage(path) ? -1 : real(path, flags, mode);
  if (descriptor < 0) return descriptor;
  if (NfsHost* const host = NfsHost::Of(descriptor)) host->Refresh(descriptor);
  return descriptor;
}

}  // namespace

// NOLINTBEGIN(readability-inconsistent-declaration-parameter-name)
extern "C" {

ssize_t pwrite(int descriptor, const void* bytes, size_t count, off_t offset) {
  static const auto real = Real<decltype(pwrite)>("pwrite");
  return Strike("pwrite", [&] { return PathOf(descriptor); })
             ? -1
             : WriteWith(real, descriptor, bytes, count, offset);
}

int fsync(int descriptor) {
  static const auto real = Real<decltype(fsync)>("fsync");
  return Strike("fsync", [&] { return PathOf(descriptor); }) || StrikeStorage(descriptor)
             ? -1
             : real(descriptor);
}

int rename(const char* from, const char* to) noexcept {
  static const auto real = Real<int(const char*, const char*)>("rename");
  return Strike("rename", [&] { return std::string(to) + "$"; }) || StrikeStorage(to)
             ? -1
             : real(from, to);
}

int open(const char* path, int flags, ...) {
  static const auto real = Real<int(const char*, int, ...)>("open");
  va_list rest;
  va_start(rest, flags);
  const int descriptor = OpenWith(real, path, flags, rest);
  va_end(rest);
  return descriptor;
}

int open64(const char* path, int flags, ...) {
  static const auto real = Real<int(const char*, int, ...)>("open64");
  va_list rest;
  va_start(rest, flags);
  const int descriptor = OpenWith(real, path, flags, rest);
  va_end(rest);
  return descriptor;
}

int access(const char* path, int mode) noexcept {
  static const auto real = Real<int(const char*, int)>("access");
  return StrikeStorage(path) ? -1 : real(path, mode);
}

ssize_t pwrite64(int descriptor, const void* bytes, size_t count, off64_t offset) {
  static const auto real = Real<decltype(pwrite64)>("pwrite64");
  return WriteWith(real, descriptor, bytes, count, offset);
}

int flock(int descriptor, int operation) noexcept {
  static const auto real = Real<int(int, int)>("flock");
  const bool stays_on_host =
      NfsHost::Of(descriptor) != nullptr && S_ISDIR(NfsHost::InfoOf(descriptor).st_mode);
  return stays_on_host ? 0 : real(descriptor, operation);
}

int fdatasync(int descriptor) {
  static const auto real = Real<decltype(fdatasync)>("fdatasync");
  return StrikeStorage(descriptor) ? -1 : real(descriptor);
}

// The coordinator names a thread at the start of each background task. The name counts as the path.
int pthread_setname_np(pthread_t thread, const char* name) noexcept {
  static const auto real = Real<int(pthread_t, const char*)>("pthread_setname_np");
  Strike("pthread_setname_np", [&] { return std::string(name) + "$"; });
  return real(thread, name);
}

int MPI_Isend(const void* data, int count, MPI_Datatype type, int peer, int tag, MPI_Comm comm,
              MPI_Request* request) {
  static const auto real = Real<decltype(MPI_Isend)>("MPI_Isend");
  return real(data, count, type, Strike("MPI_Isend", NoPath) ? MPI_PROC_NULL : peer, tag, comm,
              request);
}

// Every training step calls torch::autograd::grad. The first argument is the place of its result.
#define GM_AUTOGRAD_GRAD \
  "_ZN5torch8autograd4gradERKSt6vectorIN2at6TensorESaIS3_EES7_S7_St8optionalIbEbb"
void* Backward(void* a, void* b, void* c, void* d, void* e, void* f, void* g) asm(GM_AUTOGRAD_GRAD);
void* Backward(void* a, void* b, void* c, void* d, void* e, void* f, void* g) {
  static const auto real = Real<decltype(Backward)>(GM_AUTOGRAD_GRAD);
  Strike("backward", NoPath);
  return real(a, b, c, d, e, f, g);
}

}  // extern "C"
// NOLINTEND(readability-inconsistent-declaration-parameter-name)
