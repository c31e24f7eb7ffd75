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

// A rank's place in the mesh: its device, and its links to the other ranks.
class RankContext {
 public:
  // All ranks must call these together, and Leave only if they have not failed. `hosts` works on
  // host memory. No wait for a GPU takes longer than `patience`; the coordinator ends a hang long
  // before.
  static absl::StatusOr<RankContext> Join(const v1::Plan& plan, const Device& device,
                                          comm::Communicator& hosts,
                                          absl::Duration timeout = absl::Hours(24));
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

  int64_t bytes_sent() const;

  // Sums a float32 or float64 tensor in place.
  absl::Status AllReduce(comm::Communicator& group, const at::Tensor& tensor) const;

  // The only ways in which the host waits for the device.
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
