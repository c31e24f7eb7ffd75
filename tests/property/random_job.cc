#include "tests/property/random_job.h"

#include <algorithm>

#include "absl/strings/str_cat.h"
#include "absl/strings/str_join.h"
#include "absl/strings/substitute.h"
#include "common/compiler/ir/analysis.h"

namespace gradmesh {

using absl::StrAppend;
using absl::StrCat;
using absl::Substitute;

RandomJob::RandomJob(uint64_t seed) : random_(seed), batch_size_(Between(1, 12)) {
  for (int i = Between(8, 20); i > 0; --i) rows_.push_back(DrawRow());
  // Each statement makes at most one random choice, because arguments are evaluated in no set
  // order.
  yaml_ = Substitute(R"(seed: $0
train: {batch_size: $1, steps: 5}
data:
  train: rows.jsonl
  features: {x: number, item: id, words: id, bag: {sparse: {size: 17}}, class: id, target: number, weight: number}
)",
                     seed, batch_size_);
  StrAppend(&yaml_, "model:\n  layers:\n", DrawLayers());
  StrAppend(&yaml_,
            "losses:\n  - {output: classes, label: class, loss: sparse_categorical_crossentropy",
            OneOf({"", ", sample_weight: weight", ", class_weight: {1: 3}",
                   ", sample_weight: weight, reduction: mean_with_sample_weight"}),
            "}\n");
  StrAppend(&yaml_,
            "  - {output: value, label: target, weight: 0.5, loss: ", OneOf({"mse", "huber"}),
            "}\n");
  StrAppend(&yaml_, "  - {output: tags, label: words, loss: sparse_categorical_crossentropy}\n");
  StrAppend(&yaml_, "optimizer:\n", DrawOptimizer());
}

std::string RandomJob::DrawMesh() {
  const int model = Between(1, 3);
  return Substitute("{data: $0, model: $1}", Between(model == 1 ? 2 : 1, 6 / model), model);
}

std::string RandomJob::DrawLayoutMap(const v1::Program& program) {
  std::vector<std::string> rules;
  const auto add = [&](const std::string& name, const std::string& dims) {
    const auto is_named = [&](const v1::Variable& variable) { return variable.name() == name; };
    if (std::ranges::any_of(program.variables(), is_named)) {
      rules.push_back(Substitute("{match: '$0', dims: [$1]}", name, dims));
    }
  };
  // Left to chance, the tensor-parallel patterns would be rare.
  if (Chance(50)) {
    add("up/kernel", "unsharded, model");
    add("down/kernel", "model, unsharded");
    add("classes/kernel", "unsharded, model");
    add("tags/kernel", "unsharded, model");
    for (const char* name : {"query", "key", "value"}) {
      add(StrCat("steps/", name, "/kernel"), "unsharded, model, unsharded");
    }
    add("steps/attention_output/kernel", "model, unsharded, unsharded");
  }
  for (const v1::Variable& variable : program.variables()) {
    std::vector<std::string> dims(variable.shape_size(), "unsharded");
    for (const char* axis : {"data", "model"}) {
      if (!Chance(40)) continue;
      std::string& dim = dims[Between(0, variable.shape_size() - 1)];
      dim = dim == "data" ? "data+model" : axis;
    }
    add(variable.name(), absl::StrJoin(dims, ", "));
  }
  return StrCat("[", absl::StrJoin(rules, ", "), "]");
}

void RandomJob::DrawDecisions(const v1::Program& program, v1::Plan& plan) {
  for (int node = 1; node < program.graph().nodes_size(); ++node) {
    if (Chance(15)) plan.add_block_starts(node);
  }
  plan.set_bucket_bytes(Between(1, 400));
  if (Chance(40) && FindBatchStatistics(program.graph()) == nullptr) {
    plan.set_micro_batch_rows(Between(1, 2));
  }
  for (v1::VariablePlan& layout : *plan.mutable_variables()) {
    layout.set_split_slots(layout.use() == v1::VariablePlan::REPLICA && Chance(30));
  }
}

std::string RandomJob::Numbers(int count) {
  std::vector<double> numbers(count);
  for (double& number : numbers) number = Between(-100, 100) / 100.0;
  return StrCat("[", absl::StrJoin(numbers, ", "), "]");
}

std::string RandomJob::Penalty() { return OneOf({"{}", "{}", "{l2: 0.02}", "{l1: 0.001}"}); }

