#include "common/job/change_paths.h"

#include <vector>

#include "common/job/reflection.h"

namespace gradmesh {

void ChangePaths(google::protobuf::Message& message,
                 absl::FunctionRef<std::string(const std::string&)> change) {
  const google::protobuf::Reflection& access = *message.GetReflection();
  std::vector<const google::protobuf::FieldDescriptor*> fields;
  access.ListFields(message, &fields);
  for (const google::protobuf::FieldDescriptor* field : fields) {
    const bool is_path = RuleOf(*field).path();
    if (!is_path && field->message_type() == nullptr) continue;
    if (!field->is_repeated()) {
      if (is_path) {
        access.SetString(&message, field, change(access.GetString(message, field)));
      } else {
        ChangePaths(*access.MutableMessage(&message, field), change);
      }
      continue;
    }
    for (int i = 0; i < access.FieldSize(message, field); ++i) {
      if (is_path) {
        access.SetRepeatedString(&message, field, i,
                                 change(access.GetRepeatedString(message, field, i)));
      } else {
        ChangePaths(*access.MutableRepeatedMessage(&message, field, i), change);
      }
    }
  }
}

}  // namespace gradmesh
