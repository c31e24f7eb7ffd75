// This program simulates many workers. Each has a connection of its own and reports what a real
// worker with eight GPUs would, but it starts no process, and its jobs never end.

#include <deque>

#include "absl/synchronization/mutex.h"
#include "absl/time/clock.h"
#include "common/base/version.h"
#include "common/storage/job_files.h"
#include "common/system/process/host.h"
#include "common/system/process/program.h"
#include "common/system/rpc/rpc.h"
#include "gradmesh/v1/cluster.grpc.pb.h"

namespace gradmesh::bench {
namespace {

constexpr absl::Duration kHeartbeat = absl::Milliseconds(500);
constexpr int kGpus = 8;

template <typename Request, typename Response>
struct Call {
  grpc::ClientContext context;
  Request request;
  Response response;
};

// Returns what preparing the benchmark's data would give.
v1::Prepared Line() {
  v1::Prepared prepared;
  prepared.mutable_data()->set_train_rows(2);
  for (const char* name : {"x", "y"}) {
    v1::FeatureSummary& feature = (*prepared.mutable_data()->mutable_features())[name];
    feature.set_form(v1::FeatureSummary::NUMBERS);
    feature.add_shape(1);
  }
  return prepared;
}

class Worker {
 public:
  Worker(const Endpoint& endpoint, const v1::WorkerInfo::Storage& storage, int number)
      : stub_(v1::Cluster::NewStub(Connect(endpoint))) {
    const std::string name = absl::StrCat("simulated-", number);
    info_.set_id(name);
    info_.set_name(name);
    info_.set_host(name);
    info_.set_version(kVersion);
    info_.set_address(name);
    // The spare slot lets queued jobs prepare their data.
    info_.set_slots(kGpus + 1);
    info_.set_threads_per_slot(1);
    *info_.mutable_storage() = storage;
    for (int i = 0; i < kGpus; ++i) {
      v1::Gpu& gpu = *info_.add_gpus();
      gpu.set_uuid(absl::StrCat("GPU-", name, "-", i));
      gpu.set_memory_bytes(80'000'000'000);
      gpu.set_utilization(1);
    }
  }

  // Sends a heartbeat, unless the last one is still on its way.
  void Report() {
    const auto call = std::make_shared<Call<v1::WorkerReport, v1::ReportReceipt>>();
    {
      const absl::MutexLock lock(mutex_);
      if (std::exchange(is_reporting_, true)) return;
      *call->request.mutable_worker() = info_;
      call->request.set_sequence(++reports_);
      for (const v1::Assignment& assignment : assigned_.assignments()) {
        Describe(assignment, *call->request.add_attempts());
      }
    }
    stub_->async()->Report(&call->context, &call->request, &call->response,
                           [this, call](const grpc::Status& /*status*/) {
                             const absl::MutexLock lock(mutex_);
                             for (const auto& entry : call->response.stored()) {
                               steps_[{entry.attempt().job(), entry.attempt().number()}].stored =
                                   entry.records();
                             }
                             is_reporting_ = false;
                           });
  }

  void AwaitAssignments(uint64_t known_revision) {
    const auto call = std::make_shared<Call<v1::AwaitAssignmentsRequest, v1::AssignmentSet>>();
    call->request.set_worker_id(info_.id());
    call->request.set_known_revision(known_revision);
    call->context.set_wait_for_ready(true);
    stub_->async()->AwaitAssignments(&call->context, &call->request, &call->response,
                                     [this, call, known_revision](const grpc::Status& status) {
                                       if (!status.ok()) return;
                                       if (call->response.revision() != known_revision) {
                                         const absl::MutexLock lock(mutex_);
                                         assigned_ = call->response;
                                       }
                                       AwaitAssignments(call->response.revision());
                                     });
  }

 private:
  // An attempt takes one step with each heartbeat, and sends it until the coordinator has stored
  // it.
  struct Steps {
    int64_t taken = 0;
    int64_t stored = 0;
  };

  void Describe(const v1::Assignment& assignment, v1::AttemptReport& report)
      ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_) {
    const v1::AttemptId& id = *report.mutable_attempt() = assignment.task().attempt();
    report.set_slots(assignment.ranks_size());
    *report.mutable_gpus() = assignment.gpus();
    if (assignment.task().has_prepare()) {
      *report.add_outcomes()->mutable_prepared() = Line();
      return;
    }
    Steps& steps = steps_[{id.job(), id.number()}];
    for (const int rank : assignment.ranks()) {
      v1::RankStatus& status = *report.add_statuses();
      status.set_rank(rank);
      status.set_phase(v1::RankStatus::TRAINING);
      status.set_step(reports_);
      status.mutable_activity()->set_steps(reports_);
      if (rank > 0) continue;
      report.set_first_record(steps.stored);
      ++steps.taken;
      for (int64_t number = steps.stored + 1; number <= steps.taken; ++number) {
        v1::StepRecord& step = *report.add_records()->mutable_step();
        step.set_step(number);
        step.set_seconds(absl::ToDoubleSeconds(kHeartbeat));
      }
    }
  }

  const std::unique_ptr<v1::Cluster::Stub> stub_;
  v1::WorkerInfo info_;
  absl::Mutex mutex_;
  v1::AssignmentSet assigned_ ABSL_GUARDED_BY(mutex_);
  std::map<std::pair<int64_t, int>, Steps> steps_ ABSL_GUARDED_BY(mutex_);
  int64_t reports_ ABSL_GUARDED_BY(mutex_) = 0;
  bool is_reporting_ ABSL_GUARDED_BY(mutex_) = false;
};

absl::Status Run(const EndpointFlags& flags, const std::string& folder, int count) {
  RaiseOpenFileLimit();
  GM_ASSIGN_OR_RETURN(const Endpoint endpoint, ReadEndpoint(flags));
  v1::WorkerInfo::Storage storage;
  storage.set_path(folder);
  GM_ASSIGN_OR_RETURN(*storage.mutable_token(),
                      ReadFile(LocalFileSystem(), JoinPath(folder, job_files::kStorageToken), 100));
  std::deque<Worker> workers;
  for (int number = 0; number < count; ++number) {
    workers.emplace_back(endpoint, storage, number).AwaitAssignments(0);
    absl::SleepFor(absl::Milliseconds(3));
  }
  for (absl::Time due = absl::Now();;) {
    for (Worker& worker : workers) {
      worker.Report();
      absl::SleepFor((due += kHeartbeat / count) - absl::Now());
    }
    due = std::max(due, absl::Now());
  }
}

}  // namespace
}  // namespace gradmesh::bench

int main(int argc, char** argv) {
  CLI::App app("Stands in for many workers, until it is killed.", "simulated_workers");
  gradmesh::EndpointFlags coordinator;
  std::string storage;
  int count = 0;
  gradmesh::AddEndpointOptions(app, coordinator);
  app.add_option("--storage", storage)->required();
  app.add_option("--count", count)->required()->check(CLI::PositiveNumber);
  gradmesh::StartProgram(app, argc, argv);
  gradmesh::EndProgram(app, gradmesh::bench::Run(coordinator, storage, count));
}
