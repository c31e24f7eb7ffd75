#include "coordinator/api/job_reader.h"

#include <algorithm>

#include "absl/strings/str_join.h"
#include "common/base/status.h"
#include "common/base/text.h"
#include "common/job/state.h"
#include "coordinator/auth/permissions.h"

namespace gradmesh::coordinator {
namespace {

// Returns whether the job has ended, and its folder will not change any more.
bool IsFinal(const JobTable& jobs, const v1::Job& job) {
  return HasEnded(job) && jobs.ShownState(job) == job.state() && !jobs.IsFinalizing(job.id());
}

// Returns whether a name from a client leads to the job's checkpoints, and nowhere else.
bool IsInCheckpoints(const std::string& name) {
  return name.starts_with(JoinPath(job_files::kCheckpoints, "")) && name == NormalPath(name) &&
         name.find('\0') == std::string::npos;
}

// Returns the names in a folder as if they were the lines of a file.
absl::StatusOr<v1::ReadJobFileResponse> ReadListing(FileSystem& files, const std::string& folder,
                                                    int64_t offset) {
  constexpr size_t kLargestPart = 1 << 20;
  if (offset < 0) return BadInput("found the offset ", offset, ", but it must be at least 0");
  GM_ASSIGN_OR_RETURN(const std::vector<std::string> names, files.List(folder));
  const std::string lines = absl::StrJoin(names, "\n");
  v1::ReadJobFileResponse part;
  part.set_size(std::ssize(lines));
  part.set_data(lines.substr(std::min(offset, part.size()), kLargestPart));
  return part;
}

}  // namespace

absl::StatusOr<const v1::JobRecord*> FindReadable(const JobTable& jobs, const v1::Account& caller,
                                                  int64_t id) {
  GM_ASSIGN_OR_RETURN(const v1::JobRecord* record, jobs.Find(id));
  GM_RETURN_IF_ERROR(CheckMayRead(caller, record->job()));
  return record;
}

absl::StatusOr<v1::Job> JobReader::AwaitEnd(const v1::Account& caller, int64_t id,
                                            absl::Duration timeout) const {
  const auto is_over = [&](const StateMachine& machine) {
    const auto found = machine.jobs().records().find(id);
    return found == machine.jobs().records().end() || IsFinal(machine.jobs(), found->second.job());
  };
  if (timeout > absl::ZeroDuration() && !engine_.Await(is_over, absl::Now() + timeout) &&
      engine_.is_stopping()) {
    return absl::UnavailableError("the coordinator is stopping");
  }
  GM_ASSIGN_OR_RETURN(v1::Job job,
                      engine_.Read([&](const StateMachine& machine) -> absl::StatusOr<v1::Job> {
                        GM_RETURN_IF_ERROR(machine.jobs().Find(id).status());
                        return machine.Describe(id);
                      }));
  return AsSeenBy(caller, std::move(job));
}

absl::StatusOr<v1::ReadLogResponse> JobReader::ReadLog(const v1::Account& caller,
                                                       const v1::ReadLogRequest& request) const {
  v1::ReadLogResponse response;
  const auto find_folder = [&](const StateMachine& machine) -> absl::StatusOr<std::string> {
    GM_ASSIGN_OR_RETURN(const v1::JobRecord* record,
                        FindReadable(machine.jobs(), caller, request.id()));
    const int ranks = record->job().spec().resources().ranks();
    if (request.rank() < 0 || request.rank() >= ranks) {
      return BadInput("job ", request.id(), " has no rank ", request.rank(),
                      "; its ranks are from 0 to ", ranks - 1);
    }
    if (request.attempt() < 0 || request.attempt() > record->attempts()) {
      return BadInput("job ", request.id(), " has no folder ", job_files::kAttempts, "/",
                      request.attempt(), "; the highest number so far is ", record->attempts());
    }
    response.set_latest_attempt(record->attempts());
    response.set_job_has_ended(IsFinal(machine.jobs(), record->job()));
    return record->job().directory();
  };
  GM_ASSIGN_OR_RETURN(const std::string directory, engine_.Read(find_folder));
  const int attempt = request.attempt() > 0 ? request.attempt() : response.latest_attempt();
  GM_ASSIGN_OR_RETURN(*response.mutable_text(),
                      JobFolder(files_, directory).ReadLog(request, attempt));
  return response;
}

absl::StatusOr<v1::ReadJobFileResponse> JobReader::ReadJobFile(
    const v1::Account& caller, const v1::ReadJobFileRequest& request) const {
  const auto find_folder = [&](const StateMachine& machine) -> absl::StatusOr<std::string> {
    GM_ASSIGN_OR_RETURN(const v1::JobRecord* record,
                        FindReadable(machine.jobs(), caller, request.id()));
    const v1::Job& job = record->job();
    if (request.name() == job_files::kMetrics || request.name() == job_files::kStatus ||
        IsInCheckpoints(request.name())) {
      return job.directory();
    }
    if (std::ranges::count(job.model_files(), request.name()) == 0) {
      return BadInput("job ", job.id(), " has no file ", Quoted(request.name()));
    }
    if (job.state() != v1::Job::SUCCEEDED || job.check_only()) {
      return absl::FailedPreconditionError(
          absl::StrCat("job ", job.id(), " has no model; it is ", StateName(job.state())));
    }
    return job.directory();
  };
  GM_ASSIGN_OR_RETURN(const std::string directory, engine_.Read(find_folder));
  if (request.name().ends_with('/')) {
    return ReadListing(files_, JoinPath(directory, ParentOf(request.name())), request.offset());
  }
  return JobFolder(files_, directory).Read(request);
}

}  // namespace gradmesh::coordinator
