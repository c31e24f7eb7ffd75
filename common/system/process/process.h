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

// A process of this host, held by a pidfd, so that a signal never reaches another one that was
// given the same pid later.
class Process {
 public:
  static absl::StatusOr<std::unique_ptr<Process>> Open(pid_t pid);

  Process(const Process&) = delete;
  Process& operator=(const Process&) = delete;
  ~Process();

  void Signal(int signal) const;
  // Returns whether the process has ended.
  bool AwaitEnd(absl::Duration timeout) const;

 private:
  explicit Process(int pidfd) : pidfd_(pidfd) {}

  const int pidfd_;
};

struct Command {
  std::vector<std::string> arguments;              // The first is the program's path. No shell.
  std::map<std::string, std::string> environment;  // On top of ours.
  std::string output;                              // The file that gets standard output and error.
};

// A process that we started, in a process group of its own, so that Ctrl-C reaches only us. It gets
// SIGTERM when the thread that started it ends, and is killed when this object goes.
class Child {
 public:
  static absl::StatusOr<std::unique_ptr<Child>> Start(const Command& command);

  Child(const Child&) = delete;
  Child& operator=(const Child&) = delete;
  ~Child();

  const Process& process() const { return *process_; }

  // Once it has ended, says how: "exited with status 1", or "was killed by signal 9 (Killed)".
  std::optional<std::string> Ending() const;
  bool HasSucceeded() const;
  // Whether it, or a process below it, is stopped by a signal.
  bool HasStoppedDescendant() const;

 private:
  Child(pid_t pid, std::unique_ptr<Process> process) : pid_(pid), process_(std::move(process)) {}

  const pid_t pid_;
  const std::unique_ptr<Process> process_;
};

// The path of a program that is installed beside this one, unless `name` is absolute.
std::string SiblingProgram(std::string_view name);

// The last lines of a log, joined into one, to explain why its process ended.
std::string LastWords(const std::string& log_path);

}  // namespace gradmesh

#endif  // GRADMESH_COMMON_SYSTEM_PROCESS_PROCESS_H_
