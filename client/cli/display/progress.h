#ifndef GRADMESH_CLIENT_CLI_DISPLAY_PROGRESS_H_
#define GRADMESH_CLIENT_CLI_DISPLAY_PROGRESS_H_

#include <cstdint>
#include <set>
#include <string>

#include "absl/time/time.h"
#include "gradmesh/v1/coordinator.pb.h"

namespace gradmesh::cli {

// Shows a job's progress, warnings and evaluations on standard error. A terminal gets a progress
// bar; a file or a pipe gets a plain line every few seconds. The class is not thread-safe.
class ProgressDisplay {
 public:
  ProgressDisplay();
  ProgressDisplay(const ProgressDisplay&) = delete;
  ProgressDisplay& operator=(const ProgressDisplay&) = delete;
  ~ProgressDisplay() { SetLiveLine(""); }

  // Updates the display from the job's latest state. A warning or evaluation is printed only once.
  void Show(const v1::Job& job);

 private:
  void ShowWarnings(const v1::Job& job);
  void ShowWaiting(const v1::Job& job, absl::Time now);
  void PrintLine(const std::string& line);
  // Replaces the terminal's last line, which holds the bar. Does nothing without a terminal.
  void SetLiveLine(const std::string& line);

  const bool on_terminal_;
  bool has_live_line_ = false;
  std::string last_heading_;
  int64_t resumed_step_shown_ = 0;
  std::set<std::string> shown_warnings_;
  int64_t last_evaluation_shown_ = 0;
  std::string last_reason_;
  absl::Time last_line_time_;
};

// Prints a line on standard error from any thread. It replaces a bar, which is then drawn again.
void PrintAboveProgress(const std::string& line);

// Returns how often the job has had to start again, for any cause. `job.restarts()` counts only the
// failures among those, and not preemptions, drains or resizes.
int CountRestarts(const v1::Job& job);

// Returns why the job is in its state, or progress such as "reading the data: 45%, 4,500 rows".
std::string FormatReason(const v1::Job& job);
// Returns a line such as "step 120/300  loss 0.1234  12,345 rows/s  41% of peak  0:05 left".
std::string FormatProgress(const v1::Progress& progress);
// Returns a line such as "loss 0.1234  accuracy 0.9722".
std::string FormatEvaluation(const v1::EvalRecord& evaluation);

}  // namespace gradmesh::cli

#endif  // GRADMESH_CLIENT_CLI_DISPLAY_PROGRESS_H_
