#ifndef GRADMESH_WORKER_RANK_OPS_BOUND_ARGUMENTS_H_
#define GRADMESH_WORKER_RANK_OPS_BOUND_ARGUMENTS_H_

#include <functional>
#include <utility>
#include <vector>

#include "ATen/core/stack.h"
#include "gradmesh/v1/program.pb.h"

namespace gradmesh::rank {

// Holds the values of a graph during one pass, by their positions.
using Frame = std::vector<c10::IValue>;

// Holds the arguments of one node in the form that LibTorch takes. Constants are converted once,
// so a call only copies them and fills in the values of the graph.
class BoundArguments {
 public:
  BoundArguments(const v1::Node& node, at::Device device);

  int size() const { return static_cast<int>(constants_.size()); }
  // Returns null if the argument is, or contains, a value of the graph. The caller may convert the
  // constant in place.
  c10::IValue* constant(int position);
  void AppendConstant(c10::IValue constant) { constants_.push_back(std::move(constant)); }

  // Replaces the contents of `stack` by the arguments. Kernels must not change a constant list,
  // since all calls share it.
  void Load(const Frame& frame, torch::jit::Stack& stack) const;

 private:
  using Reader = std::function<c10::IValue(const Frame&)>;

  static Reader ReaderOf(const v1::Argument& argument, at::Device device);

  // An argument that has a reader is None here.
  std::vector<c10::IValue> constants_;
  std::vector<std::pair<int, Reader>> readers_;
};

}  // namespace gradmesh::rank

#endif  // GRADMESH_WORKER_RANK_OPS_BOUND_ARGUMENTS_H_
