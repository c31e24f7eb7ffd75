#include <omp.h>

#include <algorithm>
#include <cmath>
#include <span>
#include <vector>

#include "hwy/aligned_allocator.h"
#include "worker/kernels/cpu/lstm.h"
#include "worker/kernels/cpu/parallel.h"

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "worker/kernels/cpu/simd_lstm.cc"
#include "hwy/foreach_target.h"
// These two headers must follow foreach_target.h.
#include "hwy/contrib/math/math-inl.h"
#include "hwy/highway.h"

HWY_BEFORE_NAMESPACE();
namespace gradmesh::kernels::HWY_NAMESPACE {
namespace {

#include "worker/kernels/cpu/floats.inc"
#include "worker/kernels/cpu/functions.inc"
#include "worker/kernels/cpu/panels.inc"

constexpr int kGates = 4;
static_assert(kGates == kPanelVectors);

// Returns the lanes of the vector that starts at `first`, in a row of `count` floats.
HWY_INLINE Part LanesAt(int64_t first, int64_t count) {
  return {std::clamp<int64_t>(count - first, 0, kLanes)};
}

bool IsReal(const Lstm& lstm, int64_t position) {
  return lstm.mask == nullptr || lstm.mask[position];
}

// Runs `body` in parallel on blocks of rows whose state fits in a core's own cache.
void ForEachBlockOfRows(const Lstm& lstm, absl::FunctionRef<void(Range)> body) {
  constexpr int64_t kMostRows = 128;
  const int64_t threads = std::min<int64_t>(omp_get_max_threads(), CeilDiv(lstm.rows, 2));
  if (threads == 0) return;
  const int64_t blocks = CeilDiv(lstm.rows, threads * kMostRows) * threads;
  const auto run = [&](int64_t block) {
    const FlushDenormals flush;
    body(EvenShare(lstm.rows, blocks, block));
  };
  ParallelFor(blocks, run, /*most_alone=*/1);
}

// A panel has all gates of a vector of units. Its rows are the bias, the kernel and the recurrent
// kernel.
void PackGates(const LstmInputs& inputs, int64_t units, const Panels& panels, int64_t panel) {
  const Part lanes = LanesAt(panel * kLanes, units);
  float* to = panels.Row(panel, 0);
  for (const auto& [matrix, rows] : {std::pair{inputs.bias, int64_t{1}},
                                     {inputs.kernel, inputs.width},
                                     {inputs.recurrent, units}}) {
    for (int64_t i = 0; i < rows * kGates; ++i, to += kLanes) {
      Whole().Store(lanes.Load(matrix + i * units + panel * kLanes), to);
    }
  }
}

// A position is step * rows + row.
HWY_INLINE void ForwardCell(const Lstm& lstm, int64_t position, int64_t unit, const float* sums) {
  const Part lanes = LanesAt(unit, lstm.units);
  const Floats gates[kGates] = {Sigmoid(Whole().Load(sums)), Sigmoid(Whole().Load(sums + kLanes)),
                                Tanh(Whole().Load(sums + 2 * kLanes)),
                                Sigmoid(Whole().Load(sums + 3 * kLanes))};
  const auto& [input, forget, candidate, output] = gates;
  const int64_t before = position * lstm.units + unit;
  const int64_t after = before + lstm.rows * lstm.units;
  const Floats cell = forget * lanes.Load(lstm.cells + before) + input * candidate;
  lanes.Store(cell, lstm.cells + after);
  lanes.Store(output * Tanh(cell), lstm.hidden + after);
  if (lstm.gates == nullptr) return;
  for (int gate = 0; gate < kGates; ++gate) {
    lanes.Store(gates[gate], lstm.gates + (position * kGates + gate) * lstm.units + unit);
  }
}

void ForwardRows(const Lstm& lstm, const LstmInputs& inputs, const Panels& panels, Range rows) {
  std::vector<int64_t> real;
  for (int64_t step = 0; step < lstm.steps; ++step) {
    real.clear();
    for (int64_t row = rows.begin; row < rows.end; ++row) {
      const int64_t position = step * lstm.rows + row;
      if (IsReal(lstm, position)) {
        real.push_back(position);
        continue;
      }
      for (float* state : {lstm.hidden, lstm.cells}) {
        std::copy_n(state + position * lstm.units, lstm.units,
                    state + (position + lstm.rows) * lstm.units);
      }
    }
    ForEachTile(panels, real, [&](int64_t panel, std::span<const int64_t> tile) {
      HWY_ALIGN float sums[kTileRows * kPanelFloats];
      for (size_t i = 0; i < tile.size(); ++i) {
        std::copy_n(panels.Row(panel, 0), kPanelFloats, sums + i * kPanelFloats);
      }
      MultiplyTile(inputs.x, inputs.width, tile, panels.Row(panel, 1), sums);
      MultiplyTile(lstm.hidden, lstm.units, tile, panels.Row(panel, 1 + inputs.width), sums);
      for (size_t i = 0; i < tile.size(); ++i) {
        ForwardCell(lstm, tile[i], panel * kLanes, sums + i * kPanelFloats);
      }
    });
  }
}

void Forward(const Lstm& lstm, const LstmInputs& inputs) {
  const Panels panels(CeilDiv(lstm.units, kLanes), 1 + inputs.width + lstm.units);
  ParallelFor(panels.count(), [&](int64_t panel) { PackGates(inputs, lstm.units, panels, panel); });
  ForEachBlockOfRows(lstm, [&](Range rows) { ForwardRows(lstm, inputs, panels, rows); });
}

// Packs some columns of the recurrent kernel into the panels, transposed. Callers pass one cache
// line of the source at a time.
void PackTransposed(const float* recurrent, int64_t units, const Panels& panels, Range columns) {
  for (int64_t unit = 0; unit < panels.count() * kPanelFloats; ++unit) {
    float* const to = panels.Row(unit / kPanelFloats, 0) + unit % kPanelFloats;
    for (int64_t column = columns.begin; column < columns.end; ++column) {
      to[column * kPanelFloats] = unit < units ? recurrent[unit * kGates * units + column] : 0;
    }
  }
}

HWY_INLINE void BackwardCell(const Lstm& lstm, const LstmGradients& gradients, int64_t position,
                             int64_t row) {
  const int64_t units = lstm.units;
  ForEachVector(units, [&](int64_t unit, auto lanes) {
    float* const gates = lstm.gates + position * kGates * units + unit;
    float* const carried_cell = gradients.cells + row * units + unit;
    const float* const cell = lstm.cells + position * units + unit;
    const Floats input = lanes.Load(gates);
    const Floats forget = lanes.Load(gates + units);
    const Floats candidate = lanes.Load(gates + 2 * units);
    const Floats output = lanes.Load(gates + 3 * units);
    const Floats squashed = Tanh(lanes.Load(cell + lstm.rows * units));
    const Floats of_hidden = lanes.Load(gradients.hidden + row * units + unit) +
                             lanes.Load(gradients.outputs + position * units + unit);
    const Floats of_cell =
        lanes.Load(carried_cell) + of_hidden * output * (1.0f - squashed * squashed);
    lanes.Store(of_cell * candidate * input * (1.0f - input), gates);
    lanes.Store(of_cell * lanes.Load(cell) * forget * (1.0f - forget), gates + units);
    lanes.Store(of_cell * input * (1.0f - candidate * candidate), gates + 2 * units);
    lanes.Store(of_hidden * squashed * output * (1.0f - output), gates + 3 * units);
    lanes.Store(of_cell * forget, carried_cell);
  });
}

void BackwardRows(const Lstm& lstm, const LstmGradients& gradients, const Panels& panels,
                  Range rows) {
  const int64_t units = lstm.units;
  std::vector<int64_t> real;
  for (int64_t step = lstm.steps - 1; step >= 0; --step) {
    real.clear();
    for (int64_t row = rows.begin; row < rows.end; ++row) {
      const int64_t position = step * lstm.rows + row;
      if (IsReal(lstm, position)) {
        real.push_back(row);
        BackwardCell(lstm, gradients, position, row);
        continue;
      }
      std::fill_n(lstm.gates + position * kGates * units, kGates * units, 0);
      for (int64_t unit = 0; unit < units; ++unit) {
        gradients.hidden[row * units + unit] += gradients.outputs[position * units + unit];
      }
    }
    const float* const gates = lstm.gates + step * lstm.rows * kGates * units;
    ForEachTile(panels, real, [&](int64_t panel, std::span<const int64_t> tile) {
      HWY_ALIGN float sums[kTileRows * kPanelFloats] = {};
      MultiplyTile(gates, kGates * units, tile, panels.Row(panel, 0), sums);
      const int64_t first = panel * kPanelFloats;
      for (size_t i = 0; i < tile.size(); ++i) {
        std::copy_n(sums + i * kPanelFloats, std::min(kPanelFloats, units - first),
                    gradients.hidden + tile[i] * units + first);
      }
    });
  }
}

void Backward(const Lstm& lstm, const float* recurrent, const LstmGradients& gradients) {
  constexpr int64_t kLineFloats = 16;
  const int64_t columns = kGates * lstm.units;
  const Panels panels(CeilDiv(lstm.units, kPanelFloats), columns);
  ParallelFor(CeilDiv(columns, kLineFloats), [&](int64_t line) {
    PackTransposed(recurrent, lstm.units, panels,
                   {line * kLineFloats, std::min(columns, (line + 1) * kLineFloats)});
  });
  ForEachBlockOfRows(lstm, [&](Range rows) { BackwardRows(lstm, gradients, panels, rows); });
}

}  // namespace
}  // namespace gradmesh::kernels::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace gradmesh::kernels {

HWY_EXPORT(Forward);
HWY_EXPORT(Backward);

void LstmForward(const Lstm& lstm, const LstmInputs& inputs) {
  HWY_DYNAMIC_DISPATCH(Forward)(lstm, inputs);
}

void LstmBackward(const Lstm& lstm, const float* recurrent, const LstmGradients& gradients) {
  HWY_DYNAMIC_DISPATCH(Backward)(lstm, recurrent, gradients);
}

}  // namespace gradmesh::kernels
#endif
