#include "common/job/reflection.h"

#include <cmath>
#include <limits>

#include "absl/log/check.h"
#include "absl/strings/ascii.h"
#include "absl/strings/numbers.h"
#include "absl/strings/str_replace.h"
#include "common/base/status.h"
#include "common/base/text.h"
#include "google/protobuf/json/json.h"
#include "nlohmann/json.hpp"
#include "re2/re2.h"

namespace gradmesh {
namespace {

using google::protobuf::FieldDescriptor;
using google::protobuf::Message;
using google::protobuf::Reflection;

std::string WithoutSeparators(std::string_view text) {
  return absl::StrReplaceAll(text, {{"_", ""}});
}

absl::StatusOr<double> ParseReal(std::string_view text) {
  double number = 0;
  if (absl::SimpleAtod(WithoutSeparators(text), &number) && std::isfinite(number)) return number;
  return BadInput("expected a number, such as 0.5 or 1e-5, but found ", Quoted(text));
}

template <typename Integer>
absl::StatusOr<Integer> ParseInteger(std::string_view text) {
  if (Integer number = 0; absl::SimpleAtoi(WithoutSeparators(text), &number)) return number;
  // People also write 1e6.
  const absl::StatusOr<double> real = ParseReal(text);
  if (!real.ok() || *real != std::trunc(*real)) {
    return BadInput("expected a whole number, but found ", Quoted(text));
  }
  constexpr Integer kLargest = std::numeric_limits<Integer>::max();
  if (std::abs(*real) >= static_cast<double>(kLargest)) {
    return BadInput(Quoted(text), " is too large; the limit is ", kLargest);
  }
  return static_cast<Integer>(*real);
}

absl::StatusOr<int64_t> ParseBytes(std::string_view text) {
  static const LazyRE2 form = {R"((?i)([\d._e+]+) *(?:([kmgt])(i?))?b?)"};
  std::string number, prefix, binary;
  if (RE2::FullMatch(text, *form, &number, &prefix, &binary)) {
    const size_t power =
        prefix.empty() ? 0 : std::string_view("kmgt").find(absl::ascii_tolower(prefix[0])) + 1;
    const double bytes =
        ParseReal(number).value_or(INFINITY) * std::pow(binary.empty() ? 1000 : 1024, power);
    if (bytes < 1e18) return static_cast<int64_t>(bytes);
  }
  return BadInput("expected a size, such as 8GB or 512MiB, but found ", Quoted(text));
}

absl::StatusOr<bool> ParseFlag(std::string_view text) {
  const std::string word = absl::AsciiStrToLower(text);
  if (word == "true" || word == "yes" || word == "on") return true;
  if (word == "false" || word == "no" || word == "off") return false;
  return BadInput("expected true or false, but found ", Quoted(text));
}

absl::StatusOr<std::string> ParseText(std::string_view text) {
  if (IsUtf8(text) && text.find('\0') == std::string_view::npos) return std::string(text);
  return BadInput(Quoted(text), " is not UTF-8 text; save the file as UTF-8");
}

const FieldDescriptor* ChosenField(const Message& message) {
  return message.GetReflection()->GetOneofFieldDescriptor(
      message, message.GetDescriptor()->real_oneof_decl(0));
}

template <typename T>
using Setter = void (Reflection::*)(Message*, const FieldDescriptor*, T) const;

}  // namespace

const v1::Rule& RuleOf(const FieldDescriptor& field) {
  return field.options().GetExtension(v1::rule);
}

std::string KindName(const Message& message) {
  const FieldDescriptor* field = ChosenField(message);
  return field == nullptr ? "" : std::string(field->name());
}

const Message& KindOptions(const Message& message) {
  return message.GetReflection()->GetMessage(message, ChosenField(message));
}

double NumberIn(const Message& options, std::string_view name) {
  const FieldDescriptor* field = options.GetDescriptor()->FindFieldByName(name);
  if (field == nullptr) return 0;
  const Reflection& access = *options.GetReflection();
  return field->cpp_type() == FieldDescriptor::CPPTYPE_DOUBLE ? access.GetDouble(options, field)
                                                              : access.GetInt64(options, field);
}

std::string ChildPath(std::string_view parent, std::string_view key) {
  return absl::StrCat(parent, parent.empty() ? "" : ".", key);
}

std::string ItemPath(std::string_view list, int index) {
  return absl::StrCat(list, "[", index, "]");
}

absl::Status SetScalar(Message& message, const FieldDescriptor& field, std::string_view text) {
  const auto store = [&]<typename T>(absl::StatusOr<T> value, Setter<T> set, Setter<T> add) {
    if (value.ok()) {
      (message.GetReflection()->*(field.is_repeated() ? add : set))(&message, &field, *value);
    }
    return value.status();
  };
  switch (field.cpp_type()) {
    case FieldDescriptor::CPPTYPE_INT32:
      return store(ParseInteger<int32_t>(text), &Reflection::SetInt32, &Reflection::AddInt32);
    case FieldDescriptor::CPPTYPE_INT64:
      return store(RuleOf(field).bytes() ? ParseBytes(text) : ParseInteger<int64_t>(text),
                   &Reflection::SetInt64, &Reflection::AddInt64);
    case FieldDescriptor::CPPTYPE_DOUBLE:
      return store(ParseReal(text), &Reflection::SetDouble, &Reflection::AddDouble);
    case FieldDescriptor::CPPTYPE_BOOL:
      return store(ParseFlag(text), &Reflection::SetBool, &Reflection::AddBool);
    case FieldDescriptor::CPPTYPE_STRING:
      return store.operator()<std::string>(ParseText(text), &Reflection::SetString,
                                           &Reflection::AddString);
    default:
      return absl::InternalError(absl::StrCat(field.full_name(), " has no scalar form"));
  }
}

std::string ToJson(const Message& message, bool on_one_line) {
  google::protobuf::json::PrintOptions options;

  options.preserve_proto_field_names = true;
  options.always_print_fields_with_no_presence = true;
  options.unquote_int64_if_possible = true;
  std::string text;
  CHECK_OK(google::protobuf::json::MessageToJsonString(message, &text, options));
  // This sorts the keys. Protobuf prints those of a map in another order each time.
  return nlohmann::json::parse(text).dump(on_one_line ? -1 : 2) + "\n";
}

}  // namespace gradmesh
