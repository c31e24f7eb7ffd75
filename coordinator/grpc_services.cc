#include "coordinator/grpc_services.h"

#include "absl/log/log.h"
#include "absl/strings/match.h"
#include "absl/strings/str_join.h"
#include "common/base/status.h"
#include "common/job/state.h"
#include "common/system/rpc/rpc.h"
#include "common/system/security/accounts.h"
#include "coordinator/api/listings.h"
#include "coordinator/task_pool.h"
#include "gradmesh/v1/cluster.grpc.pb.h"
#include "gradmesh/v1/coordinator.grpc.pb.h"

namespace gradmesh::coordinator {
namespace {

using grpc::ServerContext;

constexpr absl::Duration kWatchInterval = absl::Milliseconds(100);

// An administrator may do all that a user may, but may not act as a worker.
enum class Role { kUser, kAdmin, kWorker };

absl::StatusOr<v1::Account> CallerOf(const grpc::ServerContextBase& context,
                                     const AccountBook& accounts, Role role) {
  constexpr std::string_view kScheme = "Bearer ";
  std::string_view header;
  if (const auto found = context.client_metadata().find("authorization");
      found != context.client_metadata().end()) {
    header = {found->second.data(), found->second.size()};
  }
  GM_ASSIGN_OR_RETURN(
      v1::Account caller,
      accounts.Authenticate(
          absl::StartsWithIgnoreCase(header, kScheme) ? header.substr(kScheme.size()) : "",
          context.peer()));
  const bool has_role =
      role == Role::kAdmin ? IsAdmin(caller) : IsWorker(caller) == (role == Role::kWorker);
  if (has_role || accounts.has_no_accounts()) return caller;
  return absl::PermissionDeniedError(absl::StrCat("this call is only for ",
                                                  role == Role::kAdmin  ? "administrators"
                                                  : role == Role::kUser ? "users"
                                                                        : "workers",
                                                  ", and the account ", caller.name(),
                                                  " has the role ", caller.role()));
}

template <typename T>
grpc::Status Answer(absl::StatusOr<T> result, T& response) {
  if (!result.ok()) return ToGrpc(result.status());
  response = *std::move(result);
  return grpc::Status::OK;
}

template <typename T>
absl::StatusOr<T> Nothing(const absl::Status& status) {
  if (!status.ok()) return status;
  return T();
}

class ClientService final : public v1::Coordinator::Service {
 public:
  ClientService(Coordinator& coordinator, AccountBook& accounts)
      : coordinator_(coordinator), accounts_(accounts) {}

  grpc::Status GetCluster(ServerContext* context, const v1::GetClusterRequest* /*request*/,
                          v1::ClusterInfo* response) override {
    return Handle<v1::ClusterInfo>(
        *context, Role::kUser, *response,
        [&](const v1::Account& caller) { return coordinator_.InfoFor(caller); });
  }

  grpc::Status UploadChunk(ServerContext* context, const v1::UploadChunkRequest* request,
                           v1::UploadChunkResponse* response) override {
    return Handle<v1::UploadChunkResponse>(
        *context, Role::kUser, *response, [&](const v1::Account& caller) {
          return coordinator_.uploads().Add(caller.name(), *request);
        });
  }

  grpc::Status SubmitJob(ServerContext* context, const v1::SubmitJobRequest* request,
                         v1::Job* response) override {
    return Handle<v1::Job>(*context, Role::kUser, *response, [&](const v1::Account& caller) {
      return coordinator_.submitter().Submit(caller, *request);
    });
  }

  grpc::Status GetJob(ServerContext* context, const v1::GetJobRequest* request,
                      v1::Job* response) override {
    return Handle<v1::Job>(*context, Role::kUser, *response, [&](const v1::Account& caller) {
      return coordinator_.reader().AwaitEnd(caller, request->id());
    });
  }

