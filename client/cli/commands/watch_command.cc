// `gradmesh watch`: live charts of one job's loss and of its ranks' time.

#include <sys/ioctl.h>
#include <unistd.h>

#include <iostream>

#include "absl/strings/str_replace.h"
#include "absl/strings/str_split.h"
#include "client/cli/commands/commands.h"
#include "client/cli/display/charts.h"
#include "client/cli/display/progress.h"
#include "client/cli/rpc/client.h"
#include "common/base/text.h"
#include "common/job/state.h"
#include "common/storage/job_files.h"
#include "common/system/process/stop_signals.h"
#include "re2/re2.h"

namespace gradmesh::cli {
namespace {

// Builds a job's loss curve from its metrics.jsonl, and reads only the new lines each time.
class LossHistory {
 public:
  absl::Status CatchUp(const Client& client, const v1::Job& job) {
    // A restart truncates the file to the last checkpoint, so the file is then read from its start.
    const int restarts = CountRestarts(job);
    if (restarts != restarts_ || job.state() != state_) *this = LossHistory();
    restarts_ = restarts;
    state_ = job.state();
    const auto take = [this](std::string_view part) {
      static const LazyRE2 form = {R"(^\{"step": (\d+), "epoch": \d+, "loss": ([^,]+))"};
      offset_ += std::ssize(part);
      std::vector<std::string> lines = absl::StrSplit(absl::StrCat(unfinished_, part), '\n');
      unfinished_ = std::move(lines.back());
      lines.pop_back();
      int64_t step = 0;
      double loss = 0;
      for (const std::string& line : lines) {
        if (RE2::PartialMatch(line, *form, &step, &loss)) curve_.Add(step, loss);
      }
      return absl::OkStatus();
    };
    return client.ReadFile(job.id(), std::string(job_files::kMetrics), offset_, take).status();
  }

  const LossCurve& curve() const { return curve_; }

 private:
  LossCurve curve_;
  int64_t offset_ = 0;
  std::string unfinished_;
  int restarts_ = 0;
  v1::Job::State state_ = v1::Job::STATE_UNSPECIFIED;
};

std::string Frame(const v1::Job& job, const LossCurve& curve) {
  winsize size = {};
  if (ioctl(STDOUT_FILENO, TIOCGWINSZ, &size) != 0 || size.ws_col == 0) {
    size = {.ws_row = 28, .ws_col = 100};
  }
  const int columns = size.ws_col - 1;
  const v1::Progress& progress = job.progress();
  const int restarts = CountRestarts(job);
  std::string frame =
      absl::StrCat("job ", job.id(), " ", Quoted(job.name()), " is ", StateName(job.state()),
                   restarts > 0 ? ", after " + Counted(restarts, "restart") : "", "\n",
                   Printable(job.reason()), "\n");
  if (progress.has_last_step()) absl::StrAppend(&frame, FormatProgress(progress), "\n");
  if (!progress.evaluations().empty()) {
    absl::StrAppend(&frame, "evaluation: ", FormatEvaluation(*progress.evaluations().rbegin()),
                    "\n");
  }
  const int free_rows = std::max(6, size.ws_row - 12);
  const int ranks = std::min(progress.ranks_size(), free_rows / 2);
  return absl::StrCat(frame, "\n", curve.Draw(columns, std::min(20, free_rows - ranks)), "\n",
                      DrawTimeSplit(progress, columns, ranks));
}

}  // namespace

absl::Status Watch(const Arguments& arguments) {
  GM_ASSIGN_OR_RETURN(const Client client, Client::For(arguments.coordinator));
  const bool redraws = isatty(STDOUT_FILENO) != 0 && !arguments.once;
  LossHistory losses;
  absl::StatusOr<v1::Job> job = client.CallWithId(&Api::GetJob, arguments.id);
  CatchStopSignals();
  for (bool is_first = true;; is_first = false, job = client.PollJob(arguments.id)) {
    GM_RETURN_IF_ERROR(job.status());
    GM_RETURN_IF_ERROR(losses.CatchUp(client, *job));
    const std::string frame = Frame(*job, losses.curve());
    // Each line overwrites the last frame's, so that nothing flickers.
    std::cout << (redraws ? absl::StrCat(is_first ? "\x1b[2J" : "", "\x1b[H",
                                         absl::StrReplaceAll(frame, {{"\n", "\x1b[K\n"}}), "\x1b[J")
                          : frame)
              << std::flush;
    if (arguments.once || HasEnded(*job) || !std::cout ||
        AwaitStopSignal(absl::Seconds(redraws ? 1 : 10))) {
      return absl::OkStatus();
    }
  }
}

}  // namespace gradmesh::cli
