#ifndef GRADMESH_WORKER_RANK_SITE_H_
#define GRADMESH_WORKER_RANK_SITE_H_

#include <array>
#include <memory>

#include "absl/status/statusor.h"
#include "gradmesh/v1/plan.pb.h"
#include "worker/comm/communicator.h"
#include "worker/rank/device.h"

namespace gradmesh::rank {

// A rank's place in the mesh: its device, and its links to the other ranks.
class Site {
 public:
  // All ranks must call this together.
  static absl::StatusOr<Site> Join(const v1::Plan& plan, const Device& device,
                                   comm::Communicator& world);

  const v1::Plan& plan() const { return *plan_; }
  const v1::Mesh& mesh() const { return plan_->mesh(); }
  const Device& device() const { return device_; }
  int rank() const { return world().rank(); }

  comm::Communicator& world() const { return *groups_[v1::DATA_AND_MODEL]; }
  // This rank and those that differ from it only along `axes`.
  comm::Communicator& along(v1::Axes axes) const { return *groups_[axes]; }

  // Sums a float32 or float64 tensor in place.
  absl::Status AllReduce(v1::Axes axes, const at::Tensor& tensor) const;

 private:
  Site(const v1::Plan& plan, const Device& device) : plan_(&plan), device_(device) {}

  const v1::Plan* plan_;
  Device device_;
  std::array<comm::Communicator*, v1::Axes_ARRAYSIZE> groups_ = {};
  std::array<std::unique_ptr<comm::Communicator>, v1::Axes_ARRAYSIZE> owned_;
};

}  // namespace gradmesh::rank

#endif  // GRADMESH_WORKER_RANK_SITE_H_
