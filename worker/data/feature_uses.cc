#include "worker/data/feature_uses.h"

#include <algorithm>
#include <set>

#include "absl/strings/str_cat.h"
#include "absl/strings/str_join.h"
#include "common/base/status.h"
#include "common/base/text.h"
#include "common/compiler/frontend/apply.h"
#include "common/compiler/frontend/class_weights.h"
#include "common/compiler/frontend/ignored_labels.h"
#include "common/compiler/frontend/keyed_axes.h"
#include "common/job/media.h"
#include "common/job/reflection.h"

namespace gradmesh::data {
namespace {

// Infers what it can from a list of layers without building them, since building needs the data.
// Mistakes in the list are left for the builder to report.
class LayerOutline {
 public:
  struct Entry {
    // The layer that owns this one's variables, and that layer's options.
    std::string owner;
    const v1::Layer* kind = nullptr;
    // The feature that is the layer's first input, or that this input is computed from.
    std::string feature;
    bool reads_feature = false;
    // The size of the output's last axis, or a lower bound for it.
    int64_t width = 0;
  };

  explicit LayerOutline(const v1::ModelSpec& model) {
    for (const v1::Layer& layer : model.layers()) {
      if (layer.inputs().empty()) continue;
      const Entry* reused = Find(layer.reuse());
      Entry entry = reused != nullptr ? *reused : Entry{layer.name(), &layer};
      while (entry.kind->has_time_distributed()) entry.kind = &entry.kind->time_distributed();
      const Entry* input = Find(layer.inputs(0));
      entry.reads_feature = input == nullptr;
      entry.feature = input == nullptr ? layer.inputs(0) : input->feature;
      entry.width = WidthOf(*entry.kind, layer);
      entries_.try_emplace(layer.name(), std::move(entry));
    }
  }

  const std::map<std::string, Entry>& entries() const { return entries_; }

  int64_t WidthOf(const std::string& name) const {
    return Find(name) == nullptr ? 0 : Find(name)->width;
  }

 private:
  const Entry* Find(const std::string& name) const {
    const auto found = entries_.find(name);
    return found == entries_.end() ? nullptr : &found->second;
  }

  int64_t WidthOf(const v1::Layer& kind, const v1::Layer& use) const {
    if (kind.has_dense()) return kind.dense().units();
    if (kind.has_embedding()) return kind.embedding().output_dim();
    if (kind.has_conv1d()) return kind.conv1d().filters();
    if (kind.has_conv2d()) return kind.conv2d().filters();
    if (kind.has_lstm()) return kind.lstm().units();
    if (kind.has_gru()) return kind.gru().units();
    if (kind.has_simple_rnn()) return kind.simple_rnn().units();
    if (kind.has_slice() || kind.has_permute() || !kind.operation().axis().empty()) return 0;
    if (const auto& target = kind.reshape().target_shape(); !target.empty()) {
      return std::max<int64_t>(0, *target.rbegin());
    }
    if (kind.has_dot() || kind.has_bidirectional()) return 0;
    if (!kind.has_concatenate() || kind.concatenate().axis() != -1) return WidthOf(use.inputs(0));
    int64_t sum = 0;
    for (const std::string& input : use.inputs()) sum += std::min(WidthOf(input), kWidest);
    return sum;
  }

  static constexpr int64_t kWidest = int64_t{1} << 40;

