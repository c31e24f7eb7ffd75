#include "client/cli/scaffold/job_draft.h"

#include <algorithm>
#include <cmath>
#include <set>

#include "absl/strings/ascii.h"
#include "absl/strings/str_join.h"
#include "absl/strings/substitute.h"
#include "client/cli/scaffold/column_roles.h"
#include "common/base/box.h"
#include "common/base/status.h"
#include "common/base/text.h"
#include "common/job/reflection.h"
#include "nlohmann/json.hpp"
#include "re2/re2.h"

namespace gradmesh::cli {
namespace {

using nlohmann::json;

constexpr int64_t kFewestRowsToHoldOut = 100;
// A branch is one input's path to the hidden layer, and takes up to two layers. This limit keeps a
// draft within the most layers that a job may have.
constexpr size_t kMostBranches = 500;

// Returns `value` as inline YAML. A list of one becomes a scalar, as job files allow.
std::string Yaml(const json& value) {
  if (value.is_array() && value.size() != 1) {
    const auto append = [](std::string* out, const json& item) { *out += Yaml(item); };
    return absl::StrCat("[", absl::StrJoin(value, ", ", append), "]");
  }
  if (value.is_array()) return Yaml(value[0]);
  static const LazyRE2 plain = {R"([\pL_./][\pL\d_./-]*)"};
  const bool is_plain = value.is_string() && RE2::FullMatch(value.get<std::string>(), *plain) &&
                        absl::AsciiStrToLower(value.get<std::string>()) != "null";
  return is_plain ? value.get<std::string>() : value.dump();
}

// Images are shrunk so that the draft trains quickly on a CPU.
std::string ImageKind(const SurveyedColumn& column) {
  constexpr int64_t kLongestSide = 64;
  return absl::Substitute("image: {size: [$0, $1], color: $2, mean: 0.5, std: 0.5}",
                          std::min(column.height(), kLongestSide),
                          std::min(column.width(), kLongestSide),
                          column.has_color() ? "rgb" : "gray");
}

std::string AudioKind(const SurveyedColumn& column) {
  constexpr int kRate = 16'000;
  const int seconds = static_cast<int>(std::clamp(std::ceil(column.seconds()), 1.0, 10.0));
  return absl::Substitute("audio: {rate: $0, length: $1, log_mel: {bins: 40}}", kRate,
                          seconds * kRate);
}

// Writes a job whose model has a branch for each input, and then one hidden layer and the output.
class JobDrafter {
 public:
  JobDrafter(v1::DataSpec data, const v1::DataSurvey& training, const v1::DataSurvey& all_files)
      : data_(std::move(data)), survey_(training), all_files_(all_files), rows_(training.rows()) {}

  absl::StatusOr<std::string> Write(const std::string& name, const std::string& task) {
    const SurveyedColumn& label = survey_.columns(0);
    label_ = NewName(label.name());
    for (int i = 1; i < survey_.columns_size(); ++i) {
      AddColumn(survey_.columns(i), all_files_.columns(i));
    }
    AddNumbers();
    if (branches_.empty()) {
      return BadInput("no column besides the label is usable as an input; ",
                      absl::StrJoin(left_out_, "; "));
    }
    GM_RETURN_IF_ERROR(AddLabel(label, HoldsClasses(label, task)));
    // The job states the decimal mark, since a small file to predict from may not reveal it.
    if (all_files_.has_decimal_commas()) data_.set_decimal(",");
    const bool holds_out = data_.eval().empty() && !data_.has_eval_fraction();
    if (holds_out && rows_ >= kFewestRowsToHoldOut) data_.set_eval_fraction(0.1);
    return absl::StrCat("# Predicts ", Quoted(label.name()), " from ", Counted(rows_, "row"),
                        ". Each choice here is a guess that you can change.\n",
                        "name: ", Yaml(name), "\ndata:\n", DataOptions(), "  features:\n",
                        features_, "model:\n  layers:\n", layers_, loss_, Training());
  }

 private:
  // Returns a name like `stem` that is valid for a feature or a layer, and not yet used by either.
  std::string NewName(std::string stem) {
    static const LazyRE2 punctuation = {R"([^\pL\d_]+)"};
    RE2::GlobalReplace(&stem, *punctuation, "_");
    std::string name = stem;
    for (int number = 2; !names_.insert(name).second; ++number) {
      name = absl::StrCat(stem, "_", number);
    }
    return name;
  }

  void AddFeature(const std::string& name, std::string_view kind, const std::string& column,
                  std::string_view comment) {
    absl::StrAppend(&features_, "    ", Yaml(name), ": {", kind,
                    name == column ? "" : ", column: " + Yaml(column), "}  # ", comment, "\n");
  }

