#include "common/compiler/cost/activation_memory.h"

#include <numeric>

#include <ranges>
#include "absl/container/flat_hash_set.h"
#include "common/compiler/ir/shape.h"
#include "common/compiler/ops/registry.h"
#include "common/compiler/rewrites/rewrites.h"

namespace gradmesh {
namespace {

// Returns how many times larger than its result the matrix of an attention's scores is, or 0 if
// that matrix never exists. An eager job's fused kernel avoids it, but takes no dropout and only
// one mask.
double UnfusedScores(const v1::Graph& graph, const v1::Node& node) {
  const Shape values = ShapeOf(graph.values(ops::ArgumentOf(node, "value").value()));
  const bool has_two_masks =
      ops::ArgumentOf(node, "mask").has_value() && ops::ArgumentOf(node, "causal").flag();
  const bool drops = ops::ArgumentOf(node, "dropout_rate").real() > 0;
  if (values.size() != 4 || (!drops && !has_two_masks)) return 0;
  return static_cast<double>(values[2].size) / std::max<int64_t>(1, values[3].size);
}

// Follows a forward pass, and counts what autograd saves for the backward pass.
class ForwardPassMemory {
 public:
  ForwardPassMemory(const v1::Graph& graph, const ValueSizes& sizes, bool on_cpu)
      : graph_(graph),
        sizes_(sizes),
        on_cpu_(on_cpu),
        storage_(graph.values_size()),
        is_checkpointed_(graph.values_size()) {
    std::iota(storage_.begin(), storage_.end(), 0);
  }

  // Returns the bytes of all that has been saved or checkpointed so far.
  SizeByRows Kept() const { return checkpointed_bytes_ + saved_bytes_; }

  // Returns the further bytes that exist while the node runs.
  SizeByRows Run(const v1::Node& node) {
    const v1::Operator& definition = ops::DefinitionOf(node);
    const v1::SavedTensors::Kind saves = definition.saves();
    const std::vector<int> inputs = InputsOf(node);
    if (saves == v1::SavedTensors::VIEW && !inputs.empty()) {
      for (const int value : node.results()) storage_[value] = storage_[inputs[0]];
      return {};
    }
    const bool is_attention = saves == v1::SavedTensors::ATTENTION;
    const bool saves_both = is_attention || saves == v1::SavedTensors::INPUTS_AND_RESULT;
    const double scores = is_attention ? UnfusedScores(graph_, node) : 0;
    const int result = node.results(0);
    const bool widens =
        node.widens() || (on_cpu_ && definition.precision() == v1::PrecisionRule::LOW);
    // A node that widens works on a float32 copy of each of its 16-bit tensors.
    const auto wide_copy = [&](int value) {
      return sizes_.Bytes(value) * (widens && Is16Bit(value) ? 2 : 0);
    };

    SizeByRows around =
        sizes_.Bytes(result) * (1 + definition.scratch() + 2.5 * scores) + wide_copy(result);
    for (const int other : node.results() | std::views::drop(1)) around += sizes_.Bytes(other);
    around += ChunkOfLogits(node);
    for (const int value : inputs) {
      around += wide_copy(value);
      if (IsActivation(value)) around += sizes_.Bytes(value);
      if (saves_both || saves == v1::SavedTensors::INPUTS) Save(value);
    }
    if (saves_both || saves == v1::SavedTensors::RESULT) Save(result);
    // A kernel saves its own intermediate tensors in the type that it computes in.
    saved_bytes_ += (widens && Is16Bit(result) ? wide_copy(result) : sizes_.Bytes(result)) *
                    (definition.extra_saved() + 2 * scores);
    return around;
  }

  // Frees all that a block has saved, except for its outputs.
  void Checkpoint(const std::vector<int>& outputs) {
    for (const int output : outputs) {
      const int value = storage_[output];
      if (!IsActivation(value) || is_checkpointed_[value]) continue;
      is_checkpointed_[value] = true;
      checkpointed_bytes_ += sizes_.Bytes(value);
    }
    saved_.clear();
    saved_bytes_ = {};
  }

 private:
  SizeByRows ChunkOfLogits(const v1::Node& node) const {
    if (!ops::Is(node, {"lowered.linear_crossentropy"})) return {};
    const int x = ops::ArgumentOf(node, "x").value();
    const Shape weight = ShapeOf(graph_.values(ops::ArgumentOf(node, "weight").value()));
    const int64_t classes = weight[HasTransposedWeight(node) ? 0 : 1].size;
    const int64_t width = weight[HasTransposedWeight(node) ? 1 : 0].size;
    const double tokens = std::min<double>(TokensInChunk(width, classes),
                                           sizes_.Elements(node.results(0)).At(sizes_.step_rows()));
    // A GPU takes the softmax of a whole chunk at once, in float32.
    const double bytes =
        static_cast<double>(ElementBytes(graph_.values(x).type())) + (on_cpu_ ? 0 : 4);
    return {.fixed = tokens * static_cast<double>(classes) * bytes};
  }

  bool Is16Bit(int value) const { return ElementBytes(graph_.values(value).type()) == 2; }
  bool IsActivation(int value) const {
    return graph_.values(value).source_case() == v1::Value::SOURCE_NOT_SET;
  }

  void Save(int view) {
    const int value = storage_[view];
    if (IsActivation(value) && !is_checkpointed_[value] && saved_.insert(value).second) {
      saved_bytes_ += sizes_.Bytes(value);
    }
  }

  const v1::Graph& graph_;
  const ValueSizes& sizes_;
  const bool on_cpu_;
  // A view maps to the value that owns its memory, and any other value to itself.
  std::vector<int> storage_;
  std::vector<bool> is_checkpointed_;
  SizeByRows checkpointed_bytes_;
  absl::flat_hash_set<int> saved_;
  SizeByRows saved_bytes_;
};

}  // namespace

std::vector<SizeByRows> ActivationBytes(const v1::Graph& graph, const std::vector<Block>& blocks,
                                        const ValueSizes& sizes, ActivationOptions options) {
  ForwardPassMemory memory(graph, sizes, options.on_cpu);
  // A CPU rank keeps freed memory for its next step, and the heap of the later layers' small
  // tensors cannot serve the large gradients of an earlier one.
  const bool keeps_freed_memory = options.on_cpu && !options.checkpoints_activations;
  std::vector<SizeByRows> bytes;
  for (const Block& block : blocks) {
    for (const Instruction& instruction : block.instructions) {
      bytes.push_back(memory.Run(graph.nodes(instruction.node)));
      if (!keeps_freed_memory) bytes.back() += memory.Kept();
    }
    if (options.checkpoints_activations) memory.Checkpoint(block.outputs);
  }
  if (keeps_freed_memory) {
    for (SizeByRows& each : bytes) each += memory.Kept();
  }
  return bytes;
}

}  // namespace gradmesh
