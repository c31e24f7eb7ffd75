#include "coordinator/persistence/tensorboard_writer.h"

#include <bit>

#include "absl/time/clock.h"
#include "common/base/status.h"
#include "common/storage/checksums.h"
#include "gradmesh/v1/tensorboard.pb.h"

namespace gradmesh::coordinator {
namespace {

template <typename Integer>
std::string_view BytesOf(const Integer& number) {
  return {reinterpret_cast<const char*>(&number), sizeof number};
}

// A TFRecord is a length and then the data, each with a masked checksum.
void Append(v1::TensorBoardEvent& event, std::string& bytes) {
  event.set_wall_time(absl::ToDoubleSeconds(absl::Now() - absl::UnixEpoch()));
  const std::string data = event.SerializeAsString();
  const uint64_t length = data.size();
  for (const std::string_view part : {BytesOf(length), std::string_view(data)}) {
    const uint32_t checksum = std::rotr(ChecksumOf(part), 15) + 0xa282ead8;
    absl::StrAppend(&bytes, part, BytesOf(checksum));
  }
}

}  // namespace

void TensorBoardWriter::Add(const v1::Record& record) {
  v1::TensorBoardEvent event;
  const auto add = [&](std::string_view tag, double value) {
    v1::TensorBoardEvent::Scalar& scalar = *event.mutable_summary()->add_scalars();
    scalar.set_tag(tag);
    scalar.set_value(static_cast<float>(value));
  };
  event.set_step(record.has_step() ? record.step().step() : record.eval().step());
  if (const v1::StepRecord& step = record.step(); record.has_step()) {
    if (!std::exchange(is_continuous_, true)) {
      event.mutable_restart()->set_status(1);
      Append(event, pending_);
    }
    add("loss", step.loss());
    add("learning_rate", step.learning_rate());
    if (step.seconds() > 0) add("rows_per_second", step.rows() / step.seconds());
    if (step.has_gradient_norm()) add("gradient_norm", step.gradient_norm());
  }
  for (const v1::EvalRecord::Entry& entry : record.eval().metrics()) {
    add("eval/" + entry.name(), entry.value());
  }
  Append(event, pending_);
}

absl::Status TensorBoardWriter::Flush() {
  std::string bytes;
  std::string path = std::exchange(path_, "");
  const std::string events = std::exchange(pending_, "");
  if (path.empty()) {
    GM_RETURN_IF_ERROR(files_->MakeDirectories(directory_));
    path = JoinPath(directory_, absl::FormatTime("events.out.tfevents.%s.%E6f.gradmesh",
                                                 absl::Now(), absl::UTCTimeZone()));
    v1::TensorBoardEvent header;
    header.set_file_version("brain.Event:2");
    Append(header, bytes);
  }
  GM_RETURN_IF_ERROR(AppendToFile(*files_, path, bytes + events));
  path_ = std::move(path);
  return absl::OkStatus();
}

}  // namespace gradmesh::coordinator
