#include "common/compiler/passes/global_batch.h"

#include <algorithm>
#include <iterator>
#include <map>
#include <set>
#include <utility>
#include <vector>

#include "absl/functional/function_ref.h"
#include "absl/strings/str_cat.h"
#include "common/compiler/ir/analysis.h"
#include "common/compiler/ir/shape.h"
#include "common/compiler/ops/registry.h"
#include "common/compiler/passes/partial_results.h"
#include "common/compiler/passes/row_rounds.h"

namespace gradmesh {
namespace {

enum class Placement {
  // The value depends on no row, and not on their number. Any node may read it.
  kShared,
  // The value belongs to the rows of one micro-batch of one rank.
  kLocal,
  // The value is local, but depends only on the number of rows, as arange(B) does. Its global form
  // is computed again, and not gathered.
  kSized,
  // The value belongs to the global batch. Local nodes may read it if it has no rows.
  kGlobal,
};

class GlobalBatchPass {
 public:
  GlobalBatchPass(const v1::Graph& source, v1::Graph& graph)
      : source_(source),
        graph_(graph),
        differentiated_(FindDifferentiated(source)),
        rounds_(FindRowRounds(source)),
        placements_(source.values_size(), Placement::kShared),
        producers_(source.values_size(), -1),
        numbers_rows_(source.values_size()),
        counts_rows_(source.values_size()) {}

  void Run() {
    graph_.clear_nodes();
    for (int value = 0; value < source_.values_size(); ++value) {
      if (source_.values(value).has_feature()) placements_[value] = Placement::kLocal;
    }
    for (origin_ = 0; origin_ < source_.nodes_size(); ++origin_) Rewrite(source_.nodes(origin_));
    --origin_;
    // The metrics beside a scalar loss still take each rank's own rows.
    for (v1::Objective& objective : *graph_.mutable_objectives()) {
      CountOnce(objective,
                {"losses", "sample_weight", "counted", "eval_sample_weight", "eval_counted"});
      CountOnce(objective, {"prediction", "logits", "label", "mask"});
    }
  }

 private:
  void Rewrite(v1::Node node) {
    const Placement placement = Choose(node);
    const std::vector<int> inputs = InputsOf(node);
    const bool numbers_rows =
        ops::Is(node, {"aten.arange"}) ||
        (ops::Has(node, v1::Trait::KEEPS_ROW_NUMBERS) &&
         std::ranges::any_of(inputs, [&](int value) -> bool { return numbers_rows_[value]; }));
    const bool counts_rows = std::ranges::any_of(inputs, [&](int value) {
      return counts_rows_[value] || placements_[value] == Placement::kSized;
    });
    for (const int result : node.results()) {
      counts_rows_[result] = counts_rows && placement == Placement::kGlobal &&
                             source_.values(result).form() == v1::Value::SCALAR;
      placements_[result] = placement;
      producers_[result] = origin_;
      numbers_rows_[result] = numbers_rows && source_.values(result).has_row_dimension();
      graph_.mutable_values(result)->set_is_global(placement == Placement::kGlobal);
    }
    node.set_origin(origin_);
    if (placement != Placement::kGlobal) {
      ReplaceInputs(node, [&](int value) { return LocalOf(value); });
    } else if (ReduceInParts(node)) {
      return;
    } else {
      ReplaceInputs(node, [&](int value) { return GlobalOf(value); });
      node.set_is_global(true);
    }
    *graph_.add_nodes() = std::move(node);
  }

