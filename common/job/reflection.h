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
  for (int i = 0; i < descriptor.field_count(); ++i)
    names.emplace_back(descriptor.field(i)->name());
  return names;
}

// The name of the member of the oneof `kind` that is set, such as "dense"; empty if none is.
std::string KindName(const google::protobuf::Message& message);

// Paths name a part of a job, as in "model.layers[2].dense".
std::string ChildPath(std::string_view parent, std::string_view key);
std::string ItemPath(std::string_view list, int index);

// Sets a field that is not a message from the way people write it, or adds to it if it is repeated.
absl::Status SetScalar(google::protobuf::Message& message,
                       const google::protobuf::FieldDescriptor& field, std::string_view text);

// JSON with the field names of the proto files.
std::string ToJson(const google::protobuf::Message& message);

}  // namespace gradmesh

#endif  // GRADMESH_COMMON_JOB_REFLECTION_H_
