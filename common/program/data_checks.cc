#include "common/program/data_checks.h"

#include <numeric>

#include "common/base/status.h"
#include "common/base/text.h"
#include "common/program/analysis.h"
#include "common/program/operators.h"

namespace gradmesh {
namespace {

absl::Status BadCell(const v1::Cell& cell, std::string_view rule) {
  return BadInput(cell.place(), ": found ", FormatNumber(cell.value()), ", but ", rule);
}

absl::Status CheckBinary(const v1::FeatureSummary& labels) {
  constexpr std::string_view kRule =
      "the labels of binary_crossentropy are from 0 to 1, or else all -1 and +1";
  if (labels.largest().value() > 1) return BadCell(labels.largest(), kRule);
  if (labels.smallest().value() >= 0 || !labels.has_not_a_sign()) return absl::OkStatus();
  return BadCell(labels.smallest().value() == -1 ? labels.not_a_sign() : labels.smallest(), kRule);
}

absl::Status CheckClasses(const v1::LossSpec& loss, const Shape& shape,
                          const v1::FeatureSummary& labels) {
  const int64_t classes = shape.empty() ? 0 : shape.back().size;
  const std::string output =
      absl::StrCat("the output ", Quoted(loss.output()), " with shape ", FormatShape(shape));
  const std::string rule =
      absl::StrCat(output, " has ", classes, " classes, so labels are from 0 to ", classes - 1);
  if (labels.vocabulary_size() > classes) {
    return BadInput("the label ", Quoted(loss.label()), " has ", labels.vocabulary_size(),
                    " classes, but ", output, " has only ", classes);
  }
  if (labels.has_fraction()) return BadCell(labels.fraction(), "a class is a whole number");
  if (labels.smallest().value() < 0) return BadCell(labels.smallest(), rule);
  return labels.largest().value() >= classes ? BadCell(labels.largest(), rule) : absl::OkStatus();
}

}  // namespace

absl::Status CheckIds(const v1::Graph& graph, const v1::DataSummary& data) {
  // For each value, the one whose elements it has.
  std::vector<int> source(graph.values_size());
  std::iota(source.begin(), source.end(), 0);
  for (const v1::Node& node : graph.nodes()) {
    if (ops::Has(node.op(), ops::kReshapes) && !InputsOf(node).empty()) {
      source[node.results(0)] = source[InputsOf(node)[0]];
    }
    if (!ops::ReadsRows(node.op())) continue;
    const v1::Value& table = graph.values(node.arguments(0).value());
    const v1::Value& ids = graph.values(source[node.arguments(1).value()]);
    if (!ids.has_feature() || !data.features().contains(ids.feature())) continue;
    const v1::FeatureSummary& summary = data.features().at(ids.feature());
    const int64_t rows = table.shape(0).size();
    if (ids.form() == v1::Value::SPARSE && summary.shape(0) > rows) {
      return BadInput("the feature ", Quoted(ids.feature()), " has the size ", summary.shape(0),
                      ", but ", Quoted(table.variable()), " has only ", Counted(rows, "row"));
    }
    if (summary.vocabulary_size() > rows) {
      return BadInput("the vocabulary of ", Quoted(ids.feature()), " has ",
                      summary.vocabulary_size(), " entries, but the table ",
                      Quoted(table.variable()), " has only ", Counted(rows, "row"),
                      "; leave out input_dim, or raise it");
    }
    for (const v1::Cell* cell : {&summary.smallest(), &summary.largest()}) {
      if (cell->value() >= 0 && cell->value() < rows) continue;
      return BadInput(cell->place(), ": the id ", FormatNumber(cell->value()),
                      " is outside the table ", Quoted(table.variable()), ", which has ", rows,
                      " rows; ids must be from 0 to ", rows - 1);
    }
  }
  return absl::OkStatus();
}

absl::Status CheckLabels(const v1::LossSpec& loss, const Shape& output,
                         const v1::FeatureSummary& labels) {
  if (loss.loss().has_binary_crossentropy()) return CheckBinary(labels);
  if (loss.loss().has_sparse_categorical_crossentropy()) return CheckClasses(loss, output, labels);
  for (const v1::Cell* cell : {&labels.smallest(), &labels.largest()}) {
    if (loss.loss().has_categorical_crossentropy() && (cell->value() < 0 || cell->value() > 1)) {
      return BadCell(*cell, "the labels of categorical_crossentropy are from 0 to 1");
    }
  }
  return absl::OkStatus();
}

}  // namespace gradmesh