  Placement Choose(const v1::Node& node) const {
    const std::vector<int> inputs = InputsOf(node);
    if (node.mixes_rows() ||
        std::ranges::any_of(inputs, [&](int value) -> bool { return counts_rows_[value]; })) {
      return Placement::kGlobal;
    }
    const auto reads = [&](Placement placement) {
      return std::ranges::any_of(inputs, [&](int v) { return placements_[v] == placement; });
    };
    if (IsSizeOfLocal(node)) return MeasuresRows(node) ? Placement::kSized : Placement::kShared;
    if (std::ranges::any_of(inputs, [&](int value) { return HasGlobalRows(value); })) {
      // Cheap nodes stay global, since another exchange would cost more than they do.
      const bool is_costly =
          ops::DefinitionOf(node).precision() == v1::PrecisionRule::LOW ||
          std::ranges::any_of(inputs, [&](int v) { return source_.values(v).has_variable(); });
      // A backward graph that is not linear needs each row's whole gradient, and so must be local.
      const bool gains = is_costly || node.has_backward() || reads(Placement::kLocal);
      return gains && MayRunOnOwnRows(node) ? Placement::kLocal : Placement::kGlobal;
    }
    if (reads(Placement::kLocal)) return Placement::kLocal;
    if (!reads(Placement::kSized)) {
      return reads(Placement::kGlobal) ? Placement::kGlobal : Placement::kShared;
    }
    // Our own operators may draw random numbers or update buffers, and so must not run twice.
    const bool may_repeat = ops::IsAten(node.op()) ||
                            ops::Has(node, v1::Trait::KEEPS_ROW_NUMBERS) ||
                            source_.values(node.results(0)).form() == v1::Value::SCALAR;
    return may_repeat ? Placement::kSized : Placement::kLocal;
  }

  bool IsLocal(int value) const {
    return placements_[value] == Placement::kLocal || placements_[value] == Placement::kSized;
  }

  bool HasGlobalRows(int value) const {
    return placements_[value] == Placement::kGlobal && source_.values(value).has_row_dimension();
  }

  bool HasConsecutiveRows(int value) const {
    return source_.values(value).has_row_dimension() &&
           !source_.values(value).has_interleaved_rows();
  }

  bool IsSizeOfLocal(const v1::Node& node) const {
    if (!ops::Is(node, {"aten.sym_size"})) return false;
    const v1::Argument& tensor = ops::ArgumentOf(node, "self");
    return tensor.has_value() && IsLocal(tensor.value());
  }

  bool MeasuresRows(const v1::Node& size) const {
    const v1::Value& tensor = source_.values(ops::ArgumentOf(size, "self").value());
    const int64_t dimension = ops::ArgumentOf(size, "dim").integer();
    return dimension + (dimension < 0 ? tensor.shape_size() : 0) == tensor.row_dimension();
  }

  // Returns whether a node that does not mix rows can take this rank's rows of its global inputs.
  // Row numbers rule that out, since they would point into the global batch.
  bool MayRunOnOwnRows(const v1::Node& node) const {
    const auto can_take = [&](int value) {
      return !HasGlobalRows(value) ||
             (HasConsecutiveRows(value) && !numbers_rows_[value] &&
              std::ranges::count_if(source_.values(value).shape(), DependsOnBatchSize) == 1);
    };
    const auto has_rows = [&](int value) { return source_.values(value).has_row_dimension(); };
    return std::ranges::all_of(InputsOf(node), can_take) &&
           std::ranges::all_of(node.results(), has_rows);
  }

  // Runs a reduction over the rows on each rank's own, and combines the partial results. Returns
  // false if the node is no such reduction.
  bool ReduceInParts(v1::Node node) {
    const PartialResults kind = PartialResultsOf(source_, node);
    const std::vector<int> inputs = InputsOf(node);
    const int result = node.results(0);
    const auto fits = [&](int value) {
      return source_.values(value).has_row_dimension() ? IsLocal(value) && !numbers_rows_[value]
                                                       : placements_[value] == Placement::kShared;
    };
    // The gradient of an extreme is divided among all elements that tie, which no part knows.
    const bool is_extreme = kind == PartialResults::kMax || kind == PartialResults::kMin;
    if (kind == PartialResults::kNone || !std::ranges::all_of(inputs, fits) ||
        std::ranges::none_of(inputs, [&](int v) { return placements_[v] == Placement::kLocal; }) ||
        (is_extreme && differentiated_.contains(result) &&
         CanHaveGradient(source_.values(result).type()))) {
      return false;
    }
    const int part = CopyOf(result, /*is_global=*/false);
    node.set_results(0, part);
    if (kind == PartialResults::kAddedToFirst) {
      const int zeros = CopyOf(result, /*is_global=*/false);
      Emit("aten.zeros_like.default", {inputs[0]}, zeros);
      node.mutable_arguments(0)->set_value(zeros);
    }
    *graph_.add_nodes() = std::move(node);
    if (kind == PartialResults::kMean) {
      CombineMeans(inputs[0], part, result);
    } else if (kind == PartialResults::kAddedToFirst) {
      Emit("aten.add.Tensor", {inputs[0], SumOf(part)}, result).set_is_global(true);
    } else {
      Combine(part, !is_extreme ? "sum" : kind == PartialResults::kMax ? "max" : "min", result);
    }
    return true;
  }

