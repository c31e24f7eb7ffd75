#ifndef GRADMESH_CLIENT_CLI_RPC_CLIENT_H_
#define GRADMESH_CLIENT_CLI_RPC_CLIENT_H_

#include <atomic>
#include <cstdint>
#include <memory>
#include <string>

#include "absl/functional/function_ref.h"
#include "absl/status/statusor.h"
#include "common/base/status.h"
#include "common/system/rpc/endpoint.h"
#include "gradmesh/v1/coordinator.grpc.pb.h"

namespace gradmesh::cli {

using Api = v1::Coordinator::Stub;

// A blocking gRPC client of a coordinator, which any thread may use. Every call but Watch has a
// deadline, and a network error names the coordinator's address. Without TLS, nothing is sent to
// a program of another Unix user on this host.
class Client {
 public:
  template <typename Request, typename Response>
  using Method = grpc::Status (Api::*)(grpc::ClientContext*, const Request&, Response*);

  explicit Client(const Endpoint& endpoint);
  // Reads the token and the CA certificate that `flags` name. No call is made yet.
  static absl::StatusOr<Client> For(const EndpointFlags& flags);

  // Makes one call, such as Call(&Api::GetCluster), with no retry.
  template <typename Request, typename Response>
  absl::StatusOr<Response> Call(Method<Request, Response> method,
                                const Request& request = {}) const {
    Response response;
    GM_RETURN_IF_ERROR(Send([&](grpc::ClientContext& context) {
      return ((*stub_).*method)(&context, request, &response);
    }));
    return response;
  }

  // Makes a call whose request has only a job's id.
  template <typename Request, typename Response>
  absl::StatusOr<Response> CallWithId(Method<Request, Response> method, int64_t id) const {
    Request request;
    request.set_id(id);
    return Call(method, request);
  }

  // Retries for up to a minute while the coordinator is unreachable, as it is during a restart. The
  // call must be idempotent. Make a plain Call first, so that a wrong address fails at once.
  template <typename Request, typename Response>
  absl::StatusOr<Response> CallWithRetries(Method<Request, Response> method,
                                           const Request& request) const {
    absl::StatusOr<Response> response;
    Retry([&] { return (response = Call(method, request)).status(); });
    return response;
  }

  // Fetches a job again for a command that waits for it, by the rules of CallWithRetries.
  absl::StatusOr<v1::Job> PollJob(int64_t id) const;

  // Fetches every page of a list, and returns them merged into one response.
  template <typename Request, typename Response>
  absl::StatusOr<Response> List(Method<Request, Response> method, Request request = {}) const {
    Response all;
    do {
      GM_ASSIGN_OR_RETURN(const Response page, Call(method, request));
      all.MergeFrom(page);
      request.set_page_token(page.next_page_token());
    } while (!request.page_token().empty());
    all.clear_next_page_token();
    return all;
  }

  // Passes a file of job `id` to `take` in pieces, from `offset` to the end, and returns its size.
  absl::StatusOr<int64_t> ReadFile(int64_t id, const std::string& name, int64_t offset,
                                   absl::FunctionRef<absl::Status(std::string_view)> take) const;

  // Calls `show` whenever the job changes, and returns the job once it has ended. The watch
  // survives a restart of the coordinator. `interruption` is polled every 20 ms from another
  // thread; an error from it ends the watch and is returned.
  absl::StatusOr<v1::Job> Watch(int64_t id, absl::FunctionRef<void(const v1::Job&)> show,
                                absl::FunctionRef<absl::Status()> interruption) const;

 private:
  absl::Status Send(absl::FunctionRef<grpc::Status(grpc::ClientContext&)> call) const;
  static void Retry(absl::FunctionRef<absl::Status()> call);
  // Converts `status`. If the coordinator was unavailable, adds its address, and the flags to check
  // unless a call has succeeded with them.
  absl::Status Explain(const grpc::Status& status) const;

  Endpoint endpoint_;
  std::unique_ptr<Api> stub_;
  std::unique_ptr<std::atomic<bool>> has_answered_ = std::make_unique<std::atomic<bool>>(false);
};

}  // namespace gradmesh::cli

#endif  // GRADMESH_CLIENT_CLI_RPC_CLIENT_H_
