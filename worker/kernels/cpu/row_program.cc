#include "worker/kernels/cpu/row_program.h"

#include <omp.h>
#include <algorithm>
#include <memory>
#include <vector>

#include <new>
#include <utility>
#include "common/base/box.h"
#include "hwy/aligned_allocator.h"
#include "worker/kernels/cpu/parallel.h"
#include "worker/kernels/cpu/product.h"
#include "worker/kernels/cpu/row_tile.h"

namespace gradmesh::kernels {
namespace {

using Op = RowProgram::Op;

// A tile's registers should fill a part of the L2 cache. But a linear layer needs enough rows to
// use each weight many times.
constexpr int64_t kTileFloats = 48 << 10;
constexpr int64_t kLeastRowsOfLinear = 48;
// A part of the items is worth a thread if it has this many floats, in all its registers.
constexpr int64_t kLeastPartFloats = 32 << 10;
// Each part sums the gradients of the shared inputs by itself, which costs as much as a few items.
constexpr int64_t kItemsOfSparePart = 256;
constexpr int64_t kMostPartsOfThread = 8;

int64_t InWholeLines(int64_t floats) { return CeilDiv(floats, 16) * 16; }

// Decides where the registers of one call live, and runs its items in parts.
class RowScheduler {
 public:
  RowScheduler(const RowProgram& program, const RowArguments& arguments)
      : program_(program), arguments_(arguments), needs_gradient_(program.registers.size()) {
    for (int r = 0; r < program.input_count; ++r) {
      needs_gradient_[r] = arguments.inputs[r].gradient != nullptr;
    }
    for (const RowProgram::Instruction& instruction : program.instructions) {
      for (const int operand : {instruction.a, instruction.b, instruction.c}) {
        if (operand >= 0 && needs_gradient_[operand]) needs_gradient_[instruction.result] = true;
      }
      item_floats_ += SavedFloats(instruction);
      if (HasSharedMatrix(instruction)) has_linear_ = true;
    }
    for (size_t r = 0; r < program.registers.size(); ++r) {
      const auto [width, is_shared] = program.registers[r];
      if (!is_shared) item_floats_ += needs_gradient_[r] ? 2 * width : width;
      if (is_shared && needs_gradient_[r]) shared_floats_ += InWholeLines(width);
    }
  }

  void Run() {
    const int64_t items = arguments_.items;
    const int64_t threads = omp_get_max_threads();
    const int64_t rounds = threads == 1 ? 1
                                        : std::clamp<int64_t>(items / (threads * kItemsOfSparePart),
                                                              1, kMostPartsOfThread);
    const int64_t parts = std::clamp<int64_t>(items * item_floats_ / kLeastPartFloats, 1,
                                              std::min(items, threads * rounds));
    TransposeSharedMatrices();
    sums_ = std::make_unique_for_overwrite<float[]>((parts - 1) * shared_floats_);
    RunTasks(parts, [&](int64_t part) { RunPart(part, EvenShare(items, parts, part)); });
    AddSums(parts);
  }

 private:
  bool HasSharedMatrix(const RowProgram::Instruction& instruction) const {
    return instruction.op == Op::kProduct && program_.registers[instruction.b].is_shared;
  }

  // Returns the floats that an instruction keeps for each item.
  int64_t SavedFloats(const RowProgram::Instruction& instruction) const {
    if (instruction.op == Op::kProduct) {
      return HasSharedMatrix(instruction) ? 0 : program_.registers[instruction.b].width;
    }
    const bool saves = instruction.op == Op::kFunction || instruction.op == Op::kDropout ||
                       instruction.op == Op::kNormalize || instruction.op == Op::kCrossEntropy;
    if (!saves) return 0;
    const int64_t width = program_.registers[instruction.a].width;
    return instruction.op == Op::kNormalize ? width + width / instruction.depth : width;
  }

