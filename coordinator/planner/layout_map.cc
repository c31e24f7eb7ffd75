#include "coordinator/planner/layout_map.h"

#include "absl/strings/str_join.h"
#include "common/base/status.h"
#include "common/base/text.h"
#include "common/compiler/ir/variable_patterns.h"
#include "common/compiler/mesh/layout.h"
#include "common/job/reflection.h"

namespace gradmesh::coordinator {
namespace {

absl::StatusOr<v1::VariablePlan> ApplyRule(const v1::LayoutSpec::Entry& rule,
                                           const v1::Variable& variable) {
  const std::string dims = absl::StrCat("[", absl::StrJoin(rule.dims(), ", "), "]");
  // With no dims, a rule asks for a replica, whatever the shape.
  if (!rule.dims().empty() && rule.dims_size() != variable.shape_size()) {
    return BadInput("found ", dims, ", but ", Quoted(variable.name()), " has the shape ",
                    FormatShape(variable.shape()), "; give one entry for each dimension");
  }
  v1::VariablePlan layout = ReplicatedLayout(variable.shape_size());
  for (int d = 0; d < rule.dims_size(); ++d) {
    const std::optional<AxisSet> axes = AxisSet::FromName(rule.dims(d));
    if (!axes) return BadInput("found ", dims, ", but the mesh has no such axis");
    if (SplitAxes(layout).Overlaps(*axes)) {
      return BadInput("found ", dims, ", but a mesh axis can split only one dimension");
    }
    ShardDimension(layout, d, *axes);
  }
  return layout;
}

}  // namespace

absl::StatusOr<std::vector<std::optional<v1::VariablePlan>>> ApplyLayoutMap(
    const v1::LayoutSpec& layout, const v1::Program& program) {
  std::vector<std::optional<v1::VariablePlan>> layouts(program.variables_size());
  for (int r = 0; r < layout.map_size(); ++r) {
    const v1::LayoutSpec::Entry& rule = layout.map(r);
    const std::string path = ItemPath("layout.map", r);
    const VariablePattern pattern(rule.match(), VariablePattern::kWholeName);
    GM_RETURN_IF_ERROR(AtField(ChildPath(path, "match"), pattern.CheckMatchesAny(program)));
    for (int v = 0; v < program.variables_size(); ++v) {
      if (layouts[v] || !pattern.Matches(program.variables(v))) continue;
      absl::StatusOr<v1::VariablePlan> stated = ApplyRule(rule, program.variables(v));
      GM_RETURN_IF_ERROR(AtField(ChildPath(path, "dims"), stated.status()));
      stated->set_reason(absl::StrCat("as ", path, " says"));
      layouts[v] = *std::move(stated);
    }
  }
  return layouts;
}

}  // namespace gradmesh::coordinator
