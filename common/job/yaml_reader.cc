#include "common/job/yaml_reader.h"

#include <cstdlib>
#include <sstream>

#include "absl/strings/numbers.h"
#include "absl/strings/str_join.h"
#include "common/base/status.h"
#include "common/base/text.h"
#include "common/job/reflection.h"
#include "common/storage/paths.h"
#include "re2/re2.h"
#include "yaml-cpp/eventhandler.h"

namespace gradmesh {
namespace {

using google::protobuf::FieldDescriptor;
using google::protobuf::Message;

// Values are limited because YAML aliases let a short file expand without bound.
constexpr int kMostValues = 200'000;
constexpr size_t kBytesOfValue = 100;  // Longer text counts as several.
constexpr size_t kLongestFieldPath = 1000;

struct DocumentStarts : YAML::EventHandler {
  using Mark = YAML::Mark;
  using Anchor = YAML::anchor_t;
  using Style = YAML::EmitterStyle::value;

  void OnDocumentStart(const Mark& mark) override { marks.push_back(mark); }
  void OnDocumentEnd() override {}
  void OnNull(const Mark&, Anchor) override {}
  void OnAlias(const Mark&, Anchor) override {}
  void OnScalar(const Mark&, const std::string&, Anchor, const std::string&) override {}
  void OnSequenceStart(const Mark&, const std::string&, Anchor, Style) override {}
  void OnSequenceEnd() override {}
  void OnMapStart(const Mark&, const std::string&, Anchor, Style) override {}
  void OnMapEnd() override {}

