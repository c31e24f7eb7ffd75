#include "common/storage/weight_files.h"

#include <algorithm>
#include <set>

#include "common/base/status.h"
#include "common/base/text.h"
#include "common/storage/job_files.h"
#include "nlohmann/json.hpp"
#include "re2/re2.h"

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
  const absl::StatusOr<std::vector<std::string>> names = files.List(path);
  if (IsOutage(names.status())) return names.status();
  if (!names.ok()) return WeightFiles{.parts = {path}};
  if (std::ranges::count(*names, job_files::kWeights) > 0) {
    return WeightFiles{.parts = {JoinPath(path, job_files::kWeights)}};
  }
  if (std::ranges::count(*names, job_files::kWeightsIndex) > 0) {
    return FilesOfIndex(files, JoinPath(path, job_files::kWeightsIndex));
  }
  return BadInput(path, " has neither model.safetensors nor model.safetensors.index.json; ",
                  "pickled weights are never read, so save them as safetensors");
}

bool IsWeightsName(std::string_view name) {
  static const LazyRE2 shard = {R"(model-\d{5,}-of-\d{5,}\.safetensors)"};
  return name == job_files::kWeights || name == job_files::kWeightsIndex ||
         RE2::FullMatch(name, *shard);
}

std::string ModelFolderOf(const std::string& path) {
  return IsWeightsName(FileName(path)) ? ParentOf(path) : path;
}

absl::StatusOr<std::string> TrainedFolderOf(FileSystem& files, const std::string& path) {
  std::string folder = ModelFolderOf(path);
  for (const std::string_view name : {job_files::kModelManifest, job_files::kVocabularies}) {
    const absl::StatusOr<bool> exists = files.Exists(JoinPath(folder, name));
    // A job may be allowed to read a file of weights, but nothing beside it.
    if (IsOutage(exists.status())) return exists.status();
    if (!exists.value_or(false)) return "";
  }
  return folder;
}

absl::StatusOr<SavedTensors> ListSavedTensors(FileSystem& files,
                                              const std::vector<std::string>& paths,
                                              const OtherNames& other_names) {
  SavedTensors all;
  for (const std::string& given : paths) {
    GM_ASSIGN_OR_RETURN(const WeightFiles found, FindWeightFiles(files, given));
    SavedTensors tensors;
    for (const std::string& path : found.parts) {
      GM_ASSIGN_OR_RETURN(const auto file, AsBadInput(files.Open(path)));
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