  grpc::Status WatchJob(ServerContext* context, const v1::WatchJobRequest* request,
                        grpc::ServerWriter<v1::Job>* writer) override {
    std::string sent;
    while (!context->IsCancelled()) {
      // The token is checked each time, since it may have been revoked meanwhile.
      v1::Job job;
      grpc::Status status =
          Handle<v1::Job>(*context, Role::kUser, job, [&](const v1::Account& caller) {
            return coordinator_.reader().AwaitEnd(
                caller, request->id(), sent.empty() ? absl::ZeroDuration() : kWatchInterval);
          });
      if (!status.ok()) return status;
      std::string news = absl::StrCat(job.state(), job.reason(), job.progress().SerializeAsString(),
                                      absl::StrJoin(job.warnings(), ""));
      if (news != std::exchange(sent, news)) writer->Write(job);
      if (HasEnded(job)) return grpc::Status::OK;
    }
    return grpc::Status::CANCELLED;
  }

  grpc::Status ListJobs(ServerContext* context, const v1::ListJobsRequest* request,
                        v1::ListJobsResponse* response) override {
    return Handle<v1::ListJobsResponse>(
        *context, Role::kUser, *response, [&](const v1::Account& caller) {
          return coordinator_.engine().Read(
              [&](const StateMachine& state) { return PageOfJobs(state, caller, *request); });
        });
  }

  grpc::Status ReadLog(ServerContext* context, const v1::ReadLogRequest* request,
                       v1::ReadLogResponse* response) override {
    return Handle<v1::ReadLogResponse>(
        *context, Role::kUser, *response,
        [&](const v1::Account& caller) { return coordinator_.reader().ReadLog(caller, *request); });
  }

  grpc::Status ReadJobFile(ServerContext* context, const v1::ReadJobFileRequest* request,
                           v1::ReadJobFileResponse* response) override {
    return Handle<v1::ReadJobFileResponse>(
        *context, Role::kUser, *response, [&](const v1::Account& caller) {
          return coordinator_.reader().ReadJobFile(caller, *request);
        });
  }

  grpc::Status CancelJob(ServerContext* context, const v1::CancelJobRequest* request,
                         v1::Job* response) override {
    return Handle<v1::Job>(*context, Role::kUser, *response, [&](const v1::Account& caller) {
      return coordinator_.control().Cancel(caller, request->id());
    });
  }

  grpc::Status PauseJob(ServerContext* context, const v1::PauseJobRequest* request,
                        v1::Job* response) override {
    return Change(*context, request->id(), *response,
                  [&](StateMachine& state) { return state.Pause(request->id()); });
  }

  grpc::Status ResumeJob(ServerContext* context, const v1::ResumeJobRequest* request,
                         v1::Job* response) override {
    return Change(*context, request->id(), *response,
                  [&](StateMachine& state) { return state.Resume(request->id()); });
  }

  grpc::Status CheckpointJob(ServerContext* context, const v1::CheckpointJobRequest* request,
                             v1::Job* response) override {
    return Change(*context, request->id(), *response,
                  [&](StateMachine& state) { return state.RequestCheckpoint(request->id()); });
  }

  grpc::Status ShareJob(ServerContext* context, const v1::ShareJobRequest* request,
                        v1::Job* response) override {
    return Handle<v1::Job>(*context, Role::kUser, *response, [&](const v1::Account& caller) {
      return coordinator_.control().Share(caller, *request);
    });
  }

  grpc::Status DeleteJob(ServerContext* context, const v1::DeleteJobRequest* request,
                         v1::DeleteJobResponse* response) override {
    return Handle<v1::DeleteJobResponse>(
        *context, Role::kUser, *response, [&](const v1::Account& caller) {
          return Nothing<v1::DeleteJobResponse>(
              coordinator_.deleter().Delete(caller, request->id()));
        });
  }

  grpc::Status ListWorkers(ServerContext* context, const v1::ListWorkersRequest* request,
                           v1::ListWorkersResponse* response) override {
    return Handle<v1::ListWorkersResponse>(
        *context, Role::kUser, *response, [&](const v1::Account& /*caller*/) {
          return coordinator_.engine().Read(
              [&](const StateMachine& state) { return PageOfWorkers(state, *request); });
        });
  }

