#include "coordinator/services.h"

#include "absl/strings/numbers.h"
#include "absl/strings/str_join.h"
#include "common/base/status.h"
#include "common/job/state.h"
#include "common/rpc/rpc.h"
#include "gradmesh/v1/cluster.grpc.pb.h"
#include "gradmesh/v1/coordinator.grpc.pb.h"

namespace gradmesh::coordinator {
namespace {

using grpc::ServerContext;

constexpr int kLargestPage = 1000;
constexpr absl::Duration kWatchInterval = absl::Milliseconds(100);
constexpr absl::Duration kOrdersSlice = absl::Milliseconds(250);
constexpr int kOrdersSlices = 20;

template <typename T>
grpc::Status Answer(absl::StatusOr<T> result, T* response) {
  if (!result.ok()) return ToGrpc(result.status());
  *response = *std::move(result);
  return grpc::Status::OK;
}

v1::Job Abridged(v1::Job job) {
  job.clear_spec();
  job.clear_plan();
  job.clear_ranks();
  job.clear_layers();
  job.clear_estimate();
  auto& evaluations = *job.mutable_progress()->mutable_evaluations();
  if (!evaluations.empty()) evaluations.erase(evaluations.begin(), evaluations.end() - 1);
  return job;
}

class ClientService final : public v1::Coordinator::Service {
 public:
  explicit ClientService(Coordinator& coordinator) : coordinator_(coordinator) {}

  grpc::Status SubmitJob(ServerContext* /*context*/, const v1::SubmitJobRequest* request,
                         v1::Job* response) override {
    return Answer(coordinator_.Submit(*request), response);
  }

  grpc::Status GetJob(ServerContext* /*context*/, const v1::GetJobRequest* request,
                      v1::Job* response) override {
    return Answer(coordinator_.AwaitEnd(request->id(), absl::ZeroDuration()), response);
  }

  grpc::Status WatchJob(ServerContext* context, const v1::WatchJobRequest* request,
                        grpc::ServerWriter<v1::Job>* writer) override {
    std::string sent;
    while (!context->IsCancelled()) {
      const absl::StatusOr<v1::Job> job = coordinator_.AwaitEnd(
          request->id(), sent.empty() ? absl::ZeroDuration() : kWatchInterval);
      if (!job.ok()) return ToGrpc(job.status());
      std::string news =
          absl::StrCat(job->state(), job->reason(), job->progress().SerializeAsString(),
                       absl::StrJoin(job->warnings(), ""));
      if (news != std::exchange(sent, news)) writer->Write(*job);
      if (HasEnded(*job)) return grpc::Status::OK;
    }
    return grpc::Status::CANCELLED;
  }

  grpc::Status ListJobs(ServerContext* /*context*/, const v1::ListJobsRequest* request,
                        v1::ListJobsResponse* response) override {
    int64_t newest = INT64_MAX;
    if (!request->page_token().empty() && !absl::SimpleAtoi(request->page_token(), &newest)) {
      return ToGrpc(BadInput("page_token must be the next_page_token of an earlier answer"));
    }
    const int size =
        request->page_size() > 0 ? std::min(request->page_size(), kLargestPage) : kLargestPage;
    coordinator_.Inspect([&](const StateMachine& state) {
      auto next = std::make_reverse_iterator(state.jobs().upper_bound(newest));
      for (; next != state.jobs().rend() && response->jobs_size() < size; ++next) {
        *response->add_jobs() = Abridged(next->second.job());
      }
      if (next != state.jobs().rend()) response->set_next_page_token(absl::StrCat(next->first));
    });
    return grpc::Status::OK;
  }

  grpc::Status CancelJob(ServerContext* /*context*/, const v1::CancelJobRequest* request,
                         v1::Job* response) override {
    const auto cancel = [&](StateMachine& state, absl::Time now) {
      return state.Cancel(request->id(), now);
    };
    return Answer(coordinator_.Change(request->id(), cancel), response);
  }

