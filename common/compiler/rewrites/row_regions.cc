// Finds the regions of a graph that `lowered.fused_rows` nodes replace; see row_forms.h.
#include <algorithm>
#include <map>
#include <set>
#include <span>
#include <vector>

#include <iterator>
#include <optional>
#include <utility>
#include "common/compiler/ops/registry.h"
#include "common/compiler/rewrites/rewrites.h"
#include "common/compiler/rewrites/row_forms.h"

namespace gradmesh {
namespace {

// A longer region would leave no room in the cache for several items.
constexpr size_t kMostRegionNodes = 256;

using NodeList = std::vector<const v1::Node*>;

// Collects nodes into one open region at a time. A node that does not read the region goes ahead of
// it, and one that does, and cannot join it, ends it. A region may cross the start of a block,
// which then starts after it. So the blocks of a Plan do not change how a step rounds.
class RegionCollector {
 public:
  RegionCollector(GraphEditor& editor, bool takes_linear_layers)
      : editor_(editor), takes_linear_layers_(takes_linear_layers) {}

  void Visit(const v1::Node& node) {
    const RowForm form = FormOf(node);
    if (!open_.empty() && form != RowForm::kNone &&
        (Items(node) != Items(*open_[0]) || open_.size() == kMostRegionNodes)) {
      // A node with other items may still go ahead, so that a mask does not end a region.
      if (!editor_.IsFromData(node.results(0)) || ReadsRegion(node)) Close();
    }
    const bool reads_region = ReadsRegion(node);
    // A view of an input costs nothing outside a region, and a copy inside. What follows from the
    // data alone has no gradient, and may be a sample weight.
    const bool is_free = form == RowForm::kReshape || editor_.IsFromData(node.results(0)) ||
                         ops::Is(node, {"aten.alias", "aten.permute", "aten.transpose"});
    if (form != RowForm::kNone && (reads_region || !is_free)) {
      open_.push_back(&node);
      results_.insert(node.results().begin(), node.results().end());
      return;
    }
    if (reads_region) Close();
    editor_.Keep(node);
  }

  void Close(bool ends_graph = false) {
    const NodeList nodes = std::exchange(open_, {});
    const std::set<int> results = std::exchange(results_, {});
    if (nodes.empty()) return;
    const std::vector<int> outputs = OutputsOf(nodes);
    const std::vector<int> objectives =
        ends_graph ? ObjectivesOf(outputs, results) : std::vector<int>();
    const auto is_linear = [](const v1::Node* node) { return ops::Is(*node, {"gradmesh.linear"}); };
    // Unless a region knows the gradient of its results, its backward pass runs it again, which
    // costs too much for a linear layer.
    if (editor_.target().in_training && objectives.empty() &&
        std::ranges::any_of(nodes, is_linear)) {
      RegionCollector parts(editor_, /*takes_linear_layers=*/false);
      for (const v1::Node* node : nodes) parts.Visit(*node);
      parts.Close();
    } else if (SavesPasses(nodes)) {
      Fuse(nodes, results, outputs, objectives);
    } else {
      for (const v1::Node* node : nodes) editor_.Keep(*node);
    }
  }

 private:
  RowForm FormOf(const v1::Node& node) const {
    const RowForm form =
        editor_.IsOrdinary(node) ? RowFormOf(editor_.graph(), node) : RowForm::kNone;
    // Indices become a part of a region's kernel, so they must not be drawn anew in each step.
    if (form == RowForm::kRearrange && !node.arguments(0).has_list()) {
      const std::vector<int> inputs = InputsOf(node);
      const auto is_from_data = [&](int input) { return editor_.IsFromData(input); };
      if (!std::all_of(inputs.begin() + 1, inputs.end(), is_from_data)) return RowForm::kNone;
    }
    return form == RowForm::kLinear && !takes_linear_layers_ ? RowForm::kNone : form;
  }

  Shape Items(const v1::Node& node) const { return ItemsOf(editor_.value(node.results(0))); }

  bool ReadsRegion(const v1::Node& node) const {
    return std::ranges::any_of(InputsOf(node), [&](int input) { return results_.contains(input); });
  }

  std::vector<int> OutputsOf(const NodeList& nodes) const {
    std::map<int, int> reads;
    for (const v1::Node* node : nodes) {
      for (const int input : InputsOf(*node)) ++reads[input];
    }
    std::vector<int> outputs;
    for (const v1::Node* node : nodes) {
      for (const int result : node->results()) {
        if (reads[result] < editor_.ReadersOf(result)) outputs.push_back(result);
      }
    }
    return outputs;
  }

  // Returns the objective of each output, or nothing unless all outputs are losses.
  std::vector<int> ObjectivesOf(const std::vector<int>& outputs,
                                const std::set<int>& results) const {
    std::vector<int> objectives;
    for (const int output : outputs) {
      const std::optional<int> objective = editor_.SoleObjectiveOf(output);
      if (!objective) return {};
      const auto weight = editor_.SampleWeightOf(editor_.graph().objectives(*objective));
      if (weight && results.contains(*weight)) return {};
      objectives.push_back(*objective);
    }
    return objectives;
  }

  // One operator alone is as fast in LibTorch, except for dropout, whose mask takes a pass there.
  bool SavesPasses(const NodeList& nodes) const {
    int passes = 0;
    for (const v1::Node* node : nodes) {
      if (ops::DefinitionOf(*node).saves() == v1::SavedTensors::VIEW) continue;
      passes += ops::Is(*node, {"lowered.packed_dropout"}) ? 2 : 1;
    }
    return passes > 1;
  }

  void Fuse(const NodeList& nodes, const std::set<int>& results, const std::vector<int>& outputs,
            const std::vector<int>& objectives) {
    std::set<int> read;
    for (const v1::Node* node : nodes) {
      for (const int input : InputsOf(*node)) {
        if (!results.contains(input)) read.insert(input);
      }
    }
    for (const int objective : objectives) {
      if (const auto weight = editor_.SampleWeightOf(editor_.graph().objectives(objective))) {
        read.insert(*weight);
      }
    }
    std::vector<Arg> inputs;
    std::ranges::transform(read, std::back_inserter(inputs), Reading);
    editor_.PlaceBeside(*nodes[0]);
    v1::Node& fused = editor_.AddNode("lowered.fused_rows", {inputs, objectives}, outputs[0]);
    fused.mutable_results()->Assign(outputs.begin(), outputs.end());
    for (const v1::Node* node : nodes) *fused.mutable_body()->add_nodes() = *node;
  }

  GraphEditor& editor_;
  const bool takes_linear_layers_;
  NodeList open_;
  std::set<int> results_;
};

}  // namespace

void FuseRows(GraphEditor& editor) {
  RegionCollector collector(editor, /*takes_linear_layers=*/true);
  for (const v1::Node& node : editor.source()) collector.Visit(node);
  collector.Close(/*ends_graph=*/true);
}

}  // namespace gradmesh
