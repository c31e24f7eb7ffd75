#include "common/checkpoint/model_config.h"

#include <algorithm>

#include "absl/strings/str_cat.h"
#include "common/compiler/frontend/keyed_axes.h"
#include "common/job/class_key.h"
#include "nlohmann/json.hpp"

namespace gradmesh::checkpoint {
namespace {

constexpr const char* kConfigFile = "config.json";
// Writing JSON recurses, so a deeper file is not taken for a config.
constexpr int kDeepestConfig = 100;
constexpr int64_t kMostUnnamedClasses = 1 << 24;

// Returns the attached config of transformers, or null if there is none.
nlohmann::json ConfigAmong(const Description& attachments) {
  const auto file = attachments.find(kConfigFile);
  if (file == attachments.end()) return nullptr;
  int deepest = 0;
  const auto note_depth = [&](int depth, nlohmann::json::parse_event_t, nlohmann::json&) {
    return (deepest = std::max(deepest, depth)) <= kDeepestConfig;
  };
  nlohmann::json config =
      nlohmann::json::parse(file->second, note_depth, /*allow_exceptions=*/false);
  const bool is_config = config.contains("model_type") || config.contains("id2label");
  return is_config && deepest <= kDeepestConfig ? config : nullptr;
}

// The name that transformers gives to a class that has none.
std::string PlaceholderName(int64_t number) { return absl::StrCat("LABEL_", number); }

std::vector<std::string> NamesInConfig(const nlohmann::json& config) {
  if (config.is_null()) return {};
  const nlohmann::json given = config.value("id2label", nlohmann::json());
  const nlohmann::json stated = config.value("num_labels", nlohmann::json());
  // A saved config leaves out the default, which is two classes with no names.
  int64_t count =
      stated.is_number_unsigned() && stated <= kMostUnnamedClasses ? stated.get<int>() : 2;
  if (given.is_object()) count = std::ssize(given);
  std::vector<std::string> names;
  for (int64_t number = 0; number < count; ++number) {
    const auto name = given.find(absl::StrCat(number));
    const bool has_name = name != given.end() && name->is_string();
    names.push_back(has_name ? name->get<std::string>() : PlaceholderName(number));
  }
  return names;
}

}  // namespace

std::vector<std::string> ClassNamesInConfig(const Description& attachments) {
  return NamesInConfig(ConfigAmong(attachments));
}

void NameClassesInConfig(const v1::JobSpec& spec, const v1::DataSummary& data,
                         const v1::Program& program, Description& attachments) {
  nlohmann::json config = ConfigAmong(attachments);
  const std::vector<std::string> before = NamesInConfig(config);
  if (before.empty()) return;
  const std::vector<Head> heads = FindHeads(spec, program.graph());
  const auto head = std::ranges::find_if(heads, [&](const Head& each) {
    const auto label = data.features().find(each.label);
    return each.classes == std::ssize(before) && label != data.features().end() &&
           !label->second.classes().empty() && spec.data().features().at(each.label).has_label();
  });
  if (head == heads.end()) return;
  const auto& classes = data.features().at(head->label).classes();
  // Labels that are the numbers of the classes bring no names of their own.
  bool are_numbers = true;
  for (int i = 0; i < classes.size(); ++i) are_numbers &= ClassKey(classes[i]) == absl::StrCat(i);
  config["id2label"] = config["label2id"] = nlohmann::json::object();
  for (int i = 0; i < std::ssize(before); ++i) {
    std::string name = i < classes.size() ? classes[i] : PlaceholderName(i);
    const bool is_numeral = before[i].find_first_not_of("0123456789") == std::string::npos;
    if (are_numbers && before[i] != PlaceholderName(i) && !is_numeral) name = before[i];
    config["id2label"][absl::StrCat(i)] = name;
    config["label2id"].emplace(name, i);
  }
  attachments[kConfigFile] = config.dump(2) + "\n";
}

}  // namespace gradmesh::checkpoint
