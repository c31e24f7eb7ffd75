#include "common/checkpoint/reader.h"

#include <cstring>

#include "common/base/status.h"
#include "common/base/text.h"
#include "common/checkpoint/folder.h"

namespace gradmesh::checkpoint {

absl::StatusOr<Reader> Reader::Open(FileSystem& files, const std::string& directory) {
  Reader reader(files, directory);
  GM_ASSIGN_OR_RETURN(v1::CheckpointManifest manifest, ReadManifest(files, directory));
  reader.manifest_ = std::make_unique<v1::CheckpointManifest>(std::move(manifest));
  for (const v1::CheckpointFile& file : reader.manifest_->files()) {
    for (const auto& piece : file.pieces()) {
      reader.pieces_.insert({piece.tensor(), {&file, &piece}});
    }
  }
  return reader;
}

absl::Status Reader::Read(const std::string& tensor, std::string_view type, const Box& box,
                          char* bytes) {
  const int64_t unit = safetensors::ElementBytes(type);
  int64_t found = 0;
  for (auto [next, end] = pieces_.equal_range(tensor); next != end; ++next) {
    const auto& [file, piece] = next->second;
    const Box saved = {{piece->offset().begin(), piece->offset().end()},
                       {piece->shape().begin(), piece->shape().end()}};
    if (saved.shape.size() != box.shape.size()) break;
    const Box common = Overlap(saved, box);
    if (common.elements() == 0) continue;
    GM_RETURN_IF_ERROR(SwitchToFile(*file));
    const auto entry = indexes_[file].find(piece->key());
    if (entry == indexes_[file].end() || entry->second.type != type ||
        entry->second.shape != saved.shape) {
      break;
    }

    const Runs runs(box.shape, common.Within(box));
    std::string staged(runs.count() == 1 ? 0 : common.elements() * unit, '\0');
    GM_RETURN_IF_ERROR(
        safetensors::ReadSlice(*file_, entry->second, common.Within(saved),
                               staged.empty() ? bytes + runs.Start(0) * unit : staged.data()));
    for (int64_t run = 0; !staged.empty() && run < runs.count(); ++run) {
      std::memcpy(bytes + runs.Start(run) * unit, &staged[run * runs.length() * unit],
                  runs.length() * unit);
    }
    found += common.elements();
  }
  if (found == box.elements()) return absl::OkStatus();
  return absl::DataLossError(absl::StrCat(directory_, " lacks a part of ", Quoted(tensor)));
}

absl::StatusOr<std::string> Reader::ReadPlainFile(std::string_view name) const {
  for (const v1::CheckpointFile& description : manifest_->files()) {
    if (FileName(description.name()) != name) continue;
    GM_ASSIGN_OR_RETURN(const auto file, OpenChecked(*files_, directory_, description));
    std::string contents(description.bytes(), '\0');
    GM_RETURN_IF_ERROR(file->ReadAt(0, contents).status());
    return contents;
  }
  return absl::DataLossError(absl::StrCat(directory_, " lacks ", name));
}

absl::Status Reader::SwitchToFile(const v1::CheckpointFile& description) {
  if (current_ == &description) return absl::OkStatus();
  current_ = nullptr;
  GM_ASSIGN_OR_RETURN(file_, OpenChecked(*files_, directory_, description));
  if (!indexes_.contains(&description)) {
    absl::StatusOr<safetensors::Index> index = safetensors::ReadIndex(*file_);
    if (absl::IsInvalidArgument(index.status())) {
      return absl::DataLossError(
          absl::StrCat(JoinPath(directory_, description.name()), ": ", index.status().message()));
    }
    GM_ASSIGN_OR_RETURN(indexes_[&description], std::move(index));
  }
  current_ = &description;
  return absl::OkStatus();
}

}  // namespace gradmesh::checkpoint
