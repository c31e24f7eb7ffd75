#include "common/system/process/process.h"

#include <fcntl.h>
#include <poll.h>
#include <sys/prctl.h>
#include <sys/syscall.h>
#include <sys/wait.h>
#include <unistd.h>

#include <algorithm>
#include <csignal>
#include <cstring>
#include <filesystem>
#include <fstream>

#include "absl/cleanup/cleanup.h"
#include "absl/strings/str_join.h"
#include "absl/strings/str_split.h"
#include "common/base/status.h"
#include "common/storage/file_system.h"

namespace gradmesh {
namespace {

std::vector<std::string> MergedEnvironment(const std::map<std::string, std::string>& changes) {
  std::vector<std::string> entries;
  for (char** entry = environ; *entry != nullptr; ++entry) {
    if (!changes.contains(std::string(*entry, std::strcspn(*entry, "=")))) {
      entries.emplace_back(*entry);
    }
  }
  for (const auto& [name, value] : changes) entries.push_back(absl::StrCat(name, "=", value));
  return entries;
}

std::vector<char*> Pointers(std::vector<std::string>& strings) {
  std::vector<char*> pointers(strings.size() + 1);
  for (size_t i = 0; i < strings.size(); ++i) pointers[i] = strings[i].data();
  return pointers;
}

// Returns a child's exit status without reaping it. si_pid is 0 while the child runs.
siginfo_t Peek(pid_t child) {
  siginfo_t info = {};
  waitid(P_PID, child, &info, WEXITED | WNOHANG | WNOWAIT);
  return info;
}

// Returns a process and its descendants, as far as main threads have started them.
std::vector<pid_t> TreeOf(pid_t root) {
  std::vector<pid_t> tree = {root};
  for (size_t i = 0; i < tree.size(); ++i) {
    std::ifstream children(absl::StrCat("/proc/", tree[i], "/task/", tree[i], "/children"));
    for (pid_t child = 0; children >> child;) tree.push_back(child);
  }
  return tree;
}

bool IsStopped(pid_t pid) {
  const std::vector<std::string> fields = StatFields(absl::StrCat("/proc/", pid));
  return !fields.empty() && fields[0] == "T";
}

// Runs between clone and exec, where only async-signal-safe calls are allowed.
[[noreturn]] void BecomeChild(pid_t parent, int output, char** arguments, char** environment) {
  setpgid(0, 0);
  prctl(PR_SET_PDEATHSIG, SIGTERM);
  if (getppid() != parent) _exit(1);
  sigset_t none;
  sigemptyset(&none);
  sigprocmask(SIG_SETMASK, &none, nullptr);
  dup2(output, STDOUT_FILENO);
  dup2(output, STDERR_FILENO);
  dup2(open("/dev/null", O_RDONLY | O_CLOEXEC), STDIN_FILENO);
  execve(arguments[0], arguments, environment);
  _exit(127);
}

}  // namespace

absl::StatusOr<std::unique_ptr<Process>> Process::Open(pid_t pid) {
  const auto pidfd = static_cast<int>(syscall(SYS_pidfd_open, pid, 0));
  if (pidfd < 0) return SystemError(errno, "cannot watch process ", pid);
  return std::unique_ptr<Process>(new Process(pidfd));
}

Process::~Process() { close(pidfd_); }

void Process::Signal(int signal) const {
  syscall(SYS_pidfd_send_signal, pidfd_, signal, nullptr, 0);
}

bool Process::AwaitEnd(absl::Duration timeout) const {
  pollfd watched = {.fd = pidfd_, .events = POLLIN};
  return TEMP_FAILURE_RETRY(poll(&watched, 1, absl::ToInt64Milliseconds(timeout))) > 0;
}

absl::StatusOr<std::unique_ptr<Child>> Child::Start(const Command& command) {
  std::vector<std::string> arguments = command.arguments;
  std::vector<std::string> environment = MergedEnvironment(command.environment);
  std::vector<char*> argument_pointers = Pointers(arguments);
  std::vector<char*> environment_pointers = Pointers(environment);
  if (access(arguments[0].c_str(), X_OK) != 0) {
    return SystemError(errno, "cannot run ", arguments[0]);
  }
  const int output = open(command.output.c_str(), O_WRONLY | O_CREAT | O_APPEND | O_CLOEXEC, 0666);
  if (output < 0) return SystemError(errno, "cannot open ", command.output);
  const absl::Cleanup close_output = [output] { close(output); };

  // This calls clone because fork's handlers would stop gRPC's threads, and posix_spawn cannot tie
  // the child's life to ours.
  const pid_t parent = getpid();
  const auto pid = static_cast<pid_t>(syscall(SYS_clone, SIGCHLD, 0, 0, 0, 0));
  if (pid < 0) return SystemError(errno, "cannot start ", arguments[0]);
  if (pid == 0) BecomeChild(parent, output, argument_pointers.data(), environment_pointers.data());

  absl::StatusOr<std::unique_ptr<Process>> process = Process::Open(pid);
  if (!process.ok()) {
    kill(pid, SIGKILL);
    waitpid(pid, nullptr, 0);
    return process.status();
  }
  return std::unique_ptr<Child>(new Child(pid, *std::move(process)));
}

Child::~Child() {
  // Until it is reaped, its pid and so its group cannot be reused.
  process_->Signal(SIGKILL);
  kill(-pid_, SIGKILL);
  TEMP_FAILURE_RETRY(waitpid(pid_, nullptr, 0));
}

std::optional<std::string> Child::ExitDescription() const {
  const siginfo_t info = Peek(pid_);
  if (info.si_pid == 0) return std::nullopt;
  if (info.si_code == CLD_EXITED) return absl::StrCat("exited with status ", info.si_status);
  return absl::StrCat("was killed by signal ", info.si_status, " (", strsignal(info.si_status),
                      ")");
}

bool Child::HasSucceeded() const {
  const siginfo_t info = Peek(pid_);
  return info.si_pid != 0 && info.si_code == CLD_EXITED && info.si_status == 0;
}

bool Child::HasStoppedDescendant() const { return std::ranges::any_of(TreeOf(pid_), IsStopped); }

std::string SiblingProgram(std::string_view name) {
  std::error_code error;
  return std::filesystem::read_symlink("/proc/self/exe", error).replace_filename(name);
}

std::string LogTail(const std::string& log_path) {
  constexpr int64_t kBytes = 600;
  const auto file = LocalFileSystem().Open(log_path);
  if (!file.ok()) return "";
  std::string tail(kBytes, '\0');
  const int64_t start = std::max<int64_t>(0, (*file)->Size().value_or(0) - kBytes);
  tail.resize((*file)->ReadAt(start, tail).value_or(0));
  const auto has_words = [](std::string_view line) {
    return line.find_first_not_of("- ") != std::string_view::npos;
  };
  return absl::StrJoin(absl::StrSplit(tail, '\n', has_words), " ");
}

std::vector<std::string> StatFields(const std::string& folder) {
  std::string line;
  std::getline(std::ifstream(JoinPath(folder, "stat")), line, '\0');
  const size_t name_end = line.rfind(')');
  if (name_end == std::string::npos) return {};
  return absl::StrSplit(std::string_view(line).substr(name_end + 1), ' ', absl::SkipEmpty());
}

}  // namespace gradmesh
