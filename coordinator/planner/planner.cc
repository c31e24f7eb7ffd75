#include "coordinator/planner/planner.h"

#include <algorithm>

#include "common/base/status.h"
#include "common/base/version.h"
#include "common/mesh/layout.h"
#include "common/program/analysis.h"
#include "coordinator/planner/layout_map.h"

namespace gradmesh::coordinator {
namespace {

// Below this, fetching a table's rows costs more than every rank updating all of them.
constexpr int64_t kSmallTableBytes = 1 << 20;
// Large enough to use a link well, and small enough to start while backward still runs.
constexpr int64_t kBucketBytes = 8 << 20;

using Layouts = std::vector<std::optional<v1::VariablePlan>>;

v1::Mesh ChooseMesh(const v1::JobSpec& spec, const Layouts& stated) {
  v1::Mesh mesh;
  if (spec.layout().has_mesh()) {
    mesh.set_data(spec.layout().mesh().data());
    mesh.set_model(spec.layout().mesh().model());
    return mesh;
  }
  const bool names_model = std::ranges::any_of(
      stated, [](const auto& layout) { return layout && (SplitAxes(*layout) & v1::MODEL) != 0; });
  mesh.set_model(names_model ? spec.resources().ranks() : 1);
  mesh.set_data(spec.resources().ranks() / mesh.model());
  return mesh;
}

v1::VariablePlan ChooseLayout(const v1::Variable& variable, bool is_table) {
  v1::VariablePlan layout;
  layout.mutable_dims()->Resize(variable.shape_size(), v1::UNSHARDED);
  if (is_table && BytesOf(variable) >= kSmallTableBytes) {
    layout.set_dims(0, v1::DATA_AND_MODEL);
    layout.set_reason("a large table is split by rows over all ranks");
  } else {
    layout.set_reason(is_table ? "a small table stays whole" : "a dense variable stays whole");
  }
  return layout;
}

// Once a block has a bucket's worth of dense variables, the next use of one starts another.
void CutBlocks(const v1::Program& program, v1::Plan& plan) {
  const std::vector<int> variable_of = VariableOfValues(program);
  const auto& nodes = program.graph().nodes();
  int64_t bytes = 0;
  for (int n = 0; n < nodes.size(); ++n) {
    int64_t node_bytes = 0;
    for (const int value : InputsOf(nodes[n])) {
      const int variable = variable_of[value];
      if (variable >= 0 && plan.variables(variable).use() != v1::VariablePlan::ROUTE) {
        node_bytes += BytesOf(program.variables(variable));
      }
    }
    if (node_bytes > 0 && bytes >= kBucketBytes) {
      plan.add_block_starts(n);
      bytes = 0;
    }
    bytes += node_bytes;
  }
}

}  // namespace

absl::StatusOr<v1::Plan> MakePlan(const v1::JobSpec& spec, const v1::Program& program,
                                  const Hardware& hardware) {
  const int ranks = spec.resources().ranks();
  if (spec.model().has_program() && ranks > 1) {
    return BadField("model.program", "an exported Program runs on one rank, but the job asks for ",
                    ranks, ": nothing checks that its operators keep the rows of a batch apart");
  }
  GM_ASSIGN_OR_RETURN(const Layouts stated, ApplyLayoutMap(spec.layout(), program));
  v1::Plan plan;
  plan.set_version(kPlanVersion);
  *plan.mutable_mesh() = ChooseMesh(spec, stated);
  plan.set_threads(spec.resources().has_threads() ? spec.resources().threads()
                                                  : hardware.threads_per_rank);
  plan.set_bucket_bytes(kBucketBytes);
  for (int rank = 0; rank < ranks; ++rank) {
    plan.add_batch_rows(EvenShare(spec.train().batch_size(), ranks, rank).size());
  }

  const std::vector<bool> is_table = FindTables(program);
  for (int v = 0; v < program.variables_size(); ++v) {
    v1::VariablePlan& layout = *plan.add_variables();
    layout = stated[v] ? *stated[v] : ChooseLayout(program.variables(v), is_table[v]);
    layout.set_name(program.variables(v).name());
    const bool is_split = GroupSize(plan.mesh(), SplitAxes(layout)) > 1;
    layout.set_use(is_table[v] ? v1::VariablePlan::ROUTE
                   : is_split  ? v1::VariablePlan::GATHER
                               : v1::VariablePlan::REPLICA);
  }
  if (ranks > 1) CutBlocks(program, plan);
  return plan;
}

}  // namespace gradmesh::coordinator