  // Appends a layer, and returns its name. With no `inputs`, it reads the layer before it.
  std::string AddLayer(const std::string& name, const std::vector<std::string>& inputs,
                       std::string_view kind) {
    absl::StrAppend(&layers_, "    - {name: ", Yaml(name),
                    inputs.empty() ? "" : ", inputs: " + Yaml(inputs), ", ", kind, "}\n");
    return name;
  }

  void AddColumn(const SurveyedColumn& column, const SurveyedColumn& in_all_files) {
    Role role = RoleOf(column, rows_);
    if (role.kind == Role::kNumber || role.kind == Role::kNumberAndCategory) {
      numbers_.push_back(column.name());
      lacks_numbers_ |= in_all_files.numbers() < all_files_.rows();
      if (role.kind == Role::kNumber || branches_.size() >= kMostBranches) return;
    }
    if (branches_.size() >= kMostBranches) role = {Role::kLeftOut, "there are too many columns"};
    if (role.kind == Role::kLeftOut) {
      left_out_.push_back(absl::StrCat(Quoted(column.name()), " is left out: ", role.reason));
      absl::StrAppend(&features_, "    # ", left_out_.back(), ".\n");
      return;
    }
    const std::string name = NewName(column.name());
    const auto read = [&](std::string_view kind, std::string_view layer) {
      AddFeature(name, kind, column.name(), role.reason);
      return AddLayer(NewName(name + "_in"), {name}, layer);
    };
    const auto then = [&](const std::string& /*before*/, std::string_view layer) {
      return AddLayer(NewName(name + "_out"), {}, layer);
    };
    constexpr std::string_view kMean = "global_average_pooling1d: {}";
    switch (role.kind) {
      case Role::kText:
        return branches_.push_back(
            then(read("text: {min_count: 2, max_size: 100000, max_length: 500}",
                      "embedding: {output_dim: 64, mask_zero: true}"),
                 kMean));
      case Role::kCategories:
        return branches_.push_back(
            then(read("category: {min_count: 2}", "embedding: {output_dim: 32, mask_zero: true}"),
                 kMean));
      case Role::kSeries:
        return branches_.push_back(then(
            read("number: {scale: standard, missing: mean}", "reshape: {target_shape: [-1, 1]}"),
            "gru: {units: 32}"));
      case Role::kVector:
        return branches_.push_back(read("number: {scale: standard, missing: mean}", "flatten: {}"));
      case Role::kImage:
        AddFeature(name, ImageKind(column), column.name(), role.reason);
        return AddConvolutions(name, "2d", "flatten: {}");
      case Role::kAudio:
        AddFeature(name, AudioKind(column), column.name(), role.reason);
        return AddConvolutions(name, "1d", "global_max_pooling1d: {}");
      case Role::kSparse:
        return branches_.push_back(
            read(in_all_files.counts_from_zero() ? "sparse: {first_index: 0}" : "sparse: {}",
                 "dense: {units: 32, activation: relu}"));
      default:
        // With min_count: 2, values that occur once train the embedding that unseen values get.
        return branches_.push_back(read("category: {min_count: 2}", "embedding: {output_dim: 8}"));
    }
  }

  // Adds a branch of three convolutions, each of which halves the size, and then `last`.
  void AddConvolutions(const std::string& feature, std::string_view axes, std::string_view last) {
    std::vector<std::string> inputs = {feature};
    for (const int filters : {16, 32, 64}) {
      AddLayer(
          NewName(feature + "_conv"), std::exchange(inputs, {}),
          absl::Substitute("conv$0: {filters: $1, kernel_size: 3, padding: same, activation: relu}",
                           axes, filters));
      AddLayer(NewName(feature + "_pool"), {},
               absl::Substitute("max_pooling$0: {padding: same}", axes));
    }
    branches_.push_back(AddLayer(NewName(feature + "_out"), {}, last));
  }

  void AddNumbers() {
    if (numbers_.empty()) return;
    branches_.push_back(NewName("numbers"));
    absl::StrAppend(&features_, "    ", branches_.back(), ":\n      number: {scale: standard",
                    lacks_numbers_ ? ", missing: mean" : "", "}\n      columns: ", Yaml(numbers_),
                    "\n");
  }

