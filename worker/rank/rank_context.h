#ifndef GRADMESH_WORKER_RANK_RANK_CONTEXT_H_
#define GRADMESH_WORKER_RANK_RANK_CONTEXT_H_

#include <map>
#include <memory>
#include <vector>

#include "absl/status/statusor.h"
#include "common/compiler/mesh/axes.h"
#include "gradmesh/v1/plan.pb.h"
#include "worker/comm/communicator.h"
#include "worker/rank/device/device.h"

namespace gradmesh::rank {

// A rank's place in the device mesh: its plan, its device, and a process group for each set of mesh
// axes. Use the process groups from one thread only.
class RankContext {
 public:
  // Creates the process groups. All ranks must call this together. `hosts` has all ranks and works
  // on host memory; it and `plan` must outlive the result. `timeout` bounds each wait for a GPU,
  // though the coordinator ends a hang long before the default.
  static absl::StatusOr<RankContext> Join(const v1::Plan& plan, const Device& device,
                                          comm::Communicator& hosts,
                                          absl::Duration timeout = absl::Hours(24));
  // Closes the process groups. All ranks must call this together, and a rank that has failed must
  // not call it.
  absl::Status Leave();

  const v1::Plan& plan() const { return *plan_; }
  const v1::Mesh& mesh() const { return plan_->mesh(); }
  const Device& device() const { return device_; }
  int rank() const { return world().rank(); }

  // These two process groups work on the device's memory. `world` has all ranks, and `group` has
  // this rank and those that differ from it only along `axes`.
  comm::Communicator& world() const { return *world_; }
  comm::Communicator& group(AxisSet axes) const { return *groups_.at(axes); }

  // These two have the same ranks, but work on host memory and never wait for the device.
  comm::Communicator& host_world() const { return *host_world_; }
  comm::Communicator& host_group(AxisSet axes) const { return *host_groups_.at(axes); }

  // Returns the bytes that this rank has sent so far, from host and device memory.
  int64_t bytes_sent() const;

  // Sums a float32 or float64 tensor in place.
  absl::Status AllReduce(comm::Communicator& group, const at::Tensor& tensor) const;

  // Await and ToHost are the only ways in which the host may wait for the device, because they
  // notice a failed collective instead of hanging.
  absl::StatusOr<at::Tensor> Await(const Download& download) const;
  absl::StatusOr<at::Tensor> ToHost(const at::Tensor& tensor) const {
    return Await(device_.StartDownload(tensor));
  }

 private:
  using Groups = std::map<AxisSet, comm::Communicator*>;

  RankContext(const v1::Plan& plan, const Device& device) : plan_(&plan), device_(device) {}

  absl::StatusOr<Groups> SplitAlongAxes(comm::Communicator& all);

  const v1::Plan* plan_;
  Device device_;
  comm::Communicator* world_ = nullptr;
  comm::Communicator* host_world_ = nullptr;
  Groups groups_;
  Groups host_groups_;
  std::vector<std::unique_ptr<comm::Communicator>> owned_;
};

}  // namespace gradmesh::rank

#endif  // GRADMESH_WORKER_RANK_RANK_CONTEXT_H_
