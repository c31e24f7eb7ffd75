#ifndef GRADMESH_CLIENT_CLI_CLIENT_H_
#define GRADMESH_CLIENT_CLI_CLIENT_H_

#include <cstdint>
#include <memory>
#include <optional>
#include <string>

#include "absl/functional/function_ref.h"
#include "absl/status/statusor.h"
#include "gradmesh/v1/coordinator.grpc.pb.h"

namespace gradmesh::cli {

// Calls a coordinator. Every call has a deadline, and an error of the network names the address.
class Client {
 public:
  explicit Client(std::string address);

  absl::StatusOr<v1::Job> Submit(const v1::JobSpec& spec, bool check_only = false,
                                 int64_t resume_job = 0) const;
  absl::StatusOr<v1::Job> Get(int64_t id) const;
  absl::StatusOr<v1::Job> Cancel(int64_t id) const;
  absl::StatusOr<v1::Job> Pause(int64_t id) const;
  absl::StatusOr<v1::Job> Resume(int64_t id) const;
  absl::StatusOr<v1::Job> Checkpoint(int64_t id) const;
  // With all pages.
  absl::StatusOr<v1::ListJobsResponse> Jobs() const;
  absl::StatusOr<v1::ListWorkersResponse> Workers() const;
  absl::StatusOr<std::string> Log(int64_t id, std::optional<int> rank) const;

  // Shows each change until the job has ended, and returns it then. `interruption` is asked often,
  // from another thread; an error from it ends the watch.
  absl::StatusOr<v1::Job> Watch(int64_t id, absl::FunctionRef<void(const v1::Job&)> show,
                                absl::FunctionRef<absl::Status()> interruption) const;

 private:
  template <typename Request, typename Response>
  using Method = grpc::Status (v1::Coordinator::Stub::*)(grpc::ClientContext*, const Request&,
                                                         Response*);

  template <typename Request, typename Response>
  absl::StatusOr<Response> Call(Method<Request, Response> method, const Request& request) const;
  absl::Status Explain(const grpc::Status& status) const;

  const std::string address_;
  const std::unique_ptr<v1::Coordinator::Stub> stub_;
};

}  // namespace gradmesh::cli

#endif  // GRADMESH_CLIENT_CLI_CLIENT_H_
