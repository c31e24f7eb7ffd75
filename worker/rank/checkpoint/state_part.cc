#include "worker/rank/checkpoint/state_part.h"

#include "common/base/status.h"

namespace gradmesh::rank {

void AppendStateParts(const std::string& name, const Shard& shard, const at::Tensor& values,
                      Range elements, bool is_ours, std::vector<StatePart>& parts) {
  const v1::Variable& variable = shard.variable();
  // An exported model's buffers, such as masks, may hold infinities, so they are not checked.
  const v1::DataType type = values.scalar_type() == at::kBFloat16 ? v1::BFLOAT16 : variable.type();
  const bool must_be_finite =
      variable.type() == v1::FLOAT32 && (variable.trainable() || variable.has_fill());
  int64_t at = 0;
  for (const Box& box : BoxesOf(shard.box(), elements)) {
    parts.push_back({{name,
                      checkpoint::TypeName(type),
                      {variable.shape().begin(), variable.shape().end()},
                      box},
                     values.view(-1).narrow(0, at, box.elements()),
                     is_ours,
                     must_be_finite});
    at += box.elements();
  }
}

absl::Status LoadStatePart(checkpoint::Reader& reader, const Device& device,
                           const StatePart& part) {
  int64_t at = 0;
  for (const Box& slab : Slabs(part.piece.box)) {
    const at::Tensor values = part.values.narrow(0, at, slab.elements());
    const at::Tensor host =
        values.is_cpu() ? values : device.HostBuffer(values.sizes(), values.scalar_type());
    GM_RETURN_IF_ERROR(
        reader.Read(part.piece.tensor, part.piece.type, slab, static_cast<char*>(host.data_ptr())));
    if (!values.is_cpu()) values.copy_(host);
    at += slab.elements();
  }
  return absl::OkStatus();
}

}  // namespace gradmesh::rank