  // Weighs each part's mean by its number of elements, since parts differ in rows and in length.
  void CombineMeans(int averaged, int mean, int result) {
    const v1::DataType type = source_.values(result).type();
    const int count = AddScalar(v1::Value::SCALAR, v1::INT64);
    Emit("aten.sym_numel.default", {averaged}, count);
    const int weight = AddScalar(v1::Value::TENSOR, type);
    v1::Node& to_tensor = Emit("aten.scalar_tensor.default", {count}, weight);
    to_tensor.add_arguments()->set_type(type);
    to_tensor.add_arguments();
    to_tensor.add_arguments()->mutable_device();
    const int weighted = CopyOf(mean, /*is_global=*/false);
    Emit("aten.mul.Tensor", {mean, weight}, weighted);
    Emit("aten.div.Tensor", {SumOf(weighted), SumOf(weight)}, result).set_is_global(true);
  }

  int SumOf(int part) {
    const int sum = CopyOf(part, /*is_global=*/true);
    Combine(part, "sum", sum);
    return sum;
  }

  void Combine(int part, std::string_view reduction, int result) {
    Emit("lowered.reduce_batch", {part}, result).add_arguments()->set_text(reduction);
  }

  // Returns a value with this rank's rows only.
  int LocalOf(int value) {
    if (!HasGlobalRows(value)) return value;
    const auto [entry, is_new] = local_forms_.try_emplace(value);
    if (is_new) {
      entry->second = CopyOf(value, /*is_global=*/false);
      Emit("lowered.take_rows", {value}, entry->second);
    }
    return entry->second;
  }

  // Returns a value as it is for the global batch. If the order of its rows is unknown, it is
  // computed again from the last values that can be gathered.
  int GlobalOf(int value) {
    const auto is_missing = [&](int each) {
      return IsLocal(each) && !global_forms_.contains(each);
    };
    for (std::vector<int> open = {value}; !open.empty();) {
      const int next = open.back();
      const int producer = producers_[next];
      if (!is_missing(next)) {
        open.pop_back();
      } else if (producer < 0 || (placements_[next] == Placement::kLocal && rounds_[next] > 0 &&
                                  !numbers_rows_[next])) {
        Gather(next);
      } else if (IsSizeOfLocal(source_.nodes(producer))) {
        Emit("lowered.global_size", {next}, AddGlobalForm(next));
      } else {
        const size_t before = open.size();
        std::ranges::copy_if(InputsOf(source_.nodes(producer)), std::back_inserter(open),
                             is_missing);
        if (open.size() == before) RepeatGlobally(producer);
      }
    }
    return IsLocal(value) ? global_forms_.at(value) : value;
  }

  // Interleaved rows become consecutive while their rounds have a dimension of their own.
  void Gather(int value) {
    if (rounds_[value] <= 1) {
      Emit("lowered.gather_batch", {value}, AddGlobalForm(value));
      return;
    }
    const int dimension = source_.values(value).row_dimension();
    Shape shape = ShapeOf(source_.values(value));
    Dim& rows = shape[dimension];
    rows = {rows.size / rounds_[value], absl::StrCat("(", rows.symbol, ")/", rounds_[value])};
    shape.insert(shape.begin() + dimension, rounds_[value]);
    const int parted = CopyOf(value, /*is_global=*/false);
    graph_.mutable_values(parted)->set_row_dimension(dimension + 1);
    graph_.mutable_values(parted)->clear_has_interleaved_rows();
    SetShape(shape, *graph_.mutable_values(parted));
    v1::Node& part = Emit("aten.unflatten.int", {value}, parted);
    part.add_arguments()->set_integer(dimension);
    v1::Argument::List& sizes = *part.add_arguments()->mutable_list();
    for (const int64_t size : {rounds_[value], int64_t{-1}}) sizes.add_items()->set_integer(size);
    const int gathered = CopyOf(parted, /*is_global=*/true);
    Emit("lowered.gather_batch", {parted}, gathered);
    v1::Node& join = Emit("aten.flatten.using_ints", {gathered}, AddGlobalForm(value));
    for (const int each : {dimension, dimension + 1}) join.add_arguments()->set_integer(each);
    join.set_is_global(true);
  }

