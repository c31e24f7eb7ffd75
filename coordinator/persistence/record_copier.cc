#include "coordinator/persistence/record_copier.h"

#include "absl/log/log.h"
#include "absl/synchronization/blocking_counter.h"
#include "common/base/status.h"
#include "common/base/text.h"
#include "common/job/state.h"

namespace gradmesh::coordinator {
namespace {

constexpr size_t kMostCopyThreads = 16;
constexpr absl::Duration kBetweenCopyRounds = absl::Seconds(1);

}  // namespace

RecordCopier::RecordCopier(RecordFolder folder, int64_t copied_revision,
                           const std::set<int64_t>& programs)
    : folder_(std::move(folder)),
      copied_revision_(copied_revision),
      writers_("records", kMostCopyThreads) {
  for (const int64_t id : programs) programs_.try_emplace(id);
  thread_ = std::jthread([this] { Work(); });
}

RecordCopier::~RecordCopier() {
  const absl::MutexLock lock(mutex_);
  is_closing_ = true;
}

void RecordCopier::Add(const ClusterState& cluster, std::vector<JobSnapshot> jobs) {
  const absl::MutexLock lock(mutex_);
  cluster_ = cluster;
  ++requested_;
  for (JobSnapshot& job : jobs) {
    const int64_t id = job.record.job().id();
    const std::pair<int, int> stage(job.record.job().state(), job.record.attempts());
    is_urgent_ |= std::exchange(stages_[id], stage) != stage && last_result_.ok();
    if (HasEnded(job.record.job())) stages_.erase(id);
    changes_[id] = std::move(job);
  }
}

void RecordCopier::Remove(int64_t id) {
  const absl::MutexLock lock(mutex_);
  changes_[id] = std::nullopt;
  ++requested_;
}

absl::Status RecordCopier::Await(absl::Time deadline) {
  const absl::MutexLock lock(mutex_);
  if (written_ == requested_) return absl::OkStatus();
  // An earlier failure is no answer, since the storage may be back.
  if (!last_result_.ok()) ++requested_;
  const int64_t request = requested_;
  is_urgent_ = true;
  const auto is_tried = [&]() ABSL_SHARED_LOCKS_REQUIRED(mutex_) { return tried_ >= request; };
  if (!mutex_.AwaitWithDeadline(absl::Condition(&is_tried), deadline)) {
    return absl::UnavailableError(folder_.directory() + " is slow to answer");
  }
  return written_ >= request ? absl::OkStatus() : last_result_;
}

void RecordCopier::Work() {
  const auto is_due = [this]()
                          ABSL_SHARED_LOCKS_REQUIRED(mutex_) { return is_urgent_ || is_closing_; };
  const absl::MutexLock lock(mutex_);
  while (true) {
    mutex_.AwaitWithTimeout(absl::Condition(&is_due), kBetweenCopyRounds);
    is_urgent_ = false;
    if (is_closing_ && (written_ == requested_ || !last_result_.ok())) return;
    if (written_ == requested_) continue;
    const int64_t request = requested_;
    const ClusterState cluster = cluster_;
    Changes changes = std::exchange(changes_, {});
    mutex_.unlock();
    const absl::Status status = WriteRound(cluster, changes);
    LOG_IF_EVERY_N_SEC(ERROR, !status.ok(), 60)
        << "will try again to copy the jobs' records to the storage: "
        << Printable(status.message());
    mutex_.lock();
    changes_.merge(changes);  // This keeps the newer change to a job.
    last_result_ = status;
    tried_ = request;
    if (status.ok()) written_ = request;
  }
}

absl::Status RecordCopier::WriteRound(const ClusterState& cluster, Changes& changes) {
  std::vector<absl::Status> results(changes.size());
  absl::BlockingCounter unfinished(static_cast<int>(changes.size()));
  auto result = results.begin();
  for (const auto& change : changes) {
    writers_.Add(change.first, [this, &change, &unfinished, result] {
      *result = WriteJob(change.first, change.second);
      unfinished.DecrementCount();
    });
    ++result;
  }
  // The summary does not wait for this round's records, so it vouches only for earlier rounds.
  absl::Status status = folder_.WriteSummary({cluster, copied_revision_});
  unfinished.Wait();
  auto change = changes.begin();
  for (const absl::Status& each : results) {
    status.Update(each);
    change = each.ok() ? changes.erase(change) : std::next(change);
  }
  if (status.ok()) copied_revision_ = cluster.revision;
  return status;
}

absl::Status RecordCopier::WriteJob(int64_t id, const std::optional<JobSnapshot>& job) {
  const std::shared_ptr<const v1::Program> program = job ? job->program : nullptr;
  absl::ReleasableMutexLock reading(mutex_);
  const auto known = programs_.find(id);
  const bool has_file = known != programs_.end();
  const bool is_new = program != nullptr && (!has_file || known->second.lock() != program);
  reading.Release();

  // The record comes first, because a disk that is nearly full refuses a large Program.
  GM_RETURN_IF_ERROR(job ? folder_.WriteRecord(job->record) : folder_.RemoveRecord(id));
  if (job && is_new) {
    GM_RETURN_IF_ERROR(folder_.WriteProgram(*job));
    const absl::MutexLock lock(mutex_);
    programs_[id] = program;
  } else if (has_file && program == nullptr) {
    GM_RETURN_IF_ERROR(folder_.RemoveProgram(id));
    const absl::MutexLock lock(mutex_);
    programs_.erase(id);
  }
  return absl::OkStatus();
}

}  // namespace gradmesh::coordinator