  void TransposeSharedMatrices() {
    transposes_.resize(program_.instructions.size());
    for (size_t i = 0; i < transposes_.size(); ++i) {
      const RowProgram::Instruction& product = program_.instructions[i];
      if (!HasSharedMatrix(product) || !(product.is_transposed || needs_gradient_[product.a])) {
        continue;
      }
      const int64_t rows = product.is_transposed ? product.columns : product.depth;
      const int64_t columns = product.is_transposed ? product.depth : product.columns;
      transposes_[i] = hwy::AllocateAligned<float>(rows * columns);
      if (transposes_[i] == nullptr) throw std::bad_alloc();
      TransposeTo(transposes_[i].get(), static_cast<float*>(arguments_.inputs[product.b].values),
                  rows, columns, columns);
    }
  }

  RowTile MakeTile(int64_t part, int64_t items) const {
    const auto lines = static_cast<int64_t>(2 * program_.registers.size() + transposes_.size());
    float* next = ThreadBuffer(items * item_floats_ + lines * InWholeLines(1));
    const auto take = [&](int64_t width) {
      return std::exchange(next, next + InWholeLines(items * width));
    };
    float* sums = part == 0 ? nullptr : &sums_[(part - 1) * shared_floats_];
    RowTile tile = {program_, arguments_};
    tile.registers.resize(program_.registers.size());
    for (size_t r = 0; r < tile.registers.size(); ++r) {
      const auto [width, is_shared] = program_.registers[r];
      RowTile::Register& memory = tile.registers[r];
      memory.values = is_shared ? static_cast<float*>(arguments_.inputs[r].values) : take(width);
      if (!needs_gradient_[r]) continue;
      memory.gradient = !is_shared  ? take(width)
                        : part == 0 ? static_cast<float*>(arguments_.inputs[r].gradient)
                                    : std::exchange(sums, sums + InWholeLines(width));
    }
    for (size_t i = 0; i < transposes_.size(); ++i) {
      const RowProgram::Instruction& instruction = program_.instructions[i];
      tile.saved.push_back(HasSharedMatrix(instruction) ? transposes_[i].get()
                                                        : take(SavedFloats(instruction)));
    }
    return tile;
  }

  void RunPart(int64_t part, Range items) const {
    const int64_t most_items =
        std::max(kTileFloats / item_floats_, has_linear_ ? kLeastRowsOfLinear : 1);
    const int64_t tiles = CeilDiv(items.size(), most_items);
    RowTile tile = MakeTile(part, CeilDiv(items.size(), tiles));
    for (int64_t t = 0; t < tiles; ++t) {
      const Range own = EvenShare(items.size(), tiles, t);
      tile.items = {items.begin + own.begin, items.begin + own.end};
      RunRowTile(tile);
    }
    for (int r = 0; r < program_.input_count; ++r) {
      const RowTile::Register& memory = tile.registers[r];
      if (program_.registers[r].is_shared && memory.gradient != nullptr && !memory.has_gradient) {
        std::fill_n(memory.gradient, memory.floats, 0);
      }
    }
  }

  void AddSums(int64_t parts) const {
    int64_t first = 0;
    for (int r = 0; r < program_.input_count && parts > 1; ++r) {
      const auto [width, is_shared] = program_.registers[r];
      if (!is_shared || !needs_gradient_[r]) continue;
      auto* const total = static_cast<float*>(arguments_.inputs[r].gradient);
      ParallelFor(Chunks(width, 1), [&](Range range) {
        for (int64_t part = 1; part < parts; ++part) {
          const float* const sum = &sums_[(part - 1) * shared_floats_ + first];
          for (int64_t i = range.begin; i < range.end; ++i) total[i] += sum[i];
        }
      });
      first += InWholeLines(width);
    }
  }

  const RowProgram& program_;
  const RowArguments& arguments_;
  std::vector<bool> needs_gradient_;
  int64_t item_floats_ = 0;
  int64_t shared_floats_ = 0;
  bool has_linear_ = false;
  std::vector<hwy::AlignedFreeUniquePtr<float[]>> transposes_;
  // Each part but the first has its gradients of the shared inputs here.
  std::unique_ptr<float[]> sums_;
};

}  // namespace

void RunRowProgram(const RowProgram& program, const RowArguments& arguments) {
  RowScheduler(program, arguments).Run();
}

}  // namespace gradmesh::kernels
