#include "worker/data/prepare.h"

#include "common/base/status.h"
#include "common/base/text.h"
#include "common/base/version.h"
#include "common/job/features.h"
#include "common/job/media.h"
#include "common/job/prepared_manifest.h"
#include "common/job/reflection.h"
#include "common/storage/checksums.h"
#include "common/storage/job_files.h"
#include "worker/data/cache.h"
#include "worker/data/column.h"
#include "worker/data/convert.h"
#include "worker/data/hash.h"
#include "worker/data/input_files.h"
#include "worker/data/named_files.h"
#include "worker/data/padded_ids.h"
#include "worker/data/prepared_folder.h"

namespace gradmesh::data {
namespace {

struct Identity {
  std::string key;
  v1::DataSummary sources;
};

// Returns a hash of an input's contents, which include the images and sounds that it names.
absl::StatusOr<std::string> DigestOfInput(InputFiles& files, const InputFile& input,
                                          const ReadOptions& options, int threads) {
  Fingerprint fingerprint;
  if (input.folder == nullptr) {
    GM_ASSIGN_OR_RETURN(std::string digest, files.Digest(input.path));
    if (options.media.empty()) return digest;
    fingerprint.AddPart(digest);
  }
  GM_ASSIGN_OR_RETURN(const std::string named, DigestOfNamedFiles(files, input, options, threads));
  fingerprint.AddPart(named);
  return fingerprint.Finish();
}

// Computes the cache key. Paths are part of it, because a summary names the places of cells.
absl::StatusOr<Identity> Identify(InputFiles& files, const Request& request,
                                  const std::vector<InputFile>& inputs) {
  v1::DataSummary sources;
  const ReadOptions options = ReadOptionsOf(request);
  for (const InputFile& input : inputs) {
    auto& source =
        input.split == kTrain ? *sources.add_train_sources() : *sources.add_eval_sources();
    source.set_path(Printable(input.path));
    GM_ASSIGN_OR_RETURN(*source.mutable_digest(),
                        DigestOfInput(files, input, options, request.threads));
  }
  Fingerprint key;
  key.AddPart(absl::StrCat(kVersion, " ", kPreparedDataVersion, " ", request.is_inference, " ",
                           request.predicts));
  key.AddPart(sources.SerializeAsString());
  v1::DataSpec spec = request.spec;
  spec.clear_shuffle();
  key.AddPart(ToJson(spec));
  key.AddPart(request.model ? request.model->digest : "");
  for (const std::string& name : request.features) {
    key.AddPart(name);
    key.AddPart(request.UseOf(name).ToString());
    const v1::Feature& feature = spec.features().at(name);
    const std::string path =
        IsMedia(feature) ? ProcessorOf(feature) : WordOptions(feature).vocabulary();
    if (path.empty()) continue;
    const absl::StatusOr<std::string> digest = files.Digest(path);
    GM_RETURN_IF_ERROR(AtField(ChildPath("data.features", name), digest.status()));
    key.AddPart(*digest);
  }
  return Identity{key.Finish(), std::move(sources)};
}

// Computes the checksums of the files that Convert has written.
absl::StatusOr<v1::PreparedManifest> ManifestOf(FileSystem& files, const std::string& folder,
                                                v1::DataSummary summary) {
  v1::PreparedManifest manifest;
  *manifest.mutable_summary() = std::move(summary);
  GM_ASSIGN_OR_RETURN(const std::vector<std::string> names, files.List(folder));
  for (const std::string& name : names) {
    const bool is_column = name.starts_with("train-") || name.starts_with("eval-");
    if (!is_column && name != job_files::kVocabularies) continue;
    GM_ASSIGN_OR_RETURN(const auto file, files.Open(JoinPath(folder, name)));
    BlockChecksums checksums(kPreparedBlockBytes);
    GM_RETURN_IF_ERROR(ForEachPiece(*file, [&](std::string_view piece) { checksums.Add(piece); }));
    v1::PreparedManifest::File& listed = (*manifest.mutable_files())[name];
    listed.set_bytes(checksums.bytes());
    listed.mutable_checksums()->Assign(checksums.values().begin(), checksums.values().end());
  }
  return manifest;
}

// Checks that no file was removed from the folder while it was being filled, and then those rules
// for the data that need its columns.
absl::Status CheckConverted(FileSystem& files, const Request& request, const std::string& directory,
                            const v1::PreparedManifest& manifest) {
  const v1::DataSummary& summary = manifest.summary();
  PreparedFolder folder(files, directory, manifest);
  GM_RETURN_IF_ERROR(folder.OpenFile(std::string(job_files::kVocabularies)).status());
  for (const Split split : {kTrain, kEval}) {
    if (summary.bad_rows() > 0) {
      GM_RETURN_IF_ERROR(folder.OpenFile(FeatureFileName("", split, kGaps)).status());
    }
    for (const std::string& name : request.features) {
      GM_RETURN_IF_ERROR(Column::Open(folder, request.spec, summary, name, split).status());
    }
  }
  return request.is_inference ? absl::OkStatus()
                              : CheckMasksOfPaddedIds(folder, request.spec, summary);
}

absl::StatusOr<v1::PreparedManifest> FillEntry(InputFiles& files, const Request& request,
                                               const std::vector<InputFile>& inputs,
                                               const std::string& key, const std::string& folder) {
  // Columns are changed in place while they are made, which an object cannot be.
  std::string directory = folder;
  if (IsUrl(folder)) {
    GM_ASSIGN_OR_RETURN(directory, files.Scratch());
  }
  absl::StatusOr<v1::DataSummary> summary = Convert(files, request, inputs, directory);
  GM_RETURN_IF_ERROR(files.Explain(summary.status()));
  GM_ASSIGN_OR_RETURN(v1::PreparedManifest manifest,
                      ManifestOf(files, directory, *std::move(summary)));
  GM_RETURN_IF_ERROR(CheckConverted(files, request, directory, manifest));
  // If a file has changed meanwhile, its rows must not be cached under the old contents' key.
  const absl::StatusOr<Identity> after = Identify(files, request, inputs);
  GM_RETURN_IF_ERROR(files.Explain(after.status()));
  if (after->key != key) {
    return BadField("data", "a file changed while it was being read; wait until it is complete");
  }
  if (directory == folder) return manifest;
  for (const auto& [name, listed] : manifest.files()) {
    GM_RETURN_IF_ERROR(CopyFile(files, JoinPath(directory, name), JoinPath(folder, name)));
  }
  return manifest;
}

}  // namespace

absl::StatusOr<v1::DataSummary> Prepare(FileSystem& files, const Request& request,
                                        const v1::Task::Prepare& options) {
  GM_ASSIGN_OR_RETURN(const std::vector<InputFile> inputs, ListInputs(files, request.spec));
  InputFiles input_files(files, request.scratch);
  const absl::StatusOr<Identity> identity = Identify(input_files, request, inputs);
  GM_RETURN_IF_ERROR(input_files.Explain(identity.status()));
  const auto fill = [&](const std::string& folder) {
    return FillEntry(input_files, request, inputs, identity->key, folder);
  };
  GM_ASSIGN_OR_RETURN(v1::DataSummary summary, Cache(files, options).Get(identity->key, fill));
  summary.MergeFrom(identity->sources);
  return summary;
}

}  // namespace gradmesh::data