  grpc::Status DrainWorker(ServerContext* context, const v1::DrainWorkerRequest* request,
                           v1::DrainWorkerResponse* response) override {
    return Handle<v1::DrainWorkerResponse>(
        *context, Role::kAdmin, *response, [&](const v1::Account& /*caller*/) {
          return Nothing<v1::DrainWorkerResponse>(coordinator_.control().Drain(*request));
        });
  }

  grpc::Status BackUpDatabase(ServerContext* context, const v1::BackUpDatabaseRequest* /*request*/,
                              grpc::ServerWriter<v1::BackUpDatabaseResponse>* writer) override {
    constexpr size_t kPieceBytes = 1 << 20;
    const absl::StatusOr<v1::Account> caller = CallerOf(*context, accounts_, Role::kAdmin);
    if (!caller.ok()) return ToGrpc(caller.status());
    const auto bytes = coordinator_.store().Serialize();
    if (!bytes.ok()) return ToGrpc(bytes.status());
    v1::BackUpDatabaseResponse piece;
    for (size_t offset = 0; offset < (*bytes)->size(); offset += kPieceBytes) {
      piece.set_data((*bytes)->substr(offset, kPieceBytes));
      if (!writer->Write(piece)) return grpc::Status::CANCELLED;
    }
    LOG(INFO) << caller->name() << " has backed up the database";
    return grpc::Status::OK;
  }

  grpc::Status ListAccounts(ServerContext* context, const v1::ListAccountsRequest* request,
                            v1::ListAccountsResponse* response) override {
    return Handle<v1::ListAccountsResponse>(
        *context, Role::kAdmin, *response, [&](const v1::Account& /*caller*/) {
          const absl::StatusOr<std::vector<v1::Account>> all = accounts_.List();
          return all.ok() ? PageOfAccounts(*all, *request) : all.status();
        });
  }

  grpc::Status UpdateAccount(ServerContext* context, const v1::UpdateAccountRequest* request,
                             v1::Account* response) override {
    return Handle<v1::Account>(*context, Role::kAdmin, *response, [&](const v1::Account& caller) {
      absl::StatusOr<v1::Account> account = accounts_.Update(request->account());
      if (!account.ok()) return account;
      coordinator_.engine().Update([&](StateMachine& state) { state.SetEntitlement(*account); });
      LOG(INFO) << caller.name() << " has changed the account " << account->name();
      return account;
    });
  }

  grpc::Status CreateToken(ServerContext* context, const v1::CreateTokenRequest* request,
                           v1::CreateTokenResponse* response) override {
    return Handle<v1::CreateTokenResponse>(
        *context, Role::kAdmin, *response, [&](const v1::Account& caller) {
          absl::StatusOr<v1::CreateTokenResponse> made = accounts_.CreateToken(request->account());
          LOG_IF(INFO, made.ok()) << caller.name() << " has made the token " << made->id()
                                  << " for " << request->account();
          return made;
        });
  }

  grpc::Status RevokeToken(ServerContext* context, const v1::RevokeTokenRequest* request,
                           v1::RevokeTokenResponse* response) override {
    return Handle<v1::RevokeTokenResponse>(
        *context, Role::kAdmin, *response, [&](const v1::Account& caller) {
          const absl::Status status = accounts_.RevokeToken(request->id());
          LOG_IF(INFO, status.ok()) << caller.name() << " has revoked the token " << request->id();
          return Nothing<v1::RevokeTokenResponse>(status);
        });
  }

 private:
  template <typename T>
  grpc::Status Handle(const ServerContext& context, Role role, T& response,
                      absl::FunctionRef<absl::StatusOr<T>(const v1::Account&)> handler) {
    const absl::StatusOr<v1::Account> caller = CallerOf(context, accounts_, role);
    return caller.ok() ? Answer(handler(*caller), response) : ToGrpc(caller.status());
  }

  grpc::Status Change(const ServerContext& context, int64_t id, v1::Job& response,
                      absl::FunctionRef<absl::Status(StateMachine&)> request) {
    return Handle<v1::Job>(context, Role::kUser, response, [&](const v1::Account& caller) {
      return coordinator_.control().Change(caller, id, request);
    });
  }

