#include "common/compiler/passes/lowering.h"

#include <set>
#include <utility>

#include <algorithm>
#include "common/compiler/passes/global_batch.h"
#include "common/compiler/passes/mixed_precision.h"
#include "common/compiler/passes/tensor_parallel.h"
#include "common/compiler/rewrites/rewrites.h"

namespace gradmesh {
namespace {

std::vector<Block> CutIntoBlocks(const v1::Graph& graph, const RequestedValues& wanted) {
  const std::vector<bool> needed = NodesNeededFor(graph, wanted);
  std::vector<Block> blocks(1);
  int current = 0;
  for (int n = 0; n < graph.nodes_size(); ++n) {
    if (!needed[n]) continue;
    if (graph.nodes(n).block() > current && !blocks.back().instructions.empty()) {
      blocks.emplace_back();
    }
    current = std::max(current, graph.nodes(n).block());
    blocks.back().instructions.push_back({n});
  }
  return blocks;
}

void ConnectBlocks(const v1::Program& program, const v1::Plan& plan, const RequestedValues& wanted,
                   std::vector<Block>& blocks) {
  const v1::Graph& graph = program.graph();
  const std::vector<int> variable_of = VariableOfValues(program);
  std::vector<Block*> producer(graph.values_size());
  std::vector<Instruction*> last_user(graph.values_size());
  std::vector<const Block*> last_reader(graph.values_size());
  std::vector<bool> is_output(graph.values_size());
  std::vector<bool> is_given(graph.values_size());
  for (const int value : wanted.given) is_given[value] = true;
  const auto make_output = [&](int value) {
    if (!is_output[value]) producer[value]->outputs.push_back(value);
    is_output[value] = true;
  };
  for (Block& block : blocks) {
    for (Instruction& instruction : block.instructions) {
      const v1::Node& node = graph.nodes(instruction.node);
      for (const int value : InputsOf(node)) {
        last_user[value] = &instruction;
        if (std::exchange(last_reader[value], &block) == &block) continue;
        const int variable = variable_of[value];
        if (variable >= 0 && plan.variables(variable).use() != v1::VariablePlan::ROUTE) {
          block.variables.push_back(value);
        } else if (is_given[value]) {
          block.inputs.push_back(value);
        } else if (producer[value] != nullptr && producer[value] != &block) {
          block.inputs.push_back(value);
          make_output(value);
        }
      }
      for (const int value : node.results()) {
        producer[value] = &block;
        last_user[value] = &instruction;
      }
    }
  }
  for (const int value : wanted.values) {
    last_user[value] = nullptr;
    if (producer[value] != nullptr) make_output(value);
  }
  for (int value = 0; value < graph.values_size(); ++value) {
    if (last_user[value] != nullptr && producer[value] != nullptr) {
      last_user[value]->last_uses.push_back(value);
    }
  }
}

// A replica's gradient is complete after the backward pass of the first block that uses it.
void FillBuckets(const v1::Program& program, const v1::Plan& plan, std::vector<Block>& blocks) {
  const std::vector<int> variable_of = VariableOfValues(program);
  std::set<int> seen;
  for (Block& block : blocks) {
    int64_t bytes = 0;
    for (const int value : block.variables) {
      const int variable = variable_of[value];
      if (plan.variables(variable).use() != v1::VariablePlan::REPLICA ||
          !program.variables(variable).trainable() || !seen.insert(variable).second) {
        continue;
      }
      // Under ZeRO-1 a gradient is reduce-scattered, in a bucket of its own.
      const bool alone = plan.variables(variable).split_slots();
      if (block.buckets.empty() || bytes >= plan.bucket_bytes() || alone) {
        block.buckets.emplace_back();
        bytes = 0;
      }
      block.buckets.back().push_back(variable);
      bytes += alone ? plan.bucket_bytes() : BytesOf(program.variables(variable));
    }
  }
}

}  // namespace

v1::Program Specialize(const v1::Program& program, const v1::Plan& plan,
                       const v1::TrainSpec& train) {
  v1::Program specialized = InPrecision(
      ApplyTensorParallelism(ApplyGlobalBatch(program), plan).program, ComputeType(train));
  std::set<int> starts(plan.block_starts().begin(), plan.block_starts().end());
  int block = 0;
  for (v1::Node& node : *specialized.mutable_graph()->mutable_nodes()) {
    if (starts.erase(node.origin()) > 0) ++block;
    node.set_block(block);
  }
  return specialized;
}

v1::Program Compile(v1::Program specialized, const v1::TrainSpec& train, RewriteTarget target) {
  return train.eager() ? specialized : Rewritten(std::move(specialized), target);
}

std::vector<Block> Lower(const v1::Program& program, const v1::Plan& plan,
                         const RequestedValues& wanted) {
  std::vector<Block> blocks = CutIntoBlocks(program.graph(), wanted);
  ConnectBlocks(program, plan, wanted, blocks);
  FillBuckets(program, plan, blocks);
  return blocks;
}

}  // namespace gradmesh
