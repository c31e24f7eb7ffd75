#include "client/cli/display/reporting.h"

#include "client/cli/display/progress.h"
#include "common/job/failure.h"
#include "common/job/state.h"
#include "common/storage/job_files.h"

namespace gradmesh::cli {

absl::StatusOr<v1::Job> Follow(const Client& client, int64_t id,
                               absl::FunctionRef<absl::Status()> interruption, bool as_json) {
  ProgressDisplay display;
  const auto show = [&](const v1::Job& job) {
    if (as_json) {
      std::cout << ToJson(job, /*on_one_line=*/true) << std::flush;
    } else {
      display.Show(job);
    }
  };
  return client.Watch(id, show, interruption);
}

void Warn(const Client& client, int64_t id, const std::string& warning, bool as_json) {
  if (!as_json) return PrintAboveProgress("warning: " + Printable(warning));
  absl::StatusOr<v1::Job> job = client.CallWithId(&Api::GetJob, id);
  if (!job.ok()) return;
  job->add_warnings(Printable(warning));
  std::cout << ToJson(*job, /*on_one_line=*/true) << std::flush;
}

absl::Status PrintEnding(const v1::Job& job, std::string_view directory) {
  const std::string profile = JoinPath(directory, job_files::kProfile);
  if (job.spec().has_profile() && !directory.empty() &&
      AnyFileSystem().Exists(profile).value_or(false)) {
    std::cout << "profile: " << Printable(profile) << ", which ui.perfetto.dev opens\n";
  }
  if (job.has_failure()) return FromFailure(job.failure());
  if (job.state() != v1::Job::SUCCEEDED) {
    return absl::CancelledError(job.state() == v1::Job::CANCELLED ? "the job was cancelled"
                                                                  : "the job has failed");
  }
  if (!job.progress().evaluations().empty()) {
    std::cout << "evaluation: " << FormatEvaluation(*job.progress().evaluations().rbegin()) << '\n';
  }
  if (directory.empty() || job.check_only() || job.spec().has_apply()) return absl::OkStatus();
  const std::string weights = JoinPath(directory, WeightsNameOf(job));
  // A client may have no credentials for a cluster's bucket, so a URL is shown unchecked.
  const bool is_at_hand = IsUrl(weights) || LocalFileSystem().Exists(weights).value_or(false);
  std::cout << "model: "
            << (is_at_hand ? Printable(weights)
                           : absl::StrCat("to fetch it, run: gradmesh download ", job.id()))
            << '\n';
  return absl::OkStatus();
}

}  // namespace gradmesh::cli