  Coordinator& coordinator_;
  AccountBook& accounts_;
};

// A worker nearly always has this call open, so its end is the first sign of that worker's death.
class AssignmentsCall final : public grpc::ServerUnaryReactor {
 public:
  explicit AssignmentsCall(std::function<void()> on_hang_up) : on_hang_up_(std::move(on_hang_up)) {}

  void OnCancel() override { on_hang_up_(); }
  void OnDone() override { delete this; }

 private:
  const std::function<void()> on_hang_up_;
};

// All workers' calls take their turns on one thread. With a thread each, a client's call would wait
// for the Engine's lock behind hundreds of heartbeats.
class ClusterService final : public v1::Cluster::CallbackService {
 public:
  ClusterService(WorkerGateway& gateway, const AccountBook& accounts)
      : gateway_(gateway), accounts_(accounts) {}

  grpc::ServerUnaryReactor* Report(grpc::CallbackServerContext* context,
                                   const v1::WorkerReport* request,
                                   v1::ReportReceipt* response) override {
    if (const auto caller = CallerOf(*context, accounts_, Role::kWorker); !caller.ok()) {
      return Refuse(*context, caller.status());
    }
    const v1::WorkerInfo& worker = request->worker();
    if (worker.id().empty() || worker.slots() < 1 || worker.threads_per_slot() < 1) {
      return Refuse(*context, BadInput("a worker needs an id, a slot and a thread"));
    }
    grpc::ServerUnaryReactor* const call = context->DefaultReactor();
    calls_.Add(0, [this, call, request, response] {
      call->Finish(Answer(gateway_.Report(*request), *response));
    });
    return call;
  }

  grpc::ServerUnaryReactor* AwaitAssignments(grpc::CallbackServerContext* context,
                                             const v1::AwaitAssignmentsRequest* request,
                                             v1::AssignmentSet* response) override {
    if (const auto caller = CallerOf(*context, accounts_, Role::kWorker); !caller.ok()) {
      return Refuse(*context, caller.status());
    }
    auto* const call = new AssignmentsCall([this, id = request->worker_id()] {
      calls_.Add(0, [this, id] { gateway_.NoteHangUp(id); });
    });
    calls_.Add(0, [this, call, request = *request, response] {
      gateway_.AwaitAssignments(request, [call, response](v1::AssignmentSet assigned) {
        *response = std::move(assigned);
        call->Finish(grpc::Status::OK);
      });
    });
    return call;
  }

  grpc::ServerUnaryReactor* GetTask(grpc::CallbackServerContext* context,
                                    const v1::AttemptId* request, v1::Task* response) override {
    if (const auto caller = CallerOf(*context, accounts_, Role::kWorker); !caller.ok()) {
      return Refuse(*context, caller.status());
    }
    grpc::ServerUnaryReactor* const call = context->DefaultReactor();
    calls_.Add(0, [this, call, request, response] {
      gateway_.GetTask(*request, [call, response](absl::StatusOr<v1::Task> task) {
        call->Finish(Answer(std::move(task), *response));
      });
    });
    return call;
  }

 private:
  static grpc::ServerUnaryReactor* Refuse(grpc::CallbackServerContext& context,
                                          const absl::Status& status) {
    grpc::ServerUnaryReactor* const call = context.DefaultReactor();
    call->Finish(ToGrpc(status));
    return call;
  }

  WorkerGateway& gateway_;
  const AccountBook& accounts_;
  TaskPool calls_{"worker-calls", 1};
};

}  // namespace

std::unique_ptr<grpc::Service> MakeClientService(Coordinator& coordinator, AccountBook& accounts) {
  return std::make_unique<ClientService>(coordinator, accounts);
}

std::unique_ptr<grpc::Service> MakeClusterService(Coordinator& coordinator, AccountBook& accounts) {
  return std::make_unique<ClusterService>(coordinator.gateway(), accounts);
}

}  // namespace gradmesh::coordinator
