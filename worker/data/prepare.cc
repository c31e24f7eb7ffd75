#include "worker/data/prepare.h"

#include "absl/time/clock.h"
#include "common/base/status.h"
#include "common/base/text.h"
#include "common/base/version.h"
#include "common/job/features.h"
#include "common/job/reflection.h"
#include "common/storage/job_files.h"
#include "worker/data/cache.h"
#include "worker/data/column.h"
#include "worker/data/convert.h"
#include "worker/data/hash.h"
#include "worker/data/padded_ids.h"

namespace gradmesh::data {
namespace {

constexpr int64_t kLargestSummary = 64 << 20;

absl::StatusOr<std::string> DigestOfFile(FileSystem& files, const std::string& path) {
  GM_ASSIGN_OR_RETURN(const auto file, AsBadInput(files.Open(path)));
  Fingerprint fingerprint;
  GM_RETURN_IF_ERROR(ForEachPiece(*file, [&](std::string_view piece) { fingerprint.Add(piece); }));
  return fingerprint.Finish();
}

struct Identity {
  std::string key;
  v1::DataSummary sources;
};

// Computes the cache key. Paths are part of it, because a summary names the places of cells.
absl::StatusOr<Identity> Identify(FileSystem& files, const Request& request,
                                  const std::vector<InputFile>& inputs) {
  v1::DataSummary sources;
  for (const InputFile& input : inputs) {
    auto& source =
        input.split == kTrain ? *sources.add_train_sources() : *sources.add_eval_sources();
    source.set_path(Printable(input.path));
    GM_ASSIGN_OR_RETURN(*source.mutable_digest(), DigestOfFile(files, input.path));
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
    const v1::Feature::Text options = WordOptions(spec.features().at(name));
    if (!options.has_vocabulary()) continue;
    const absl::StatusOr<std::string> digest = DigestOfFile(files, options.vocabulary());
    GM_RETURN_IF_ERROR(AtField(ChildPath("data.features", name), digest.status()));
    key.AddPart(*digest);
  }
  return Identity{key.Finish(), std::move(sources)};
}

absl::StatusOr<v1::DataSummary> ReadWhole(FileSystem& files, const Request& request,
                                          const std::string& folder) {
  GM_ASSIGN_OR_RETURN(const std::string bytes,
                      ReadFile(files, JoinPath(folder, kSummaryFile), kLargestSummary));
  v1::DataSummary summary;
  if (!summary.ParseFromString(bytes) || summary.version() != kPreparedDataVersion ||
      summary.features_size() != std::ssize(request.features) ||
      !files.Exists(JoinPath(folder, job_files::kVocabularies)).value_or(false)) {
    return absl::DataLossError(absl::StrCat("the prepared data in ", folder, " is damaged"));
  }
  summary.set_directory(folder);
  for (const std::string& name : request.features) {
    for (const Split split : {kTrain, kEval}) {
      GM_RETURN_IF_ERROR(Column::Open(files, request.spec, summary, name, split).status());
    }
  }
  return summary;
}

}  // namespace

absl::StatusOr<v1::DataSummary> Prepare(FileSystem& files, Request request,
                                        const v1::Task::Prepare& options) {
  GM_ASSIGN_OR_RETURN(const std::vector<InputFile> inputs, ListInputs(files, request.spec));
  GM_ASSIGN_OR_RETURN(const Identity identity, Identify(files, request, inputs));
  const Cache cache(files, options);
  const std::string folder = cache.FolderOf(identity.key);
  const auto fill = [&](const std::string& draft) -> absl::Status {
    request.report = [&, report = request.report,
                      marked = absl::Now()](const v1::ReadProgress& progress) mutable {
      report(progress);
      if (absl::Now() - marked < absl::Minutes(1)) return;
      marked = absl::Now();
      cache.MarkUsed(draft);
    };
    GM_ASSIGN_OR_RETURN(v1::DataSummary summary, Convert(files, request, inputs, draft));
    summary.set_directory(draft);
    if (!request.is_inference) {
      GM_RETURN_IF_ERROR(CheckMasksOfPaddedIds(files, request.spec, summary));
    }
    summary.clear_directory();
    // If a file has changed meanwhile, its rows must not be cached under the old contents' key.
    GM_ASSIGN_OR_RETURN(const Identity after, Identify(files, request, inputs));
    if (after.key != identity.key) {
      return BadField("data", "a file changed while it was being read; wait until it is complete");
    }
    return WriteFile(files, JoinPath(draft, kSummaryFile), summary.SerializeAsString());
  };

  cache.MarkUsed(folder);
  // Evicting first makes room for the new data.
  cache.Evict();
  GM_ASSIGN_OR_RETURN(const bool was_there, files.Exists(folder));
  absl::StatusOr<v1::DataSummary> summary = ReadWhole(files, request, folder);
  if (!summary.ok()) {
    if (was_there) cache.Remove(folder);
    GM_RETURN_IF_ERROR(cache.Fill(identity.key, fill));
    cache.MarkUsed(folder);
    cache.Evict();
    summary = ReadWhole(files, request, folder);
  }
  if (summary.ok()) summary->MergeFrom(identity.sources);
  return summary;
}

}  // namespace gradmesh::data
