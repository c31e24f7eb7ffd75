#include "common/job/former_defaults.h"

#include <algorithm>
#include <memory>

#include "absl/log/check.h"
#include "common/job/reflection.h"
#include "google/protobuf/util/message_differencer.h"

namespace gradmesh {
namespace {

using google::protobuf::FieldDescriptor;
using google::protobuf::Message;

void FillFormerDefaults(Message& message) {
  const auto& access = *message.GetReflection();
  for (int i = 0; i < message.GetDescriptor()->field_count(); ++i) {
    const FieldDescriptor& field = *message.GetDescriptor()->field(i);
    if (field.message_type() == nullptr) {
      if (!RuleOf(field).has_in_version_1() || access.HasField(message, &field)) continue;
      CHECK_OK(SetScalar(message, field, RuleOf(field).in_version_1()));
    } else if (field.is_repeated()) {
      for (int item = 0; item < access.FieldSize(message, &field); ++item) {
        FillFormerDefaults(*access.MutableRepeatedMessage(&message, &field, item));
      }
    } else if (access.HasField(message, &field)) {
      FillFormerDefaults(*access.MutableMessage(&message, &field));
    }
  }
}

bool HasFormerDefault(const Message& message, const FieldDescriptor& field) {
  if (!RuleOf(field).has_in_version_1()) return false;
  const std::unique_ptr<Message> former(message.New());
  CHECK_OK(SetScalar(*former, field, RuleOf(field).in_version_1()));
  return google::protobuf::util::MessageDifferencer().CompareWithFields(message, *former, {&field},
                                                                        {&field});
}

// Items of lists are paired by their position. Maps are left to the caller.
void InheritFormerDefaults(const Message& saved, Message& message) {
  const auto& access = *message.GetReflection();
  std::vector<const FieldDescriptor*> fields;
  access.ListFields(saved, &fields);
  for (const FieldDescriptor* field : fields) {
    if (field->message_type() == nullptr) {
      if (access.HasField(message, field) || !HasFormerDefault(saved, *field)) continue;
      CHECK_OK(SetScalar(message, *field, RuleOf(*field).in_version_1()));
    } else if (!field->is_repeated()) {
      if (!access.HasField(message, field)) continue;
      InheritFormerDefaults(access.GetMessage(saved, field),
                            *access.MutableMessage(&message, field));
    } else if (!field->is_map()) {
      const int count = std::min(access.FieldSize(saved, field), access.FieldSize(message, field));
      for (int item = 0; item < count; ++item) {
        InheritFormerDefaults(access.GetRepeatedMessage(saved, field, item),
                              *access.MutableRepeatedMessage(&message, field, item));
      }
    }
  }
}

}  // namespace

void UpgradeStoredJob(int format_version, v1::JobSpec& job) {
  if (format_version == 1) FillFormerDefaults(job);
}

void KeepFormerDefaults(const v1::JobSpec& saved, v1::JobSpec& job) {
  InheritFormerDefaults(saved, job);
  for (auto& [name, feature] : *job.mutable_data()->mutable_features()) {
    const auto before = saved.data().features().find(name);
    if (before != saved.data().features().end()) InheritFormerDefaults(before->second, feature);
  }
}

v1::JobSpec WithFormerInterval(v1::JobSpec job) {
  if (!job.checkpoint().has_every_steps() && !job.checkpoint().has_every_seconds()) {
    job.mutable_checkpoint()->set_every_seconds(300);
  }
  return job;
}

}  // namespace gradmesh
