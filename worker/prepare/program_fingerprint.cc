#include "worker/prepare/program_fingerprint.h"

#include <algorithm>
#include <array>
#include <string_view>

#include "common/base/random.h"
#include "google/protobuf/unknown_field_set.h"
#include "gradmesh/v1/program.pb.h"

namespace gradmesh::prepare {
namespace {

constexpr auto kAnnotations = std::to_array<std::string_view>(
    {"gradmesh.v1.Program.conditions", "gradmesh.v1.Program.class_names",
     "gradmesh.v1.Variable.load_names", "gradmesh.v1.Graph.ignores_padding",
     "gradmesh.v1.Value.ignored_label", "gradmesh.v1.Value.needs_zero_padding",
     "gradmesh.v1.Node.keeps_precision", "gradmesh.v1.Graph.trains_on_padding"});

// Checkpoints of version 1 hold a hash of the bytes that Python wrote. This function edits the wire
// format, because C++ would serialize a map in another order, as with "loss" and "loss_mask".
std::string AsVersion1(const google::protobuf::Descriptor& type, const std::string& bytes) {
  using google::protobuf::UnknownField;
  google::protobuf::UnknownFieldSet fields;
  if (!fields.ParseFromString(bytes)) return bytes;
  google::protobuf::UnknownFieldSet kept;
  for (int i = 0; i < fields.field_count(); ++i) {
    const UnknownField& stored = fields.field(i);
    const auto* field = type.FindFieldByNumber(stored.number());
    const std::string_view name = field != nullptr ? field->full_name() : std::string_view();
    if (std::ranges::count(kAnnotations, name) > 0) continue;
    if (name == "gradmesh.v1.Program.version") {
      kept.AddVarint(stored.number(), 1);
    } else if (field != nullptr && field->message_type() != nullptr &&
               stored.type() == UnknownField::TYPE_LENGTH_DELIMITED) {
      kept.AddLengthDelimited(stored.number(), AsVersion1(*field->message_type(),
                                                          std::string(stored.length_delimited())));
    } else {
      kept.AddField(stored);
    }
  }
  std::string result;
  return kept.SerializeToString(&result) ? result : bytes;
}

}  // namespace

uint64_t FingerprintOfProgram(const std::string& bytes) {
  return DeriveKey(0, AsVersion1(*v1::Program::descriptor(), bytes));
}

}  // namespace gradmesh::prepare