  std::map<std::string, Entry> entries_;
};

// Features that share an embedding table must agree on its size, and so must all that share another
// table with one of them.
void SizeTogether(const std::string& feature, const std::string& other, FeatureUses& uses) {
  for (const std::string& name : {feature, other}) {
    if (uses[name].sized_with.empty()) uses[name].sized_with = name;
  }
  const std::string first = std::min(uses[feature].sized_with, uses[other].sized_with);
  const std::string second = std::max(uses[feature].sized_with, uses[other].sized_with);
  for (auto& [name, use] : uses) {
    if (use.sized_with == second) use.sized_with = first;
  }
}

void NoteEmbeddingTables(const v1::DataSpec& data, const LayerOutline& layers,
                         const v1::Prepared& prepared, FeatureUses& uses) {
  std::map<std::string, int64_t> saved_rows;
  for (const v1::Variable& weight : prepared.weights()) {
    if (weight.shape_size() == 2) saved_rows[weight.name()] = weight.shape(0);
  }
  std::map<std::string, std::string> first_reader;
  for (const auto& [name, layer] : layers.entries()) {
    if (!uses.contains(layer.feature)) continue;
    FeatureUse& use = uses[layer.feature];
    const v1::Layer& kind = *layer.kind;
    if (kind.has_position_embedding() && !kind.position_embedding().has_sequence_length()) {
      use.sizes_positions = true;
      use.saved_positions = saved_rows[layer.owner + "/embeddings"];
    }
    if (!layer.reads_feature) continue;
    const v1::Feature& feature = data.features().at(layer.feature);
    const bool looks_up = feature.has_id() && kind.has_embedding();
    if (looks_up && kind.embedding().has_input_dim()) {
      use.stated_rows = std::min(use.stated_rows.value_or(INT64_MAX), kind.embedding().input_dim());
    } else if (looks_up || (feature.has_sparse() && kind.has_dense())) {
      const std::string table = layer.owner + (looks_up ? "/embeddings" : "/kernel");
      use.saved_rows = std::max(use.saved_rows, saved_rows[table]);
      SizeTogether(layer.feature, first_reader.try_emplace(table, layer.feature).first->second,
                   uses);
    }
  }
}

void NoteProgram(const v1::JobSpec& spec, const v1::Graph& graph, FeatureUses& uses) {
  for (const v1::Value& value : graph.values()) {
    if (!value.has_feature() || !uses.contains(value.feature())) continue;
    FeatureUse& use = uses[value.feature()];
    if (value.form() == v1::Value::SPARSE && value.shape_size() == 2) {
      use.saved_rows = value.shape(1).size();
    }
    for (int d = 1; d < value.shape_size() && IsMedia(spec.data().features().at(value.feature()));
         ++d) {
      use.input_shape.push_back(value.shape(d).symbol().empty() ? value.shape(d).size() : 0);
    }
    if (!value.has_ignored_label()) continue;
    const bool is_label = spec.data().features().at(value.feature()).has_label();
    if (is_label) use.ignored_labels = {absl::StrCat(value.ignored_label())};
    if (is_label || !IndexesEmbeddingTable(spec.model(), graph, value.feature())) {
      use.ignored_id = value.ignored_label();
      use.pads_with_ignored_id = true;
    }
  }
}

FeatureUse::OtherLengths OtherLengthsOf(const v1::DataSpec& data, const v1::ModelSpec& model,
                                        const v1::Graph& trained) {
  if (data.has_mask_padding() && !data.mask_padding()) return FeatureUse::kPadsShorter;
  if (model.layers().empty()) {
    return trained.ignores_padding() ? FeatureUse::kPadsShorter : FeatureUse::kRefuses;
  }
  const auto fixes_length = [](const v1::Layer& layer) {
    return layer.has_flatten() || layer.has_reshape();
  };
  return std::ranges::any_of(model.layers(), fixes_length) ? FeatureUse::kRefuses
                                                           : FeatureUse::kTakesAny;
}

absl::Status NoteLosses(const v1::JobSpec& spec, FeatureUses& uses) {
  std::map<std::string, std::string> ignored_by_first;
  for (int i = 0; i < spec.losses_size(); ++i) {
    const v1::LossSpec& loss = spec.losses(i);
    const auto label = spec.data().features().find(loss.label());
    if (label == spec.data().features().end()) continue;
    FeatureUse& use = uses[loss.label()];
    if (label->second.has_label() || label->second.has_category()) {
      use.has_class_weights |= HasClassWeights(loss);
    }
    if (!label->second.has_label()) continue;
    const std::string ignored = loss.has_ignore_class() ? absl::StrCat(loss.ignore_class()) : "";
    const auto [first, is_first] = ignored_by_first.try_emplace(loss.label(), ignored);
    if (is_first && !ignored.empty()) use.ignored_labels.push_back(ignored);
    if (first->second == ignored) continue;
    return BadField(ItemPath("losses", i), "an earlier loss has the label ", Quoted(loss.label()),
                    " with another ignore_class; give each a label feature of its own");
  }
  return absl::OkStatus();
}

// A masked label can be left out only if nothing else reads it. `graph` is that of the job's
// Program file, or empty.
void NoteMasks(const v1::JobSpec& spec, const v1::Graph& graph, FeatureUses& uses) {
  // Sorted classes include the masked labels, as those of older checkpoints do.
  if (spec.data().sort_classes() && !spec.has_apply()) return;
  std::set<std::string> read_in_full = FeaturesOfOutputs(graph);
  for (const v1::Layer& layer : spec.model().layers()) {
    read_in_full.insert(layer.inputs().begin(), layer.inputs().end());
  }
  std::map<std::string, std::string> masks;
  for (const v1::LossSpec& loss : spec.losses()) {
    read_in_full.insert({loss.mask(), loss.sample_weight()});
    const bool is_feature = uses.contains(loss.mask()) && !graph.outputs().contains(loss.mask());
    if (!is_feature || masks.try_emplace(loss.label(), loss.mask()).first->second != loss.mask()) {
      read_in_full.insert(loss.label());
    }
  }
  for (const auto& [name, feature] : spec.data().features()) {
    if (feature.has_label() && masks.contains(name) && !read_in_full.contains(name)) {
      uses[name].mask = masks[name];
    }
  }
}

}  // namespace

std::string FeatureUse::ToString() const {
  const auto with_size = [](std::string* text, const std::string& name) {
    absl::StrAppend(text, name.size(), ":", name);
  };
  return absl::StrCat(classes, " ", absl::StrJoin(class_names, "", with_size), " ",
                      absl::StrJoin(ignored_labels, ","), " ", ignored_id, " ",
                      pads_with_ignored_id, " ", has_class_weights, " ", stated_rows.value_or(0),
                      " ", saved_rows, " ", sizes_positions, " ", saved_positions, " ",
                      other_lengths, " ", absl::StrJoin(input_shape, ","), " ", mask.size(), ":",
                      mask, " ", sized_with);
}

absl::StatusOr<FeatureUses> FindFeatureUses(const v1::JobSpec& spec, const v1::ModelSpec& model,
                                            const v1::Prepared& prepared,
                                            std::vector<std::string> class_names) {
  FeatureUses uses;
  for (const auto& [name, feature] : spec.data().features()) uses[name] = {};
  const LayerOutline layers(model);
  NoteEmbeddingTables(spec.data(), layers, prepared, uses);
  // Without this, jobs that differ only in a stated size would not share their prepared data.
  for (auto& [name, use] : uses) {
    if (use.sized_with.empty()) use.stated_rows.reset();
  }

  if (spec.has_apply()) {
    for (auto& [name, use] : uses) {
      use.other_lengths = OtherLengthsOf(spec.data(), model, prepared.program().graph());
    }
  }

  std::vector<Head> heads;
  const v1::Program& program = prepared.program();
  if (!spec.model().has_program()) {
    NoteMasks(spec, v1::Graph::default_instance(), uses);
    for (const v1::LossSpec& loss : spec.losses()) {
      if (loss.loss().has_binary_crossentropy()) heads.push_back({loss.label(), -1, -1, 2});
      if (!loss.loss().has_sparse_categorical_crossentropy()) continue;
      heads.push_back({.label = loss.label(), .classes = layers.WidthOf(loss.output())});
    }
  } else {
    NoteProgram(spec, program.graph(), uses);
    NoteMasks(spec, program.graph(), uses);
    heads = FindHeads(spec, program.graph());
  }
  if (!program.class_names().empty()) {
    class_names.assign(program.class_names().begin(), program.class_names().end());
  }
  for (const Head& head : heads) {
    const auto label = spec.data().features().find(head.label);
    if (label == spec.data().features().end() || !label->second.has_label()) continue;
    FeatureUse& use = uses[head.label];
    if (head.classes <= 0 || (use.classes > 0 && use.classes <= head.classes)) continue;
    use.classes = head.classes;
    use.class_names.clear();
    if (std::ssize(class_names) == head.classes) use.class_names = class_names;
  }
  GM_RETURN_IF_ERROR(NoteLosses(spec, uses));
  return uses;
}

}  // namespace gradmesh::data
