#include "client/cli/display/progress.h"

#include <sys/ioctl.h>
#include <unistd.h>

#include <algorithm>
#include <cmath>
#include <iostream>

#include "absl/strings/str_cat.h"
#include "absl/strings/str_format.h"
#include "absl/strings/str_join.h"
#include "absl/time/clock.h"
#include "common/base/text.h"
#include "common/compiler/mesh/layout.h"
#include "common/job/state.h"
#include "re2/re2.h"

namespace gradmesh::cli {
namespace {

constexpr absl::Duration kPlainInterval = absl::Seconds(5);

bool HasTerminal() {
  const char* kind = std::getenv("TERM");
  return isatty(STDERR_FILENO) != 0 && (kind == nullptr || std::string_view(kind) != "dumb");
}

// Returns the terminal's width less one, because a line that fills it may wrap.
int TerminalColumns() {
  winsize size = {};
  return (ioctl(STDERR_FILENO, TIOCGWINSZ, &size) == 0 && size.ws_col > 0 ? size.ws_col : 80) - 1;
}

std::string FormatClock(double seconds) {
  const auto total = static_cast<int64_t>(std::min(std::ceil(seconds), 1e12));
  if (total < 3600) return absl::StrFormat("%d:%02d", total / 60, total % 60);
  return absl::StrFormat("%d:%02d:%02d", total / 3600, total / 60 % 60, total % 60);
}

std::string WithBar(const v1::Progress& progress) {
  std::string text = FormatProgress(progress);
  const int width = std::min<int>(30, TerminalColumns() - std::ssize(text) - 3);
  if (width < 5) return text;
  const auto filled = static_cast<int>(static_cast<double>(progress.last_step().step()) /
                                       static_cast<double>(progress.total_steps()) * width);
  return absl::StrCat("[", std::string(filled, '='), std::string(width - filled, ' '), "] ", text);
}

}  // namespace

ProgressDisplay::ProgressDisplay() : on_terminal_(HasTerminal()), last_line_time_(absl::Now()) {}

void ProgressDisplay::Show(const v1::Job& job) {
  const absl::Time now = absl::Now();
  const v1::Progress& progress = job.progress();
  const bool is_applying = job.spec().has_apply() && job.has_plan();
  if (job.restarts() > 0 || is_applying) ShowWarnings(job);
  if (!progress.has_last_step()) return ShowWaiting(job, now);

  // Warnings are held back until the first step, so that a refused job prints only its error.
  ShowWarnings(job);
  const std::string heading =
      absl::StrCat("training ", Quoted(job.name()), " on ", FormatRanks(job.plan()));
  if (job.has_plan() && heading != std::exchange(last_heading_, heading)) PrintLine(heading);
  static const LazyRE2 resumed = {R"(^training resumed at step (\d+))"};
  if (int64_t step = 0; RE2::PartialMatch(job.reason(), *resumed, &step) &&
                        step != std::exchange(resumed_step_shown_, step)) {
    PrintLine("going on from the checkpoint of step " + FormatCount(step));
  }
  if (job.state() != v1::Job::RUNNING && !HasEnded(job)) return ShowWaiting(job, now);
  for (const v1::EvalRecord& evaluation : progress.evaluations()) {
    if (evaluation.step() <= last_evaluation_shown_) continue;
    last_evaluation_shown_ = evaluation.step();
    PrintLine(absl::StrCat("evaluation after step ", FormatCount(evaluation.step()), ": ",
                           FormatEvaluation(evaluation)));
  }
  if (HasEnded(job) || (!on_terminal_ && now - last_line_time_ >= kPlainInterval)) {
    PrintLine(on_terminal_ ? WithBar(progress) : FormatProgress(progress));
    last_line_time_ = now;
  } else {
    SetLiveLine(WithBar(progress));
  }
}

void ProgressDisplay::ShowWarnings(const v1::Job& job) {
  for (const std::string& warning : job.warnings()) {
    if (shown_warnings_.insert(warning).second) PrintLine("warning: " + Printable(warning));
  }
}

void ProgressDisplay::ShowWaiting(const v1::Job& job, absl::Time now) {
  if (HasEnded(job)) return;
  const std::string line = FormatReason(job);
  SetLiveLine(line);
  if (!on_terminal_ && now - last_line_time_ >= kPlainInterval && line != last_reason_) {
    last_reason_ = line;
    last_line_time_ = now;
    PrintLine(line);
  }
}

void ProgressDisplay::PrintLine(const std::string& line) {
  SetLiveLine("");
  std::cerr << line + "\n";
}

void ProgressDisplay::SetLiveLine(const std::string& line) {
  if (!on_terminal_ || (line.empty() && !has_live_line_)) return;
  std::cerr << absl::StrCat("\r", line.substr(0, TerminalColumns()), "\x1b[K");
  has_live_line_ = !line.empty();
}

void PrintAboveProgress(const std::string& line) {
  std::cerr << absl::StrCat(HasTerminal() ? "\r\x1b[K" : "", line, "\n");
}

int CountRestarts(const v1::Job& job) {
  int restarts = 0;
  for (const auto& [cause, count] : job.restarts_by_cause()) restarts += count;
  return restarts;
}

std::string FormatReason(const v1::Job& job) {
  if (!job.progress().has_reading()) return Printable(job.reason());
  const v1::ReadProgress& reading = job.progress().reading();
  return absl::StrFormat("%s: %.0f%%, %s",
                         job.state() == v1::Job::RUNNING ? "running inference" : "reading the data",
                         std::floor(100 * reading.share()), Counted(reading.rows(), "row"));
}

std::string FormatProgress(const v1::Progress& progress) {
  const int64_t step = progress.last_step().step();
  const auto steps_left = static_cast<double>(progress.total_steps() - step);
  std::string speed =
      absl::StrCat(FormatCount(std::llround(progress.rows_per_second())), " rows/s");
  if (progress.tokens_per_second() > 0) {
    absl::StrAppend(&speed, "  ", FormatCount(std::llround(progress.tokens_per_second())),
                    " tokens/s");
  }
  // A model that mostly looks up embeddings would only ever show 0%.
  if (progress.share_of_peak() >= 0.01) {
    absl::StrAppendFormat(&speed, "  %.0f%% of peak", 100 * progress.share_of_peak());
  }
  return absl::StrFormat("step %s/%s  loss %.4g  %s  %s left", FormatCount(step),
                         FormatCount(progress.total_steps()), progress.loss(), speed,
                         FormatClock(steps_left * progress.seconds_per_step()));
}

std::string FormatEvaluation(const v1::EvalRecord& evaluation) {
  return absl::StrJoin(evaluation.metrics(), "  ", [](std::string* out, const auto& entry) {
    absl::StrAppendFormat(out, "%s %#.4g", Printable(entry.name()), entry.value());
  });
}

}  // namespace gradmesh::cli
