// What the scheduling of a row program (row_program.cc) and its instructions (simd_row_program.cc)
// share.
#ifndef GRADMESH_WORKER_KERNELS_CPU_ROW_TILE_H_
#define GRADMESH_WORKER_KERNELS_CPU_ROW_TILE_H_

#include <cstdint>
#include <vector>

#include "common/base/box.h"
#include "worker/kernels/cpu/row_program.h"

namespace gradmesh::kernels {

// The registers of a RowProgram for one tile of items.
struct RowTile {
  struct Register {
    float* values = nullptr;
    // This is null if no input's gradient depends on it.
    float* gradient = nullptr;
    // Until this is set, the gradient counts as zero and its memory holds nothing.
    bool has_gradient = false;
    // The register has this many floats in this tile.
    int64_t floats = 0;
  };

  const RowProgram& program;
  const RowArguments& arguments;
  Range items;
  std::vector<Register> registers;
  // Each instruction may keep floats for its backward pass; see SavedFloats. That of a kProduct is
  // the transpose of b, which the caller provides if b is shared.
  std::vector<float*> saved;
};

// Takes a tile from the inputs to the outputs, and back to the inputs' gradients.
void RunRowTile(RowTile& tile);

}  // namespace gradmesh::kernels

#endif  // GRADMESH_WORKER_KERNELS_CPU_ROW_TILE_H_