  absl::Status AddLabel(const SurveyedColumn& label, bool has_classes) {
    const bool is_numeric = IsNumeric(label);
    const auto labelled = [&](const SurveyedColumn& column) {
      return column.numbers() + (is_numeric ? 0 : column.texts());
    };
    const int64_t given = labelled(label);
    const int64_t values = DistinctValues(label);
    const std::string name = "the label " + Quoted(label.name());
    if (given + label.missing() + (is_numeric ? label.texts() : 0) < rows_) {
      return BadInput(name, " holds lists or objects; for those, write the job by hand");
    }
    if (values < 2) {
      return BadInput(name, " has ", Counted(values, "value"), ", so there is nothing to learn");
    }
    if (!has_classes && !is_numeric) {
      return BadInput(name, " cannot be used for regression, because it holds text such as ",
                      Quoted(label.distinct_texts(0)));
    }
    if (has_classes && rows_ >= kFewestRowsToHoldOut && 2 * values > given) {
      return BadInput(name, " has ", Counted(values, "value"), " in ", Counted(given, "row"),
                      ", such as ", label.texts() > 0 ? Quoted(label.distinct_texts(0)) : "numbers",
                      ", which are too many to be classes");
    }
    unlabelled_ = all_files_.rows() - labelled(all_files_.columns(0));
    if (unlabelled_ > 0) data_.set_max_bad_rows(data_.max_bad_rows() + unlabelled_);

    const bool joins = branches_.size() > 1;
    if (joins) AddLayer(NewName("joined"), branches_, "concatenate: {}");
    AddLayer(NewName("hidden"), joins ? std::vector<std::string>() : branches_,
             "dense: {units: 64, activation: relu}");
    std::string_view loss = "mse, metrics: [rmse, mae]";
    if (!has_classes) {
      AddFeature(label_, "number: {scale: standard}", label.name(),
                 "a regression target; predictions and metrics are in its own units");
      AddLayer(label_, {}, "dense: {units: 1}");
    } else {
      AddFeature(label_, "label: {}", label.name(), absl::StrCat(values, " classes"));
      AddLayer(label_, {},
               values == 2 ? "dense: {units: 1, activation: sigmoid}"
                           : absl::StrCat("dense: {units: ", values, ", activation: softmax}"));
      loss = values == 2 ? "binary_crossentropy, metrics: [accuracy, auc]"
                         : "sparse_categorical_crossentropy, metrics: [accuracy]";
    }
    loss_ =
        absl::Substitute("losses:\n  - {output: $0, label: $0, loss: $1}\n", Yaml(label_), loss);
    return absl::OkStatus();
  }

  std::string DataOptions() const {
    const json options = json::parse(ToJson(data_));
    std::string text;
    for (const std::string& key : FieldNames(*v1::DataSpec::descriptor())) {
      if (!options.contains(key) || options[key].empty()) continue;
      absl::StrAppend(&text, "  ", key, ": ", Yaml(options[key]));
      if (key == "eval_fraction") {
        text += "  # the share of the rows that is held out for evaluation";
      }
      if (key == "max_bad_rows" && unlabelled_ > 0) {
        absl::StrAppend(&text, "  # for ", Counted(unlabelled_, "row"), " with no label");
      }
      text += '\n';
    }
    return text;
  }

  std::string Training() const {
    const int64_t batch = rows_ < 2'000 ? 16 : rows_ < 50'000 ? 64 : rows_ < 2'000'000 ? 256 : 1024;
    const int64_t epochs = std::clamp<int64_t>(20'000 / CeilDiv(rows_, batch), 2, 100);
    const bool evaluates = !data_.eval().empty() || data_.has_eval_fraction();
    return absl::StrCat(
        "optimizer:\n  adam: {learning_rate: 0.003}\n",
        "  sparse_updates: lazy  # a step updates only the embedding rows that its batch uses\n",
        "train:\n  batch_size: ", batch, "\n  epochs: ", epochs, "\n",
        evaluates ? "  early_stopping: {patience: 3, restore_best: true}  # monitors the "
                    "evaluation loss\n"
                  : "");
  }

  v1::DataSpec data_;
  const v1::DataSurvey& survey_;  // This survey covers only the training files.
  const v1::DataSurvey& all_files_;
  const int64_t rows_;
  std::set<std::string> names_;
  std::string label_;
  int64_t unlabelled_ = 0;

  std::vector<std::string> left_out_;
  std::vector<std::string> numbers_;
  bool lacks_numbers_ = false;
  // The names of the layers and features that the hidden layer reads.
  std::vector<std::string> branches_;
  std::string features_;
  std::string layers_;
  std::string loss_;
};

}  // namespace

absl::StatusOr<std::string> DraftJob(const std::string& name, v1::DataSpec data,
                                     const v1::DataSurvey& training,
                                     const v1::DataSurvey& all_files, const std::string& task) {
  if (training.rows() == 0) return BadInput("no rows in ", absl::StrJoin(data.train(), ", "));
  if (training.columns_size() != all_files.columns_size()) {
    return BadInput("a file changed while it was being read; wait until it is complete");
  }
  return JobDrafter(std::move(data), training, all_files).Write(name, task);
}

}  // namespace gradmesh::cli