  grpc::Status PauseJob(ServerContext* /*context*/, const v1::PauseJobRequest* request,
                        v1::Job* response) override {
    const auto pause = [&](StateMachine& state, absl::Time now) {
      return state.Pause(request->id(), now);
    };
    return Answer(coordinator_.Change(request->id(), pause), response);
  }

  grpc::Status ResumeJob(ServerContext* /*context*/, const v1::ResumeJobRequest* request,
                         v1::Job* response) override {
    const auto resume = [&](StateMachine& state, absl::Time /*now*/) {
      return state.Resume(request->id());
    };
    return Answer(coordinator_.Change(request->id(), resume), response);
  }

  grpc::Status CheckpointJob(ServerContext* /*context*/, const v1::CheckpointJobRequest* request,
                             v1::Job* response) override {
    const auto ask = [&](StateMachine& state, absl::Time /*now*/) {
      return state.RequestCheckpoint(request->id());
    };
    return Answer(coordinator_.Change(request->id(), ask), response);
  }

  grpc::Status ReadLog(ServerContext* /*context*/, const v1::ReadLogRequest* request,
                       v1::ReadLogResponse* response) override {
    return Answer(coordinator_.ReadLog(*request), response->mutable_text());
  }

  grpc::Status ReadJobFile(ServerContext* /*context*/, const v1::ReadJobFileRequest* request,
                           v1::ReadJobFileResponse* response) override {
    return Answer(coordinator_.ReadJobFile(*request), response);
  }

  grpc::Status ListWorkers(ServerContext* /*context*/, const v1::ListWorkersRequest* /*request*/,
                           v1::ListWorkersResponse* response) override {
    coordinator_.Inspect([&](const StateMachine& state) {
      for (const auto& [info, free_slots, free_gpus, why_unavailable, is_doubtful] :
           state.Vacancies()) {
        v1::Worker& worker = *response->add_workers();
        worker.set_name(info->name());
        worker.set_host(info->host());
        worker.set_slots(info->slots());
        worker.set_free_slots(free_slots);
        worker.set_threads_per_slot(info->threads_per_slot());
        *worker.mutable_gpus() = info->gpus();
        worker.set_free_gpus(static_cast<int>(free_gpus.size()));
        worker.set_why_no_gpus(info->why_no_gpus());
        worker.set_address(info->address());
        worker.set_why_unavailable(why_unavailable);
      }
    });
    return grpc::Status::OK;
  }

 private:
  Coordinator& coordinator_;
};

class ClusterService final : public v1::Cluster::Service {
 public:
  explicit ClusterService(Coordinator& coordinator) : coordinator_(coordinator) {}

  grpc::Status Report(ServerContext* /*context*/, const v1::WorkerReport* request,
                      v1::ReportReceipt* response) override {
    const v1::WorkerInfo& worker = request->worker();
    if (worker.id().empty() || worker.slots() < 1 || worker.threads_per_slot() < 1) {
      return ToGrpc(BadInput("a worker needs an id, a slot and a thread"));
    }
    return Answer(coordinator_.Report(*request), response);
  }

  grpc::Status AwaitOrders(ServerContext* context, const v1::AwaitOrdersRequest* request,
                           v1::Orders* response) override {
    // A worker nearly always has this call open, so its end is the first sign of that worker's
    // death.
    for (int slice = 0; slice < kOrdersSlices && !context->IsCancelled(); ++slice) {
      *response = coordinator_.AwaitOrders(*request, kOrdersSlice);
      if (response->revision() != request->known_revision()) break;
    }
    if (context->IsCancelled()) coordinator_.NoteHangUp(request->worker_id());
    return grpc::Status::OK;
  }

 private:
  Coordinator& coordinator_;
};

}  // namespace

std::unique_ptr<grpc::Service> MakeClientService(Coordinator& coordinator) {
  return std::make_unique<ClientService>(coordinator);
}

std::unique_ptr<grpc::Service> MakeClusterService(Coordinator& coordinator) {
  return std::make_unique<ClusterService>(coordinator);
}

}  // namespace gradmesh::coordinator
