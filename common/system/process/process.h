// Starts, watches and signals other processes on this host.

#ifndef GRADMESH_COMMON_SYSTEM_PROCESS_PROCESS_H_
#define GRADMESH_COMMON_SYSTEM_PROCESS_PROCESS_H_

#include <sys/types.h>

#include <map>
#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "absl/status/statusor.h"
#include "absl/time/time.h"

namespace gradmesh {

// A handle to any process. It holds a pidfd, so a signal never reaches a later process that was
// given the same pid. Destroying the handle does not affect the process.
class Process {
 public:
  static absl::StatusOr<std::unique_ptr<Process>> Open(pid_t pid);

  Process(const Process&) = delete;
  Process& operator=(const Process&) = delete;
  ~Process();

  void Signal(int signal) const;
  // Waits up to `timeout`, and returns whether the process has ended.
  bool AwaitEnd(absl::Duration timeout) const;

 private:
  explicit Process(int pidfd) : pidfd_(pidfd) {}

  const int pidfd_;
};

// Takes the folder of a process or a thread in /proc, and returns the fields of its `stat` that
// follow its name. The first is its state. There are none if the file cannot be read.
std::vector<std::string> StatFields(const std::string& folder);

struct Command {
  // The first argument is the program's path. No shell is involved.
  std::vector<std::string> arguments;
  // These variables are added to this process's own, or replace them.
  std::map<std::string, std::string> environment;
  std::string output;  // Standard output and standard error are appended to this file.
};

// A Child is a process with a POSIX process group of its own, so that Ctrl-C reaches only the
// parent. The child gets SIGTERM when the thread that started it ends, and the destructor kills the
// child's whole group.
class Child {
 public:
  static absl::StatusOr<std::unique_ptr<Child>> Start(const Command& command);

  Child(const Child&) = delete;
  Child& operator=(const Child&) = delete;
  ~Child();

  const Process& process() const { return *process_; }

  // Returns how the child ended, as "exited with status 1" or "was killed by signal 9 (Killed)", or
  // nothing while it runs.
  std::optional<std::string> ExitDescription() const;
  bool HasSucceeded() const;
  // Returns whether the child or one of its descendants is stopped by a signal.
  bool HasStoppedDescendant() const;

 private:
  Child(pid_t pid, std::unique_ptr<Process> process) : pid_(pid), process_(std::move(process)) {}

  const pid_t pid_;
  const std::unique_ptr<Process> process_;
};

// Returns the path of a program that is installed beside this one. An absolute `name` is returned
// as it is.
std::string SiblingProgram(std::string_view name);

// Returns the last lines of a log, joined into one, to explain why its process ended.
std::string LogTail(const std::string& log_path);

}  // namespace gradmesh

#endif  // GRADMESH_COMMON_SYSTEM_PROCESS_PROCESS_H_