std::string RandomJob::DrawRow() {
  std::vector<int> words(Between(1, 5));
  for (int& word : words) word = Between(1, 6);
  std::vector<int> indices(Between(1, 3));
  for (int& index : indices) index = Between(0, 16);
  std::string row =
      StrCat(R"({"x": )", Numbers(3), R"(, "words": [)", absl::StrJoin(words, ", "), "]");
  StrAppend(&row, R"(, "bag": {"indices": [)", absl::StrJoin(indices, ", "), R"(], "values": )",
            Numbers(static_cast<int>(indices.size())), "}");
  StrAppend(&row, R"(, "item": )", Between(0, 4));
  StrAppend(&row, R"(, "class": )", Between(0, 4));
  StrAppend(&row, R"(, "weight": )", Between(1, 4) / 2.0);
  return StrCat(row, R"(, "target": )", Numbers(1), "}");
}

std::string RandomJob::DrawSequenceLayers() {
  std::string layers = Substitute(
      "  - {inputs: words, embedding: {input_dim: 7, output_dim: 4, mask_zero: true, "
      "embeddings_initializer: he_normal, embeddings_regularizer: $0}}\n",
      Penalty());
  StrAppend(
      &layers, "  - {name: steps, ",
      OneOf(
          {"lstm: {units: 3, return_sequences: true, dropout: 0.2}",
           "gru: {units: 3, return_sequences: true}",
           "bidirectional: {gru: {units: 2, return_sequences: true, reset_after: false}}",
           "multi_head_attention: {num_heads: 3, key_dim: 2, dropout: 0.2, use_causal_mask: true}",
           "multi_head_attention: {num_heads: 4, key_dim: 3}",
           "conv1d: {filters: 3, kernel_size: 2, padding: causal, activation: tanh}",
           "layer_normalization: {}"}),
      "}\n  - {name: tags, dense: {units: 7, activation: softmax}}\n",
      "  - {name: pooled, inputs: steps, global_average_pooling1d: {}}\n");
  return layers;
}

std::string RandomJob::DrawLayers() {
  std::string layers = DrawSequenceLayers();
  StrAppend(
      &layers,
      Substitute("  - {name: items, inputs: item, embedding: {input_dim: 7, output_dim: $0}}\n",
                 Between(1, 5)));
  StrAppend(
      &layers, "  - {name: again, inputs: class, reuse: items}\n",
      Substitute("  - {name: wide, inputs: bag, dense: {units: 17, kernel_regularizer: $0}}\n",
                 Penalty()),
      "  - {inputs: [x, pooled, items, again, wide], concatenate: {}}\n");
  if (Chance(30)) StrAppend(&layers, "  - batch_normalization: {epsilon: 0.1}\n");
  StrAppend(&layers, "  - {name: up, dense: {units: ", Between(2, 8));
  StrAppend(&layers, ", activation: ", OneOf({"tanh", "gelu", "relu"}), "}}\n",
            "  - dropout: {rate: 0.3}\n");
  StrAppend(&layers,
            "  - {name: down, dense: {units: 4, activation: tanh, kernel_regularizer: ", Penalty(),
            "}}\n", "  - {name: classes, dense: {units: 5, activation: softmax}}\n");
  StrAppend(&layers, "  - {name: value, inputs: down, dense: {units: 1}, trainable: ",
            Chance(80) ? "true" : "false", "}\n");
  return layers;
}

// Some gradients are zero but for rounding. An epsilon that is not tiny keeps an optimizer from
// scaling those up. Lion has none, and Lamb scales any step to its weights, so they get only a
// kernel.
std::string RandomJob::DrawOptimizer() {
  std::string optimizer =
      StrCat("  ",
             OneOf({"sgd: {learning_rate: 0.1}",
                    "sgd: {learning_rate: 0.05, momentum: 0.9, nesterov: true}",
                    "adagrad: {learning_rate: 0.1}",
                    "rmsprop: {learning_rate: 0.01, epsilon: 1e-4, momentum: 0.5, centered: true}",
                    "adam: {learning_rate: 0.01, epsilon: 1e-3, amsgrad: true}",
                    "adamw: {learning_rate: 0.01, epsilon: 1e-3, weight_decay: 0.1}",
                    "adadelta: {learning_rate: 1, epsilon: 1e-4}",
                    "ftrl: {learning_rate: 0.1, l1_regularization_strength: 0.001}"}),
             "\n");
  StrAppend(&optimizer,
            OneOf({"", "  clipnorm: 0.1\n", "  global_clipnorm: 0.3\n", "  clipvalue: 0.05\n"}));
  StrAppend(&optimizer, OneOf({"", "  sparse_updates: lazy\n"}));
  StrAppend(
      &optimizer,
      OneOf(
          {"",
           "  groups: {match: '(wide|down)/kernel', lamb: {learning_rate: 0.02, epsilon: 1e-3}}\n",
           "  groups: {match: '(items/embeddings|classes/kernel)', lion: {learning_rate: "
           "0.005}}\n"}));
  return optimizer;
}

}  // namespace gradmesh