  // The copy has the node's own origin, from which its random numbers follow.
  void RepeatGlobally(int origin) {
    v1::Node node = source_.nodes(origin);
    ReplaceInputs(node, [&](int value) { return GlobalOf(value); });
    for (int& result : *node.mutable_results()) result = AddGlobalForm(result);
    node.set_origin(origin);
    node.set_is_global(true);
    *graph_.add_nodes() = std::move(node);
  }

  int AddGlobalForm(int value) { return global_forms_[value] = CopyOf(value, /*is_global=*/true); }

  // Gives these fields of an objective each rank's own rows. If a value has no rows to divide, as
  // with a scalar loss, one micro-batch of one rank gets all of each value instead.
  void CountOnce(v1::Objective& objective, std::initializer_list<std::string_view> names) {
    const google::protobuf::Reflection& reflection = *v1::Objective::GetReflection();
    std::vector<std::pair<const google::protobuf::FieldDescriptor*, int>> fields;
    bool has_rows = true;
    for (const std::string_view name : names) {
      const auto* field = v1::Objective::descriptor()->FindFieldByName(name);
      if (field->has_presence() && !reflection.HasField(objective, field)) continue;
      const int value = fields.emplace_back(field, reflection.GetInt32(objective, field)).second;
      has_rows &= placements_[value] != Placement::kGlobal || HasConsecutiveRows(value);
    }
    for (const auto& [field, value] : fields) {
      const int counted = has_rows ? LocalOf(value) : CopyOf(value, /*is_global=*/true);
      if (!has_rows) Emit("lowered.take_once", {GlobalOf(value)}, counted);
      reflection.SetInt32(&objective, field, counted);
    }
  }

  v1::Node& Emit(std::string_view op, std::initializer_list<int> inputs, int result) {
    v1::Node& node = *graph_.add_nodes();
    node.set_op(op);
    node.set_scope(source_.nodes(origin_).scope());
    node.set_origin(origin_);
    for (const int input : inputs) node.add_arguments()->set_value(input);
    node.add_results(result);
    return node;
  }

  int CopyOf(int value, bool is_global) {
    v1::Value& copy = *graph_.add_values();
    copy = graph_.values(value);
    copy.clear_source();
    copy.set_is_global(is_global);
    return graph_.values_size() - 1;
  }

  int AddScalar(v1::Value::Form form, v1::DataType type) {
    v1::Value& value = *graph_.add_values();
    value.set_form(form);
    value.set_type(type);
    return graph_.values_size() - 1;
  }

  const v1::Graph& source_;
  v1::Graph& graph_;
  const std::set<int> differentiated_;
  // These vectors are indexed by the values of the source.
  const std::vector<int64_t> rounds_;
  std::vector<Placement> placements_;
  std::vector<int> producers_;
  // Each element of such a value is the position of its row, as in arange(B).
  std::vector<bool> numbers_rows_;
  // Such a value is a number that follows from the global batch size, and so suits no local node.
  std::vector<bool> counts_rows_;
  std::map<int, int> local_forms_;
  std::map<int, int> global_forms_;
  int origin_ = 0;
};

}  // namespace

v1::Program ApplyGlobalBatch(const v1::Program& program) {
  v1::Program result = program;
  v1::Graph& graph = *result.mutable_graph();
  if (std::ranges::any_of(graph.nodes(), &v1::Node::mixes_rows)) {
    GlobalBatchPass(program.graph(), graph).Run();
  } else {
    for (int n = 0; n < graph.nodes_size(); ++n) graph.mutable_nodes(n)->set_origin(n);
  }
  return result;
}

bool IsExchange(const v1::Node& node) {
  return ops::Is(node, {"lowered.gather_batch", "lowered.reduce_batch"});
}

}  // namespace gradmesh
