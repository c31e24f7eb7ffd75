#ifndef GRADMESH_COMMON_JOB_REFLECTION_H_
#define GRADMESH_COMMON_JOB_REFLECTION_H_

#include <string>
#include <string_view>
#include <vector>

#include "absl/status/status.h"
#include "absl/status/statusor.h"
#include "google/protobuf/message.h"
#include "gradmesh/v1/rules.pb.h"

// Helpers for code that treats all the fields of a job alike.
namespace gradmesh {

const v1::Rule& RuleOf(const google::protobuf::FieldDescriptor& field);

// The names of the fields of a message or a oneof.
template <typename Descriptor>
std::vector<std::string> FieldNames(const Descriptor& descriptor) {
  std::vector<std::string> names;
  names.reserve(descriptor.field_count());
  for (int i = 0; i < descriptor.field_count(); ++i) {
    names.emplace_back(descriptor.field(i)->name());
  }
  return names;
}

// The name of the member that is set of a message's first oneof, such as "dense"; empty if none is.
std::string KindName(const google::protobuf::Message& message);
// That member, which must be a message.
const google::protobuf::Message& KindOptions(const google::protobuf::Message& message);
// A double or int64 field that several kinds have; 0 if this one does not.
double NumberIn(const google::protobuf::Message& options, std::string_view name);

// Paths name a part of a job, as in "model.layers[2].dense".
std::string ChildPath(std::string_view parent, std::string_view key);
std::string ItemPath(std::string_view list, int index);

// Sets a field that is not a message from the way people write it, or adds to it if it is repeated.
absl::Status SetScalar(google::protobuf::Message& message,
                       const google::protobuf::FieldDescriptor& field, std::string_view text);

// Canonical JSON, with the field names of the proto files.
std::string ToJson(const google::protobuf::Message& message, bool on_one_line = false);

}  // namespace gradmesh

#endif  // GRADMESH_COMMON_JOB_REFLECTION_H_
