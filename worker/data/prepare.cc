#include "worker/data/prepare.h"

#include <random>

#include "absl/cleanup/cleanup.h"
#include "common/base/status.h"
#include "common/base/text.h"
#include "common/base/version.h"
#include "common/job/reflection.h"
#include "common/job/resolve.h"
#include "common/security/digest.h"
#include "worker/data/convert.h"
#include "worker/data/prepared_files.h"

namespace gradmesh::data {
namespace {

constexpr char kDraft[] = ".draft-";

constexpr int kKeyDigits = 32;

absl::StatusOr<std::string> DigestOfFile(FileSystem& files, const std::string& path) {
  GM_ASSIGN_OR_RETURN(const auto file, AsBadInput(files.Open(path, FileSystem::Mode::kRead)));
  Digest digest;
  GM_RETURN_IF_ERROR(ForEachPiece(*file, [&](std::string_view piece) { digest.Add(piece); }));
  return digest.Finish();
}

absl::StatusOr<std::vector<std::string>> Expand(
    FileSystem& files, const google::protobuf::RepeatedPtrField<std::string>& patterns,
    std::string_view field) {
  std::vector<std::string> paths;
  for (int i = 0; i < patterns.size(); ++i) {
    const std::string& pattern = patterns[i];
    const bool is_glob =
        pattern.find_first_of("*?[") != std::string::npos && !files.Exists(pattern);
    const std::vector<std::string> matches = is_glob ? files.Glob(pattern) : std::vector{pattern};
    if (matches.empty()) return BadField(ItemPath(field, i), "no file matches ", pattern);
    for (const std::string& path : matches) {
      GM_RETURN_IF_ERROR(AtField(ItemPath(field, i),
                                 AsBadInput(files.Open(path, FileSystem::Mode::kRead)).status()));
      paths.push_back(path);
    }
  }
  return paths;
}

absl::StatusOr<v1::DataSummary> DigestSources(FileSystem& files, const InputFiles& inputs) {
  v1::DataSummary sources;
  for (const std::vector<std::string>* paths : {&inputs.train, &inputs.eval}) {
    for (const std::string& path : *paths) {
      auto& source =
          paths == &inputs.train ? *sources.add_train_sources() : *sources.add_eval_sources();
      source.set_path(Printable(path));
      GM_ASSIGN_OR_RETURN(*source.mutable_digest(), DigestOfFile(files, path));
    }
  }
  return sources;
}

// Paths count too, because a summary names the places of cells.
std::string CacheKey(const v1::DataSpec& spec, const v1::DataSummary& sources) {
  Digest digest;
  const auto add = [&](std::string_view piece) {
    digest.Add(absl::StrCat(piece.size(), ":", piece));
  };
  add(absl::StrCat(kVersion, " ", kPreparedDataVersion));
  for (const std::string& name : FeatureNames(spec)) {
    add(name);
    add(spec.features().at(name).SerializeAsString());
  }
  v1::DataSpec rest = spec;
  rest.clear_features();
  rest.clear_shuffle();
  add(rest.SerializeAsString());
  add(sources.SerializeAsString());
  return digest.Finish().substr(0, kKeyDigits);
}

// The folder appears whole or not at all. If another job gets there first, its folder stays.
absl::Status FillCache(FileSystem& files, const v1::DataSpec& spec, const InputFiles& inputs,
                       const std::string& directory) {
  const std::string draft = absl::StrCat(directory, kDraft, std::random_device()());
  GM_RETURN_IF_ERROR(files.MakeDirectories(draft));
  const absl::Cleanup remove_draft = [&] { files.RemoveAll(draft).IgnoreError(); };
  GM_ASSIGN_OR_RETURN(const v1::DataSummary summary, Convert(files, spec, inputs, draft));
  GM_RETURN_IF_ERROR(WriteFile(files, JoinPath(draft, kSummaryFile), summary.SerializeAsString()));
  GM_RETURN_IF_ERROR(files.SyncDirectory(draft));
  return files.Rename(draft, directory);
}

}  // namespace

absl::StatusOr<v1::DataSummary> Prepare(FileSystem& files, const v1::DataSpec& spec,
                                        const std::string& cache_directory) {
  InputFiles inputs;
  GM_ASSIGN_OR_RETURN(inputs.train, Expand(files, spec.train(), "data.train"));
  GM_ASSIGN_OR_RETURN(inputs.eval, Expand(files, spec.eval(), "data.eval"));
  GM_ASSIGN_OR_RETURN(const v1::DataSummary sources, DigestSources(files, inputs));
  const std::string key = CacheKey(spec, sources);
  const std::string directory = JoinPath(cache_directory, key);
  if (!files.Exists(directory)) {
    const absl::Status filled = FillCache(files, spec, inputs, directory);
    if (!files.Exists(directory)) GM_RETURN_IF_ERROR(filled);
    // Any other draft is that of a killed job, or of one that no longer needs it.
    for (const std::string& name :
         files.List(cache_directory).value_or(std::vector<std::string>())) {
      if (name.starts_with(key + kDraft)) {
        files.RemoveAll(JoinPath(cache_directory, name)).IgnoreError();
      }
    }
  }

  v1::DataSummary summary;
  const auto bytes = ReadFile(files, JoinPath(directory, kSummaryFile), 64 << 20);
  if (!bytes.ok() || !summary.ParseFromString(*bytes) ||
      summary.version() != kPreparedDataVersion) {
    return absl::DataLossError(
        absl::StrCat("the prepared data in ", directory, " is damaged; remove that folder"));
  }
  summary.MergeFrom(sources);
  summary.set_directory(directory);
  return summary;
}

}  // namespace gradmesh::data
