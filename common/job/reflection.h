// Protobuf reflection helpers, for code that treats all the fields of a job alike.

#ifndef GRADMESH_COMMON_JOB_REFLECTION_H_
#define GRADMESH_COMMON_JOB_REFLECTION_H_

#include <string>
#include <string_view>
#include <vector>

#include "absl/status/status.h"
#include "absl/status/statusor.h"
#include "google/protobuf/message.h"
#include "gradmesh/v1/rules.pb.h"

namespace gradmesh {

// Returns the field's `(rule)` option, which is empty if it declares none.
const v1::Rule& RuleOf(const google::protobuf::FieldDescriptor& field);

// Returns the names of the fields of a message or a oneof.
template <typename Descriptor>
std::vector<std::string> FieldNames(const Descriptor& descriptor) {
  std::vector<std::string> names;
  names.reserve(descriptor.field_count());
  for (int i = 0; i < descriptor.field_count(); ++i) {
    names.emplace_back(descriptor.field(i)->name());
  }
  return names;
}

// Returns the name of the field that is set in the message's first oneof, such as "dense", or an
// empty string if none is.
std::string KindName(const google::protobuf::Message& message);
// Returns the value of that field, which must be set and be a message.
const google::protobuf::Message& KindOptions(const google::protobuf::Message& message);
// Returns a double or int64 option that several kinds share, or 0 if this kind lacks it.
double NumberIn(const google::protobuf::Message& options, std::string_view name);

// These functions build the path that names a part of a job, as in "model.layers[2].dense".
std::string ChildPath(std::string_view parent, std::string_view key);
std::string ItemPath(std::string_view list, int index);

// Parses `text` as a job file writes it ("1e6", "yes", "8GB") and sets a scalar field, or appends
// to a repeated one. Returns INVALID_ARGUMENT if the text does not suit the field.
absl::Status SetScalar(google::protobuf::Message& message,
                       const google::protobuf::FieldDescriptor& field, std::string_view text);

// Returns JSON with sorted keys and the field names of the .proto files, ending in a newline. Equal
// messages give equal text.
std::string ToJson(const google::protobuf::Message& message, bool on_one_line = false);

}  // namespace gradmesh

#endif  // GRADMESH_COMMON_JOB_REFLECTION_H_
