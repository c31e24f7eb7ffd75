#include "common/storage/weight_files.h"

#include <algorithm>
#include <set>

#include "common/base/status.h"
#include "common/base/text.h"
#include "common/storage/job_files.h"
#include "nlohmann/json.hpp"

namespace gradmesh {
namespace {

constexpr int64_t kLargestIndex = 100'000'000;
constexpr int64_t kMostIndexParts = 2'000'000;

absl::StatusOr<WeightFiles> FilesOfIndex(FileSystem& files, const std::string& path) {
  GM_ASSIGN_OR_RETURN(const std::string text, AsBadInput(ReadFile(files, path, kLargestIndex)));
  // As in a safetensors header, each JSON value takes many times its size once parsed.
  const int64_t parts = std::ranges::count_if(
      text, [](unsigned char c) { return c == ',' || c == '[' || c == '{' || c < ' '; });
  if (parts > kMostIndexParts) {
    return BadInput(path, " has ", FormatCount(parts), " values and lines, and the limit is ",
                    FormatCount(kMostIndexParts));
  }
  const auto index = nlohmann::json::parse(text, nullptr, /*allow_exceptions=*/false);
  if (!index.is_object() || !index.contains("weight_map") || !index["weight_map"].is_object()) {
    return BadInput(path, ": an index of weights is a JSON object with a \"weight_map\"");
  }
  const std::string folder = ParentOf(path);
  std::set<std::string> paths;
  for (const auto& entry : index["weight_map"].items()) {
    const std::string name = entry.value().is_string() ? entry.value().get<std::string>() : "";
    if (name.empty() || name == "." || name == ".." || name != FileName(name)) {
      return BadInput(path, ": ", Quoted(entry.key()), " must name a file beside the index");
    }
    paths.insert(JoinPath(folder, name));
  }
  return WeightFiles{path, std::move(paths)};
}

// One tensor may serve several variables, as with two encoders that start from one model.
SavedTensors UnderOwnNames(const SavedTensors& tensors, const OtherNames& other_names) {
  SavedTensors renamed = tensors;
  for (const auto& [own, others] : other_names) {
    for (const std::string& other : others) {
      const auto found = tensors.find(other);
      if (found == tensors.end() || other_names.contains(other)) continue;
      renamed.erase(other);
      renamed.try_emplace(own, found->second);
    }
  }
  return renamed;
}

}  // namespace

absl::StatusOr<WeightFiles> FindWeightFiles(FileSystem& files, const std::string& path) {
  if (path.ends_with(".json")) return FilesOfIndex(files, path);
  if (!files.List(path).ok()) return WeightFiles{.parts = {path}};
  const std::string whole = JoinPath(path, "model.safetensors");
  if (files.Exists(whole)) return WeightFiles{.parts = {whole}};
  if (files.Exists(whole + ".index.json")) return FilesOfIndex(files, whole + ".index.json");
  return BadInput(path, " has neither model.safetensors nor model.safetensors.index.json; ",
                  "pickled weights are never read, so save them as safetensors");
}

std::string TrainedFolderOf(FileSystem& files, const std::string& path) {
  const std::string folder = FileName(path) == job_files::kWeights ? ParentOf(path) : path;
  const bool is_trained = files.Exists(JoinPath(folder, job_files::kModelManifest)) &&
                          files.Exists(JoinPath(folder, job_files::kVocabularies));
  return is_trained ? folder : "";
}

absl::StatusOr<SavedTensors> ListSavedTensors(FileSystem& files,
                                              const std::vector<std::string>& paths,
                                              const OtherNames& other_names) {
  SavedTensors all;
  for (const std::string& given : paths) {
    GM_ASSIGN_OR_RETURN(const WeightFiles found, FindWeightFiles(files, given));
    SavedTensors tensors;
    for (const std::string& path : found.parts) {
      GM_ASSIGN_OR_RETURN(const auto file, AsBadInput(files.Open(path, FileSystem::Mode::kRead)));
      safetensors::Metadata metadata;
      const absl::StatusOr<safetensors::Index> index = safetensors::ReadIndex(*file, &metadata);
      GM_RETURN_IF_ERROR(Annotate(path, index.status()));
      for (const auto& [name, entry] : *index) {
        tensors.try_emplace(name, path, entry, metadata[kEncodingDigestKey]);
      }
    }
    all.merge(UnderOwnNames(tensors, other_names));
  }
  return all;
}

}  // namespace gradmesh
