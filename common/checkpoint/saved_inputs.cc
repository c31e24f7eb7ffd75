#include "common/checkpoint/saved_inputs.h"

#include <algorithm>

#include "common/base/status.h"
#include "common/checkpoint/files.h"
#include "common/checkpoint/folder.h"
#include "common/job/failure.h"
#include "common/storage/forwarding_file_system.h"
#include "common/storage/job_files.h"

namespace gradmesh::checkpoint {
namespace {

class SavedInputs final : public ForwardingFileSystem {
 public:
  SavedInputs(FileSystem& files, const v1::ModelSpec& model, std::string checkpoint)
      : files_(files), model_(model), checkpoint_(std::move(checkpoint)) {}

  absl::StatusOr<std::unique_ptr<File>> Open(const std::string& path) override {
    bool is_saved = IsInDescription(path);
    if (!checkpoint_.empty() && std::ranges::count(model_.attachments(), path) > 0) {
      GM_ASSIGN_OR_RETURN(const bool exists, files_.Exists(path));
      is_saved = !exists;
    }
    if (!is_saved) return files_.Open(path);
    absl::StatusOr<std::unique_ptr<File>> file = OpenSaved(path);
    GM_RETURN_IF_ERROR(BlameCheckpoint(file.status()));
    return file;
  }

  absl::StatusOr<bool> Exists(const std::string& path) override {
    if (IsInDescription(path)) return true;
    return files_.Exists(path);
  }

 private:
  // In an object store, these files lie in a subfolder that only the manifest names.
  bool IsInDescription(const std::string& path) const {
    const std::string name = FileName(path);
    return !checkpoint_.empty() && path == JoinPath(checkpoint_, name) &&
           (name == job_files::kVocabularies || name == job_files::kProgram ||
            name == job_files::kModelManifest);
  }

  absl::StatusOr<std::unique_ptr<File>> OpenSaved(const std::string& path) const {
    GM_ASSIGN_OR_RETURN(const v1::CheckpointManifest manifest, ReadManifest(files_, checkpoint_));
    for (const v1::CheckpointFile& saved : manifest.files()) {
      if (FileName(saved.name()) != FileName(path)) continue;
      GM_ASSIGN_OR_RETURN(const auto file, OpenChecked(files_, checkpoint_, saved));
      GM_RETURN_IF_ERROR(ForEachPiece(*file, [](std::string_view) {}));
      return files_.Open(JoinPath(checkpoint_, saved.name()));
    }
    return files_.Open(path);
  }

  absl::Status Forward(std::span<const std::string> /*paths*/, Access /*access*/,
                       Call call) override {
    return call(files_);
  }

  FileSystem& files_;
  const v1::ModelSpec& model_;
  const std::string checkpoint_;
};

}  // namespace

std::unique_ptr<FileSystem> WithSavedInputs(FileSystem& files, const v1::ModelSpec& model,
                                            std::string checkpoint) {
  return std::make_unique<SavedInputs>(files, model, std::move(checkpoint));
}

}  // namespace gradmesh::checkpoint