  std::vector<Mark> marks;
};

std::string Describe(const YAML::Node& node) {
  if (node.IsScalar()) return Quoted(node.Scalar());
  return node.IsSequence() ? "a list" : node.IsMap() ? "a mapping" : "nothing";
}

absl::Status NotAMapping(const Message& message, std::string_view found) {
  const std::vector<std::string> keys = FieldNames(*message.GetDescriptor());
  if (keys.empty()) return BadInput("this takes no options, so write {}; found ", found);
  return BadInput("expected a mapping with the keys ", absl::StrJoin(keys, ", "), "; found ",
                  found);
}

}  // namespace

absl::StatusOr<YAML::Node> YamlReader::Parse(const std::string& text) const {
  try {
    // This looks for a second document without YAML::LoadAll, which never gets past a stray comma.
    std::istringstream stream(text);
    YAML::Parser parser(stream);
    DocumentStarts starts;
    while (starts.marks.size() < 2 && parser.HandleNextDocument(starts)) {
    }
    if (starts.marks.size() > 1) {
      return BadInput(PlaceOf(starts.marks[1]),
                      ": the YAML ends before this point, but more follows; ",
                      "remove the rest, or quote it if it is text");
    }
    return YAML::Load(text);
  } catch (const YAML::Exception& error) {
    return BadInput(
        PlaceOf(error.mark), ": this is not valid YAML (", error.msg,
        "); check the brackets, quotes and indentation (spaces, not tabs) here and just before");
  }
}

absl::StatusOr<const FieldDescriptor*> YamlReader::FindField(const Message& message,
                                                             const std::string& key) {
  const auto& type = *message.GetDescriptor();
  if (const FieldDescriptor* field = type.FindFieldByName(key)) return field;
  if (type.field_count() == 0) return NotAMapping(message, Quoted(key));
  return BadInput("unknown key ", Quoted(key), "; ", Suggest(key, FieldNames(type)));
}

absl::Status YamlReader::ReadMessage(const YAML::Node& node, Message& message,
                                     const std::string& path) {
  if (node.IsNull()) return absl::OkStatus();
  if (node.IsScalar()) return AtField(path, ReadBareName(node.Scalar(), message, path));
  if (!node.IsMap()) return AtField(path, NotAMapping(message, Describe(node)));
  for (const auto& entry : node) {
    GM_ASSIGN_OR_RETURN(const std::string child, EnterKey(entry.first, path));
    const absl::StatusOr<const FieldDescriptor*> field = FindField(message, entry.first.Scalar());
    GM_RETURN_IF_ERROR(AtField(child, field.status()));
    if (const auto* oneof = (*field)->real_containing_oneof()) {
      if (const auto* other = message.GetReflection()->GetOneofFieldDescriptor(message, oneof)) {
        return BadField(child, "found both \"", other->name(), "\" and \"", (*field)->name(),
                        "\"; keep one of them");
      }
    }
    if (entry.second.IsNull() && (*field)->message_type() == nullptr) {
      const std::string& bare = RuleOf(**field).when_bare();
      if (bare.empty()) return BadField(child, "this key has no value; give one, or leave it out");
      GM_RETURN_IF_ERROR(SetScalar(message, **field, bare));
    }
    GM_RETURN_IF_ERROR(ReadField(entry.second, message, **field, child));
  }
  return absl::OkStatus();
}

absl::Status YamlReader::ReadField(const YAML::Node& node, Message& message,
                                   const FieldDescriptor& field, const std::string& path) {
  // `number:` chooses a kind; otherwise, no value leaves the field unset.
  const bool is_kind = field.real_containing_oneof() && field.message_type();
  if (node.IsNull() && !is_kind) return absl::OkStatus();
  if (field.is_map()) return ReadMap(node, message, field, path);
  if (!field.is_repeated()) return ReadValue(node, message, field, path);
  if (!node.IsSequence()) return ReadValue(node, message, field, ItemPath(path, 0));
  int index = 0;
  for (const YAML::Node& item : node) {
    const std::string item_path = ItemPath(path, index++);
    places_[item_path] = PlaceOf(item.Mark());
    GM_RETURN_IF_ERROR(ReadValue(item, message, field, item_path));
  }
  return absl::OkStatus();
}

std::string YamlReader::PlaceOf(const YAML::Mark& mark) const {
  if (!source_.has_lines || mark.is_null()) return source_.name;
  return absl::StrCat(source_.name, ":", mark.line + 1);
}

absl::Status YamlReader::ReadBareName(const std::string& name, Message& message,
                                      const std::string& path) {
  const auto& type = *message.GetDescriptor();
  std::vector<std::string> choices;
  for (int i = 0; i < type.field_count(); ++i) {
    const FieldDescriptor& field = *type.field(i);
    const std::string& value = RuleOf(field).when_bare();
    const bool is_kind = field.real_containing_oneof() && field.message_type();
    if (!is_kind && value.empty()) continue;
    if (field.name() == name) {
      return is_kind ? ReadValue(YAML::Node(), message, field, ChildPath(path, name))
                     : SetScalar(message, field, value);
    }
    choices.emplace_back(field.name());
  }
  if (choices.empty()) return NotAMapping(message, Quoted(name));
  return BadInput("unknown name ", Quoted(name), "; ", Suggest(name, choices));
}

absl::Status YamlReader::ReadMap(const YAML::Node& node, Message& message,
                                 const FieldDescriptor& field, const std::string& path) {
  if (!node.IsMap()) {
    return BadField(path, "expected a mapping of names, but found ", Describe(node));
  }
  for (const auto& item : node) {
    GM_ASSIGN_OR_RETURN(const std::string child, EnterKey(item.first, path));
    const std::string& other = RuleOf(field).other_keys_in();
    int64_t number = 0;
    const bool is_other = !other.empty() && !(absl::SimpleAtoi(item.first.Scalar(), &number) &&
                                              absl::StrCat(number) == item.first.Scalar());
    Message& entry = *message.GetReflection()->AddMessage(
        &message, is_other ? message.GetDescriptor()->FindFieldByName(other) : &field);
    GM_RETURN_IF_ERROR(ReadValue(item.first, entry, *entry.GetDescriptor()->map_key(), child));
    GM_RETURN_IF_ERROR(ReadValue(item.second, entry, *entry.GetDescriptor()->map_value(), child));
  }
  return absl::OkStatus();
}

absl::Status YamlReader::ReadValue(const YAML::Node& node, Message& message,
                                   const FieldDescriptor& field, const std::string& path) {
  values_read_ += static_cast<int>(1 + node.Scalar().size() / kBytesOfValue);
  if (values_read_ > kMostValues || path.size() > kLongestFieldPath) {
    return BadInput(PlaceOf(node.Mark()), ": the job is too large: the limits are ",
                    FormatCount(kMostValues), " values, and ", FormatCount(kLongestFieldPath),
                    " characters for the keys that lead to one");
  }
  const auto& access = *message.GetReflection();
  if (field.message_type() != nullptr) {
    return ReadMessage(node,
                       field.is_repeated() ? *access.AddMessage(&message, &field)
                                           : *access.MutableMessage(&message, &field),
                       path);
  }
  if (!node.IsScalar()) return BadField(path, "expected one value, but found ", Describe(node));
  const absl::StatusOr<std::string> text =
      RuleOf(field).path() ? ResolvePath(node.Scalar()) : node.Scalar();
  return AtField(path, text.ok() ? SetScalar(message, field, *text) : text.status());
}

absl::StatusOr<std::string> YamlReader::EnterKey(const YAML::Node& key, const std::string& parent) {
  if (!key.IsScalar()) return BadField(parent, "expected a name as key, but found ", Describe(key));
  std::string path = ChildPath(parent, key.Scalar());
  const auto [known, is_new] = places_.try_emplace(path, PlaceOf(key.Mark()));
  if (is_new) return path;
  const std::string first = std::exchange(known->second, PlaceOf(key.Mark()));
  return BadField(path, "this key is already given at ", first, "; keep one of them");
}

absl::StatusOr<std::string> YamlReader::ResolvePath(const std::string& written) const {
  static const LazyRE2 variable = {R"(\$\{(\w+)(:-([^}]*))?\}(.*))"};
  if (written.empty()) return BadInput("expected a path, but found \"\"");
  GM_RETURN_IF_ERROR(CheckPath(written));
  std::filesystem::path path = IsUrl(written) ? written : (source_.directory / written).string();
  if (std::string name, has_fallback, fallback, rest;
      RE2::FullMatch(written, *variable, &name, &has_fallback, &fallback, &rest)) {
    if (RE2::FullMatch(name,
                       "AWS_(ACCESS_KEY_ID|SECRET_ACCESS_KEY|SESSION_TOKEN)|GRADMESH_TOKEN")) {
      return BadInput(
          "the variable ", name,
          " holds a credential, which a path would show in logs and models; use another variable");
    }
    const char* value = nullptr;
    if (!source_.variables) {
      value = std::getenv(name.c_str());
    } else if (const auto given = source_.variables->find(name);
               given != source_.variables->end()) {
      value = given->second.c_str();
      GM_RETURN_IF_ERROR(CheckPath(value));
      if (*value != '\0' && !IsAbsolute(value)) {
        return BadInput("the variable ", name, " must be an absolute path");
      }
    }
    if (value != nullptr && *value != '\0') {
      GM_RETURN_IF_ERROR(CheckPath(value + rest));
      path = value + rest;
    } else if (!has_fallback.empty()) {
      GM_RETURN_IF_ERROR(CheckPath(fallback + rest));
      path = IsUrl(fallback) ? fallback + rest : (source_.directory / (fallback + rest)).string();
    } else {
      return BadInput("the environment variable ", name, " is not set; set it, or write ${", name,
                      ":-FOLDER}");
    }
  }
  if (IsUrl(path.string())) return NormalPath(path.string());
  // With variables given, the text is from another host, so this host's links do not apply.
  if (source_.variables) return path;
  // Links are followed before ".." is dropped, as the operating system would do.
  std::error_code error;
  path = std::filesystem::absolute(path, error);
  const std::filesystem::path folder = std::filesystem::weakly_canonical(path.parent_path(), error);
  return error ? path : folder / path.filename();
}

}  // namespace gradmesh
