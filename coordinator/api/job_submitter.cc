#include "coordinator/api/job_submitter.h"

#include <algorithm>
#include <set>

#include "absl/strings/numbers.h"
#include "absl/strings/str_join.h"
#include "common/base/status.h"
#include "common/base/text.h"
#include "common/checkpoint/folder.h"
#include "common/checkpoint/model_files.h"
#include "common/job/difference.h"
#include "common/job/former_defaults.h"
#include "common/job/job_file.h"
#include "common/job/job_file_system.h"
#include "common/job/reflection.h"
#include "common/job/state.h"
#include "common/job/timestamps.h"
#include "common/system/security/digest.h"
#include "coordinator/api/job_reader.h"

namespace gradmesh::coordinator {
namespace {

constexpr size_t kLongestRequestId = 128;
constexpr size_t kMostUploads = 10'000;
constexpr size_t kLongestPath = 4096;
// A submission waits this long for an earlier one with its request id, or for the last files of the
// job that it resumes.
constexpr absl::Duration kLongestWaitToSubmit = absl::Seconds(30);

absl::StatusOr<v1::JobSpec> ReadJob(const v1::JobText& text) {
  if (!IsAbsolute(text.path())) return BadInput("the path of a job file must be absolute");
  GM_ASSIGN_OR_RETURN(const JobFile file,
                      JobFile::Parse(text.text(), text.path(),
                                     std::map<std::string, std::string>(text.variables().begin(),
                                                                        text.variables().end())));
  absl::StatusOr<v1::JobSpec> resolved = ResolveJob(file.spec());
  if (!resolved.ok()) return file.Locate(resolved.status());
  return resolved;
}

// The digest covers the resolved job and not its text, so that a comment or another order of keys
// is no change.
std::string DigestOfRequest(v1::SubmitJobRequest request, const v1::JobSpec& resolved) {
  *request.mutable_spec() = WithFormerInterval(resolved);
  return Digest().Add(ToJson(request, /*on_one_line=*/true)).Finish();
}

// A record of version 1 has no digest, and has the defaults of its time written out.
bool HasChangedDefault(const google::protobuf::FieldDescriptor& field) {
  return RuleOf(field).has_in_version_1();
}

// Refuses a request id that the caller has already used for a different job.
absl::Status CheckIsRepeated(const v1::JobRecord& earlier, const v1::JobRecord& record) {
  if (earlier.request_digest() == record.request_digest()) return absl::OkStatus();
  const v1::Job& job = earlier.job();
  const std::string difference =
      FirstDifference(WithFormerInterval(ResolveJob(job.spec()).value_or(job.spec())),
                      WithFormerInterval(record.job().spec()), HasChangedDefault);
  const auto is_as_before = [&](const auto& upload) {
    const auto before = earlier.access().uploads().find(upload.first);
    return before != earlier.access().uploads().end() &&
           FileName(before->second) == FileName(upload.second);
  };
  if (earlier.request_digest().empty() && difference.empty() &&
      job.resumed_job() == record.job().resumed_job() &&
      job.check_only() == record.job().check_only() &&
      std::ranges::all_of(record.access().uploads(), is_as_before)) {
    return absl::OkStatus();
  }
  return BadInput("the request id ", Quoted(record.request_id()), " belongs to job ", job.id(),
                  ", which differs from this one (",
                  difference.empty() ? "in its files or options" : difference,
                  "); give each job its own request id");
}

// Lets the job read the folders and uploads of the job that it resumes, and of that job's
// ancestors.
absl::Status LinkToResumedJob(const JobTable& jobs, const v1::Account& caller,
                              v1::JobRecord& record) {
  GM_ASSIGN_OR_RETURN(const v1::JobRecord* earlier,
                      FindReadable(jobs, caller, record.job().resumed_job()));
  const v1::Job& job = earlier->job();
  if (!HasEnded(job)) {
    return absl::FailedPreconditionError(
        absl::StrCat("job ", job.id(), " has not ended; it is ", StateName(job.state())));
  }
  if (jobs.IsFinalizing(job.id())) {
    return absl::UnavailableError(absl::StrCat(
        "the coordinator's storage has not taken the last files of job ", job.id(), "; try again"));
  }
  if (job.owner() == caller.name()) {
    record.mutable_access()->mutable_uploads()->insert(earlier->access().uploads().begin(),
                                                       earlier->access().uploads().end());
  }
  *record.mutable_last_gpus() = earlier->last_gpus();
  for (absl::StatusOr<const v1::JobRecord*> each = earlier; each.ok();
       each = FindReadable(jobs, caller, (*each)->job().resumed_job())) {
    record.add_earlier_directories((*each)->job().directory());
  }
  return absl::OkStatus();
}

}  // namespace

absl::StatusOr<v1::Job> JobSubmitter::Submit(const v1::Account& caller,
                                             const v1::SubmitJobRequest& request) {
  GM_ASSIGN_OR_RETURN(v1::JobRecord record, NewRecord(caller, request));
  const std::vector<NamedPath> paths = PathsOf(record.job().spec());
  engine_.Await(
      [&](const StateMachine& machine) {
        return !machine.jobs().IsBeingSubmitted(caller.name(), request.request_id()) &&
               !machine.jobs().IsFinalizing(request.resume_job());
      },
      absl::Now() + kLongestWaitToSubmit);

  std::optional<v1::JobRecord> earlier;
  v1::Job job;
  JobTable::SubmissionHandle submission;
  GM_RETURN_IF_ERROR(engine_.TryUpdate([&](StateMachine& machine) {
    const JobTable& jobs = machine.jobs();
    if (const v1::JobRecord* known = jobs.FindRequested(caller.name(), request.request_id())) {
      earlier = *known;
      job = machine.Describe(known->job().id());
      return absl::OkStatus();
    }
    if (jobs.IsBeingSubmitted(caller.name(), request.request_id())) {
      return absl::UnavailableError(
          "a submission with this request id is still waiting for the storage; try again");
    }
    GM_RETURN_IF_ERROR(CheckAgainstJobs(jobs, caller, paths, record));
    submission = machine.BeginSubmission(record);
    return absl::OkStatus();
  }));
  if (earlier) {
    GM_RETURN_IF_ERROR(CheckIsRepeated(*earlier, record));
    return job;
  }

  const absl::Status persisted = Persist(record);
  if (persisted.ok()) job = record.job();
  engine_.Update([&](StateMachine& machine) {
    machine.EndSubmission(submission);
    if (persisted.ok()) machine.Admit(std::move(record));
  });
  GM_RETURN_IF_ERROR(persisted);
  // The job is durable, so slow storage does not fail the call.
  store_.AwaitCopy(absl::Now() + kStoragePatience).IgnoreError();
  return job;
}

absl::StatusOr<v1::JobRecord> JobSubmitter::NewRecord(const v1::Account& caller,
                                                      const v1::SubmitJobRequest& request) const {
  if (request.request_id().size() > kLongestRequestId) {
    return BadInput("a request id has at most ", kLongestRequestId, " bytes");
  }
  if (request.uploads().size() > kMostUploads) {
    return BadInput("a job has at most ", FormatCount(kMostUploads), " uploaded files");
  }
  v1::JobRecord record;
  v1::Job& job = *record.mutable_job();
  GM_ASSIGN_OR_RETURN(*job.mutable_spec(),
                      request.has_file() ? ReadJob(request.file()) : ResolveJob(request.spec()));
  const v1::JobSpec& spec = job.spec();
  GM_RETURN_IF_ERROR(CheckSharedWith(spec.shared_with()));
  GM_RETURN_IF_ERROR(CheckEntitled(caller, spec));
  for (std::string& name : checkpoint::ModelFiles(spec)) job.add_model_files(std::move(name));
  job.set_name(spec.name());
  job.set_owner(caller.name());
  job.set_priority(spec.resources().priority());
  *job.mutable_labels() = spec.labels();
  *job.mutable_shared_with() = spec.shared_with();
  job.set_state(v1::Job::QUEUED);
  job.set_check_only(request.check_only());
  job.set_resumed_job(request.resume_job());
  *job.mutable_submit_time() = ToTimestamp(absl::Now());
  record.set_request_id(request.request_id());
  record.set_request_digest(DigestOfRequest(request, spec));
  // A job may read and write all of its cache.
  record.set_cache_directory(options_.files.confines ? JoinPath(options_.cache, caller.name())
                                                     : options_.cache);
  record.set_cache_limit(options_.cache_limit);

  v1::FileAccess& access = *record.mutable_access() = AccessOf(options_.files, caller.name());
  for (const auto& [path, sha256] : request.uploads()) {
    if (!path.starts_with('/') || path.size() > kLongestPath) {
      return BadInput("an upload needs an absolute path, but found ", Quoted(path));
    }
    GM_ASSIGN_OR_RETURN((*access.mutable_uploads())[NormalPath(path)],
                        uploads_.PathOf(caller.name(), sha256));
  }
  return record;
}

absl::Status JobSubmitter::CheckAgainstJobs(const JobTable& jobs, const v1::Account& caller,
                                            const std::vector<NamedPath>& paths,
                                            v1::JobRecord& record) const {
  if (jobs.CountUnended(caller.name()) >= options_.queue_limit) {
    return absl::ResourceExhaustedError(absl::StrCat(caller.name(), " has reached the limit of ",
                                                     Counted(options_.queue_limit, "job"),
                                                     " that have not ended"));
  }
  if (record.job().resumed_job() != 0) GM_RETURN_IF_ERROR(LinkToResumedJob(jobs, caller, record));
  // This check only gives an early, clear answer. The rank checks each file that it opens.
  v1::FileAccess& access = *record.mutable_access();
  std::set<std::string_view> uploaded;
  for (const auto& [path, kept_at] : access.uploads()) uploaded.insert(path);
  for (const NamedPath& named : paths) {
    const std::string path = NormalPath(named.path);
    const std::string stem = path.substr(0, path.find_first_of("*?["));
    const auto next = uploaded.lower_bound(stem);
    if (MayRead(access, path) || (next != uploaded.end() && next->starts_with(stem))) continue;
    const absl::Status granted = GrantPath(jobs, caller, named.path, access);
    // A job that resumes needs only its data, since its checkpoint stands in for a deleted base.
    if (!named.names_rows() && record.job().resumed_job() != 0) continue;
    GM_RETURN_IF_ERROR(AtField(named.field, granted));
  }
  return absl::OkStatus();
}

// A path outside the caller's roots and uploads must lie in the folder of a job that they may read.
absl::Status JobSubmitter::GrantPath(const JobTable& jobs, const v1::Account& caller,
                                     const std::string& given, v1::FileAccess& access) const {
  const std::string path = NormalPath(given);
  const std::string all = JoinPath(options_.storage, absl::StrCat(job_files::kJobs, "/"));
  if (int64_t id = 0;
      path.starts_with(all) &&
      absl::SimpleAtoi(path.substr(all.size(), path.find('/', all.size()) - all.size()), &id)) {
    GM_ASSIGN_OR_RETURN(const v1::JobRecord* other, FindReadable(jobs, caller, id));
    access.add_readable(other->job().directory());
    return absl::OkStatus();
  }
  return absl::PermissionDeniedError(absl::StrCat(
      "the client has not found and uploaded ", given, ", and on the cluster the jobs of ",
      caller.name(), " may read ",
      access.readable().empty() ? "no files"
                                : "only in " + absl::StrJoin(access.readable(), ", ")));
}

absl::Status JobSubmitter::Persist(v1::JobRecord& record) {
  GM_RETURN_IF_ERROR(uploads_.CheckComplete(record.access()));
  GM_ASSIGN_OR_RETURN(const int64_t id, TakeId());
  v1::Job& job = *record.mutable_job();
  job.set_id(id);
  job.set_directory(options_.job_directory.empty() ? job_files::JobDirectory(options_.storage, id)
                                                   : options_.job_directory);
  const JobFolder folder(files_, job.directory());
  GM_ASSIGN_OR_RETURN(const int last_attempt, folder.LastAttempt());
  record.set_attempts(last_attempt);
  GM_ASSIGN_OR_RETURN(*record.mutable_first_checkpoint(), folder.NewestCheckpoint(record));
  if (!record.first_checkpoint().empty()) {
    GM_ASSIGN_OR_RETURN(const v1::CheckpointManifest saved,
                        checkpoint::ReadManifest(files_, record.first_checkpoint()));
    record.set_furthest_step(saved.state().position().step());
    KeepFormerDefaults(saved.job(), *job.mutable_spec());
  }
  GM_RETURN_IF_ERROR(files_.MakeDirectories(job.directory()));
  GM_RETURN_IF_ERROR(store_.Save({JobSnapshot{record}}));
  uploads_.Hold(record.access());
  return absl::OkStatus();
}

absl::StatusOr<int64_t> JobSubmitter::TakeId() {
  for (;;) {
    const int64_t id = ++last_id_;
    const absl::StatusOr<bool> is_taken =
        files_.Exists(job_files::JobDirectory(options_.storage, id));
    // A submission that the database has refused may have left a folder, which is not taken over.
    if (is_taken.value_or(false)) continue;
    if (is_taken.ok()) return id;
    // Clients repeat a submission many times in an outage, so the id goes back if it is the last.
    int64_t last = id;
    last_id_.compare_exchange_strong(last, id - 1);
    return is_taken.status();
  }
}

}  // namespace gradmesh::coordinator
