#include "common/compiler/frontend/data_checks.h"

#include "absl/strings/numbers.h"
#include "common/base/status.h"
#include "common/base/text.h"
#include "common/compiler/ir/analysis.h"

namespace gradmesh {
namespace {

absl::Status BadCell(const v1::Cell& cell, std::string_view rule) {
  return BadInput(cell.place(), ": found ", FormatNumber(cell.value()), ", but ", rule);
}

}  // namespace

std::string DescribeOutput(const v1::LossSpec& loss, const Shape& shape) {
  return absl::StrCat("the output ", Quoted(loss.output()), " with shape ", FormatShape(shape));
}

absl::Status CheckIds(const v1::Graph& graph, const v1::DataSummary& data) {
  for (const auto& [feature, value] : FindLookups(graph)) {
    if (!data.features().contains(feature)) continue;
    const v1::Value& table = graph.values(value);
    const v1::FeatureSummary& summary = data.features().at(feature);
    const int64_t rows = table.shape(0).size();
    if (summary.form() == v1::FeatureSummary::SPARSE && summary.shape(0) > rows) {
      return BadInput("the feature ", Quoted(feature), " has the size ", summary.shape(0), ", but ",
                      Quoted(table.variable()), " has only ", Counted(rows, "row"));
    }
    if (summary.vocabulary_size() > rows) {
      return BadInput("the vocabulary of ", Quoted(feature), " has ", summary.vocabulary_size(),
                      " entries, but the table ", Quoted(table.variable()), " has only ",
                      Counted(rows, "row"), "; leave out input_dim, or raise it");
    }
    for (const v1::Cell* cell : {&summary.smallest(), &summary.largest()}) {
      const bool is_unseen = summary.larger_in_evaluation() > 0;
      if (cell->value() >= 0 && (cell->value() < rows || is_unseen)) continue;
      return BadInput(cell->place(), ": the id ", FormatNumber(cell->value()),
                      " is outside the table ", Quoted(table.variable()), ", which has ", rows,
                      " rows; ids must be from 0 to ", rows - 1);
    }
  }
  return absl::OkStatus();
}

absl::Status CheckHoldsNumbers(std::string_view role, const std::string& name,
                               const v1::DataSpec& data, const v1::FeatureSummary& summary) {
  bool are_numbers = summary.vocabulary_size() == summary.classes_size();
  for (int id = 0; id < summary.classes_size(); ++id) {
    double number = 0;
    are_numbers &=
        absl::SimpleAtod(summary.classes(id), &number) ? number == id : summary.classes_size() == 2;
  }
  if (are_numbers || data.sort_classes()) return absl::OkStatus();
  return BadInput("the ", role, " ", Quoted(name), " must hold numbers, but its feature gives ",
                  "the ids of a vocabulary; make it a number feature");
}

std::optional<LabelRange> RangeOfLabels(const v1::LossSpec& loss, const Shape& output,
                                        const v1::FeatureSummary& labels, bool some_are_masked) {
  if (loss.loss().has_binary_crossentropy()) {
    const bool are_signs =
        labels.smallest().value() < 0 && (some_are_masked || !labels.has_not_a_sign());
    return LabelRange{are_signs ? -1.0 : 0.0, 1,
                      "the labels of binary_crossentropy are from 0 to 1, or else all -1 and +1"};
  }
  if (loss.loss().has_categorical_crossentropy()) {
    return LabelRange{0, 1, "the labels of categorical_crossentropy are from 0 to 1"};
  }
  if (!loss.loss().has_sparse_categorical_crossentropy() || output.empty()) return std::nullopt;
  const int64_t classes = output.back().size;
  return LabelRange{0, static_cast<double>(classes - 1),
                    absl::StrCat(DescribeOutput(loss, output), " has ", classes,
                                 " classes, so labels are from 0 to ", classes - 1)};
}

absl::Status CheckLabels(const v1::LossSpec& loss, const Shape& output,
                         const v1::FeatureSummary& labels, bool some_are_masked) {
  const std::optional<LabelRange> range = RangeOfLabels(loss, output, labels, some_are_masked);
  if (!range) return absl::OkStatus();
  const bool is_sparse = loss.loss().has_sparse_categorical_crossentropy();
  if (is_sparse && labels.vocabulary_size() > output.back().size) {
    return BadInput("the label ", Quoted(loss.label()), " has ", labels.vocabulary_size(),
                    " classes, but ", DescribeOutput(loss, output), " has only ",
                    output.back().size);
  }
  if (is_sparse && labels.has_fraction()) {
    return BadCell(labels.fraction(), "a class is a whole number");
  }
  if (some_are_masked) return absl::OkStatus();
  if (labels.largest().value() > range->largest) return BadCell(labels.largest(), range->rule);
  if (labels.smallest().value() >= range->smallest) return absl::OkStatus();
  if (is_sparse) {
    return BadCell(labels.smallest(), range->rule + "; ignore_class names one that does not count");
  }
  const bool has_signs = loss.loss().has_binary_crossentropy() && labels.smallest().value() == -1;
  return BadCell(has_signs ? labels.not_a_sign() : labels.smallest(), range->rule);
}

}  // namespace gradmesh
