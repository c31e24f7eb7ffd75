#ifndef GRADMESH_WORKER_RANK_OPS_ROW_BUILDER_H_
#define GRADMESH_WORKER_RANK_OPS_ROW_BUILDER_H_

#include <cstdint>
#include <exception>
#include <optional>
#include <vector>

#include <map>
#include <utility>
#include "ATen/core/Tensor.h"
#include "gradmesh/v1/program.pb.h"
#include "worker/kernels/cpu/row_program.h"

namespace gradmesh::rank {

// RowBuilder throws this if nodes turn out not to treat each item by itself.
struct NotARowProgram : std::exception {};

// Stands for a tensor while a row program is built. It has the tensor's shape for a few items, and
// holds for each element the place in a register where that element is. So LibTorch's own slices,
// transposes and concatenations work on it, and cost nothing until an instruction needs the result.
struct Places {
  at::Tensor places;
  // These dimensions count the items. A shared tensor has none.
  std::vector<int64_t> item_dimensions;
};

// Adds registers and instructions to a RowProgram.
class RowBuilder {
 public:
  using Instruction = kernels::RowProgram::Instruction;

  // Returns the shape that the Places of a value have, and which of its dimensions count items.
  static std::vector<int64_t> ShapeOf(const v1::Value& value);
  static std::vector<int64_t> ItemDimensionsOf(const v1::Value& value);

  // All inputs must be added before any instruction.
  Places AddInput(const v1::Value& value);
  void AddOutput(const Places& x) { program_.outputs.push_back(Gather(x)); }

  // Adds an instruction whose result has the shape of `like`.
  Places Add(Instruction instruction, const Places& like);
  // Adds the sum over some dimensions, which keep a size of 1.
  Places AddSum(const Places& x, at::IntArrayRef dimensions);

  // Returns a register that holds each item of `x` in order, and adds copies if there is none.
  int Gather(const Places& x);
  // Returns such a register only if it exists. It is shared if `x` is.
  std::optional<int> Find(const Places& x) const;

  kernels::RowProgram Finish() && { return std::move(program_); }

 private:
  int AddRegister(const Places& like);
  Places PlacesOf(int index, const Places& like) const;
  // Returns the places of one item's elements, which must be alike for all items.
  std::vector<int64_t> PlacesInItem(const Places& x) const;

  kernels::RowProgram program_;
  // Each earlier result of Gather follows the places that it was made from.
  std::map<std::vector<int64_t>, int> gathered_;
};

}  // namespace gradmesh::rank

#endif  // GRADMESH_WORKER_RANK_OPS_ROW_BUILDER_H_
