#include "common/compiler/passes/lowering.h"

#include <algorithm>
#include <set>
#include <utility>

#include "common/compiler/passes/mixed_precision.h"
#include "common/compiler/passes/tensor_parallel.h"

namespace gradmesh {
namespace {

void AddOnce(std::vector<int>& list, int item) {
  if (std::ranges::count(list, item) == 0) list.push_back(item);
}

std::vector<Block> CutIntoBlocks(const v1::Graph& graph, const v1::Plan& plan,
                                 const Wanted& wanted) {
  const std::vector<bool> needed = NodesNeededFor(graph, wanted);
  std::set<int> starts(plan.block_starts().begin(), plan.block_starts().end());
  std::vector<Block> blocks(1);
  bool cut = false;
  for (int n = 0; n < graph.nodes_size(); ++n) {
    cut |= starts.erase(graph.nodes(n).origin()) > 0;
    if (!needed[n]) continue;
    if (std::exchange(cut, false) && !blocks.back().instructions.empty()) blocks.emplace_back();
    blocks.back().instructions.push_back({n});
  }
  return blocks;
}

void ConnectBlocks(const v1::Program& program, const v1::Plan& plan,
                   const std::vector<int>& results, std::vector<Block>& blocks) {
  const v1::Graph& graph = program.graph();
  const std::vector<int> variable_of = VariableOfValues(program);
  std::vector<Block*> producer(graph.values_size());
  std::vector<Instruction*> last_user(graph.values_size());
  for (Block& block : blocks) {
    for (Instruction& instruction : block.instructions) {
      const v1::Node& node = graph.nodes(instruction.node);
      for (const int value : InputsOf(node)) {
        last_user[value] = &instruction;
        const int variable = variable_of[value];
        if (variable >= 0 && plan.variables(variable).use() != v1::VariablePlan::ROUTE) {
          AddOnce(block.variables, value);
        } else if (producer[value] != nullptr && producer[value] != &block) {
          AddOnce(block.inputs, value);
          AddOnce(producer[value]->outputs, value);
        }
      }
      for (const int value : node.results()) {
        producer[value] = &block;
        last_user[value] = &instruction;
      }
    }
  }
  for (const int value : results) {
    last_user[value] = nullptr;
    if (producer[value] != nullptr) AddOnce(producer[value]->outputs, value);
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
      // A replica with split slots is reduce-scattered, in a bucket of its own.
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
  return InPrecision(Distribute(program, plan).program, ComputeType(train));
}

std::vector<Block> Lower(const v1::Program& program, const v1::Plan& plan, const Wanted& wanted) {
  std::vector<Block> blocks = CutIntoBlocks(program.graph(), plan, wanted);
  ConnectBlocks(program, plan, wanted.values, blocks);
  FillBuckets(program, plan, blocks);
  return blocks;
}

}  // namespace gradmesh
