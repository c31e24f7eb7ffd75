#ifndef GRADMESH_CLIENT_CLI_RPC_CLIENT_H_
#define GRADMESH_CLIENT_CLI_RPC_CLIENT_H_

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

// Calls a coordinator. Every call has a deadline, and an error of the network names the address.
class Client {
 public:
  template <typename Request, typename Response>
  using Method = grpc::Status (Api::*)(grpc::ClientContext*, const Request&, Response*);

  explicit Client(const Endpoint& endpoint);
  static absl::StatusOr<Client> For(const EndpointFlags& flags);

  template <typename Request, typename Response>
  absl::StatusOr<Response> Call(Method<Request, Response> method,
                                const Request& request = {}) const {
    Response response;
    GM_RETURN_IF_ERROR(Send([&](grpc::ClientContext& context) {
      return ((*stub_).*method)(&context, request, &response);
    }));
    return response;
  }

  // For a request that has only a job's id.
  template <typename Request, typename Response>
  absl::StatusOr<Response> About(Method<Request, Response> method, int64_t id) const {
    Request request;
    request.set_id(id);
    return Call(method, request);
  }

  // For a call that can be repeated, to a coordinator that has answered before and may restart.
  template <typename Request, typename Response>
  absl::StatusOr<Response> Insist(Method<Request, Response> method, const Request& request) const {
    absl::StatusOr<Response> response;
    Retry([&] { return (response = Call(method, request)).status(); });
    return response;
  }

  // All pages of a list as one.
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

  // Reads a file of a job from `offset` to its end, and returns its size.
  absl::StatusOr<int64_t> ReadFile(int64_t id, const std::string& name, int64_t offset,
                                   absl::FunctionRef<absl::Status(std::string_view)> take) const;

  // Shows each change until the job has ended, and returns it then. `interruption` is asked often,
  // from another thread; an error from it ends the watch.
  absl::StatusOr<v1::Job> Watch(int64_t id, absl::FunctionRef<void(const v1::Job&)> show,
                                absl::FunctionRef<absl::Status()> interruption) const;

 private:
  absl::Status Send(absl::FunctionRef<grpc::Status(grpc::ClientContext&)> call) const;
  static void Retry(absl::FunctionRef<absl::Status()> call);
  absl::Status Explain(const grpc::Status& status) const;

  std::string address_;
  bool has_tls_;
  std::unique_ptr<Api> stub_;
};

}  // namespace gradmesh::cli

#endif  // GRADMESH_CLIENT_CLI_RPC_CLIENT_H_
