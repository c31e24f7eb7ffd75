#include "common/job/job_file.h"

#include <filesystem>

#include "absl/strings/numbers.h"
#include "absl/strings/str_split.h"
#include "common/base/status.h"
#include "common/base/text.h"
#include "common/job/reflection.h"
#include "common/job/yaml_reader.h"
#include "common/storage/file_system.h"
#include "re2/re2.h"

namespace gradmesh {
namespace {

using google::protobuf::FieldDescriptor;
using google::protobuf::Message;

constexpr int64_t kLargestFile = 1'000'000;

// What a dotted path points at: a field of `message`, or with no `field` the message itself.
struct Target {
  Message* message;
  const FieldDescriptor* field = nullptr;
  std::string path;
};

// Items are picked by position or by name. A map gains the entry that it lacks.
absl::StatusOr<Target> EnterItem(const Target& list, const std::string& key) {
  const auto& access = *list.message->GetReflection();
  const auto& type = *list.field->message_type();
  const int count = access.FieldSize(*list.message, list.field);
  const FieldDescriptor* name =
      list.field->is_map() ? type.map_key() : type.FindFieldByName("name");
  const auto item = [&](int i) {
    return access.MutableRepeatedMessage(list.message, list.field, i);
  };

  int index = 0;
  while (index < count &&
         !(name && item(index)->GetReflection()->GetString(*item(index), name) == key)) {
    ++index;
  }
  if (list.field->is_map()) {
    if (index == count) {
      GM_RETURN_IF_ERROR(SetScalar(*access.AddMessage(list.message, list.field), *name, key));
    }
    return Target{item(index)->GetReflection()->MutableMessage(item(index), type.map_value()),
                  nullptr, ChildPath(list.path, key)};
  }
  if (index == count && !(absl::SimpleAtoi(key, &index) && index >= 0 && index < count)) {
    return BadInput(list.path, " has no item ", Quoted(key), "; it has ", Counted(count, "item"),
                    ", numbered from 0");
  }
  return Target{item(index), nullptr, ItemPath(list.path, index)};
}

absl::StatusOr<Target> Enter(Target target, const std::string& key) {
  if (target.field != nullptr) {
    const auto* type = target.field->message_type();
    if (type == nullptr ||
        (target.field->is_map() && type->map_value()->message_type() == nullptr)) {
      return BadInput(target.path, " has no part ", Quoted(key), "; set it as a whole");
    }
    if (target.field->is_repeated()) return EnterItem(target, key);
    target.message = target.message->GetReflection()->MutableMessage(target.message, target.field);
  }
  GM_ASSIGN_OR_RETURN(const FieldDescriptor* field, YamlReader::FindField(*target.message, key));
  return Target{target.message, field, ChildPath(target.path, key)};
}

// yaml-cpp does not take a lone "\r" for a line end, and refuses a blank line that has a tab. It
// decodes UTF-16 itself, so such text must stay as it is.
std::string WithPlainLineEnds(std::string text) {
  static const LazyRE2 line_end = {"\r{0,2}\n|\r", RE2::Latin1};
  static const LazyRE2 blank_with_tab = {"(?m)^ *\t[ \t]*$", RE2::Latin1};
  if (text.find('\0') != std::string::npos) return text;
  RE2::GlobalReplace(&text, *line_end, "\n");
  RE2::GlobalReplace(&text, *blank_with_tab, "");
  return text;
}

}  // namespace

absl::StatusOr<JobFile> JobFile::Load(const std::string& path) {
  GM_ASSIGN_OR_RETURN(const std::string text,
                      AsBadInput(ReadFile(AnyFileSystem(), path, kLargestFile)));
  return Parse(text, path);
}

absl::StatusOr<JobFile> JobFile::Parse(
    const std::string& text, const std::string& path,
    std::optional<std::map<std::string, std::string>> variables) {
  if (std::ssize(text) > kLargestFile) {
    return BadInput(path, ": a job file has at most ", FormatBytes(kLargestFile));
  }
  JobFile file(path);
  YamlReader reader({.name = path,
                     .directory = std::filesystem::path(path).parent_path(),
                     .variables = std::move(variables)},
                    file.places_);
  GM_ASSIGN_OR_RETURN(const YAML::Node root, reader.Parse(WithPlainLineEnds(text)));
  if (!root.IsMap()) {
    return BadInput(path,
                    ": this is not a job; a job is a YAML mapping with the keys data, model, ",
                    "losses and optimizer");
  }
  GM_RETURN_IF_ERROR(file.Locate(reader.ReadMessage(root, file.spec_, "")));
  return file;
}

absl::Status JobFile::Set(std::string_view dotted_path, const std::string& yaml,
                          std::string_view origin) {
  Target target = {&spec_};
  for (const std::string_view key :
       absl::StrSplit(dotted_path, absl::ByAnyChar(".[]"), absl::SkipEmpty())) {
    absl::StatusOr<Target> inner = Enter(target, std::string(key));
    GM_RETURN_IF_ERROR(Annotate(origin, inner.status()));
    target = *std::move(inner);
    places_.try_emplace(target.path, origin);
  }
  if (target.path.empty()) return BadInput(origin, ": expected a path, such as train.epochs");

  std::erase_if(places_, [&](const auto& place) {
    return place.first.starts_with(target.path + ".") || place.first.starts_with(target.path + "[");
  });
  places_[target.path] = origin;
  YamlReader reader({.name = std::string(origin), .has_lines = false}, places_);
  GM_ASSIGN_OR_RETURN(const YAML::Node value, reader.Parse(yaml));
  if (target.field == nullptr) {
    target.message->Clear();
    return Locate(reader.ReadMessage(value, *target.message, target.path));
  }
  target.message->GetReflection()->ClearField(target.message, target.field);
  return Locate(reader.ReadField(value, *target.message, *target.field, target.path));
}

absl::Status JobFile::Locate(const absl::Status& status) const {
  const std::string field = FieldOf(status);
  if (field.empty()) return status;
  std::string known = field;
  while (!places_.contains(known)) {
    const size_t cut = known.find_last_of(".[");
    known.resize(cut == std::string::npos ? 0 : cut);
  }
  return {status.code(), absl::StrCat(places_.at(known), ": ", field, ": ", status.message())};
}

}  // namespace gradmesh
