#include "common/job/rules.h"

#include <algorithm>
#include <cmath>

#include "absl/log/check.h"
#include "absl/strings/str_join.h"
#include "absl/strings/str_split.h"
#include "common/base/status.h"
#include "common/base/text.h"
#include "common/job/reflection.h"
#include "common/storage/paths.h"
#include "google/protobuf/text_format.h"
#include "re2/re2.h"

namespace gradmesh {
namespace {

using google::protobuf::FieldDescriptor;
using google::protobuf::Message;
using google::protobuf::Reflection;

absl::Status CheckNumber(const v1::Rule& rule, double value) {
  const auto refuse = [&](std::string_view relation, double limit) {
    return BadInput("found ", FormatNumber(value), ", but it must be ", relation, " ",
                    FormatNumber(limit));
  };
  if (!std::isfinite(value)) return BadInput("found ", value, ", but it must be finite");
  if (rule.has_at_least() && value < rule.at_least()) return refuse("at least", rule.at_least());
  if (rule.has_above() && value <= rule.above()) return refuse("above", rule.above());
  if (rule.has_at_most() && value > rule.at_most()) return refuse("at most", rule.at_most());
  if (rule.has_below() && value >= rule.below()) return refuse("below", rule.below());
  return absl::OkStatus();
}

absl::Status CheckText(const v1::Rule& rule, const std::string& value) {
  if (!rule.one_of().empty()) {
    const std::vector<std::string> choices = absl::StrSplit(rule.one_of(), ' ');
    if (std::ranges::count(choices, value) == 0) {
      return BadInput("unknown value ", Quoted(value), "; ", Suggest(value, choices));
    }
  }
  if (rule.path()) GM_RETURN_IF_ERROR(CheckPath(value));
  if (rule.path() && !IsAbsolute(value)) {
    return BadInput("found ", Quoted(value), ", but it must be an absolute path");
  }
  if (rule.path() && value.find('\0') != std::string::npos) {
    return BadInput("found ", Quoted(value), ", but a path cannot hold the character 0");
  }
  if (rule.regex()) {
    if (const RE2 regex(value, RE2::Quiet); !regex.ok()) {
      return BadInput(Quoted(value), " is not a regular expression (", regex.error(),
                      "); to match any text, write .*");
    }
  }
  return absl::OkStatus();
}

// `index` is -1 for a field that is not repeated.
absl::Status CheckScalar(const Message& message, const FieldDescriptor& field, int index) {
  const Reflection& access = *message.GetReflection();
  const v1::Rule& rule = RuleOf(field);
  switch (field.cpp_type()) {
    case FieldDescriptor::CPPTYPE_INT32:
      return CheckNumber(rule, index < 0 ? access.GetInt32(message, &field)
                                         : access.GetRepeatedInt32(message, &field, index));
    case FieldDescriptor::CPPTYPE_INT64:
      return CheckNumber(rule, index < 0 ? access.GetInt64(message, &field)
                                         : access.GetRepeatedInt64(message, &field, index));
    case FieldDescriptor::CPPTYPE_DOUBLE:
      return CheckNumber(rule, index < 0 ? access.GetDouble(message, &field)
                                         : access.GetRepeatedDouble(message, &field, index));
    case FieldDescriptor::CPPTYPE_STRING:
      return CheckText(rule, index < 0 ? access.GetString(message, &field)
                                       : access.GetRepeatedString(message, &field, index));
    default:
      return absl::OkStatus();
  }
}

void SetDefault(Message& message, const FieldDescriptor& field) {
  const std::string& text = RuleOf(field).or_else();
  if (field.message_type() == nullptr) {
    CHECK_OK(SetScalar(message, field, text));
  } else {
    CHECK(google::protobuf::TextFormat::ParseFromString(
        text, message.GetReflection()->MutableMessage(&message, &field)));
  }
}

absl::Status Apply(Message& message, const std::string& path);

absl::Status ApplyToItem(Message& message, const FieldDescriptor& field, int index,
                         const std::string& list_path) {
  const std::string path = ItemPath(list_path, index);
  if (field.message_type() == nullptr) return AtField(path, CheckScalar(message, field, index));
  Message& item = *message.GetReflection()->MutableRepeatedMessage(&message, &field, index);
  if (!field.is_map() || item.GetDescriptor()->map_value()->message_type() == nullptr) {
    return Apply(item, path);
  }
  const Reflection& entry = *item.GetReflection();
  return Apply(*entry.MutableMessage(&item, item.GetDescriptor()->map_value()),
               ChildPath(list_path, entry.GetString(item, item.GetDescriptor()->map_key())));
}

absl::Status ApplyToField(Message& message, const FieldDescriptor& field,
                          const std::string& parent) {
  const Reflection& access = *message.GetReflection();
  const v1::Rule& rule = RuleOf(field);
  const std::string path = ChildPath(parent, field.name());
  const bool given = field.is_repeated() ? access.FieldSize(message, &field) > 0
                                         : access.HasField(message, &field);
  if (!given) {
    if (rule.required()) return BadField(path, "this key is needed, but it is missing or empty");
    if (!rule.has_or_else()) return absl::OkStatus();
    SetDefault(message, field);
  }
  if (field.is_repeated()) {
    for (int i = 0; i < access.FieldSize(message, &field); ++i) {
      GM_RETURN_IF_ERROR(ApplyToItem(message, field, i, path));
    }
    return absl::OkStatus();
  }
  if (field.message_type() != nullptr) return Apply(*access.MutableMessage(&message, &field), path);
  return AtField(path, CheckScalar(message, field, -1));
}

absl::Status Apply(Message& message, const std::string& path) {
  const auto& type = *message.GetDescriptor();
  if (const auto& unknown = message.GetReflection()->GetUnknownFields(message); !unknown.empty()) {
    return BadField(path, "this gradmesh does not know field number ", unknown.field(0).number(),
                    " of ", type.name(), "; use a newer one");
  }
  if (const auto* kind = type.FindOneofByName("kind"); kind && KindName(message).empty()) {
    return BadField(path, "one of these keys is needed: ", absl::StrJoin(FieldNames(*kind), ", "));
  }
  for (int i = 0; i < type.field_count(); ++i) {
    GM_RETURN_IF_ERROR(ApplyToField(message, *type.field(i), path));
  }
  return absl::OkStatus();
}

}  // namespace

absl::Status ApplyRules(Message& message) { return Apply(message, ""); }

}  // namespace gradmesh
