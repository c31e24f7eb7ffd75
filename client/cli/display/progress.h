#ifndef GRADMESH_CLIENT_CLI_DISPLAY_PROGRESS_H_
#define GRADMESH_CLIENT_CLI_DISPLAY_PROGRESS_H_

#include <cstdint>
#include <string>

#include <set>
#include "absl/time/time.h"
#include "gradmesh/v1/coordinator.pb.h"

namespace gradmesh::cli {

// Follows a job on standard error: with a bar on a terminal, and else with a line now and then.
class ProgressDisplay {
 public:
  ProgressDisplay();
  ProgressDisplay(const ProgressDisplay&) = delete;
  ProgressDisplay& operator=(const ProgressDisplay&) = delete;
  ~ProgressDisplay() { SetLiveLine(""); }

  void Show(const v1::Job& job);

 private:
  void ShowWarnings(const v1::Job& job);
  void ShowWaiting(const v1::Job& job, absl::Time now);
  void PrintLine(const std::string& line);
  // The line that is drawn again and again, on a terminal.
  void SetLiveLine(const std::string& line);

  const bool on_terminal_;
  bool has_live_line_ = false;
  std::string last_heading_;
  std::set<std::string> shown_warnings_;
  int64_t last_evaluation_shown_ = 0;
  std::string last_reason_;
  absl::Time last_line_time_;
};

// Why it is in its state; or "reading the data: 45%, 4,500,000 rows".
std::string FormatReason(const v1::Job& job);
// "step 120/300  loss 0.1234  12,345 rows/s  0:05 left"
std::string FormatProgress(const v1::Progress& progress);
// "loss 0.1234  accuracy 0.9722"
std::string FormatEvaluation(const v1::EvalRecord& evaluation);

}  // namespace gradmesh::cli

#endif  // GRADMESH_CLIENT_CLI_DISPLAY_PROGRESS_H_
