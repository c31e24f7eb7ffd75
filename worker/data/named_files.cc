#include "worker/data/named_files.h"

#include <set>

#include "common/base/status.h"
#include "common/job/media.h"
#include "worker/data/formats/media_cells.h"
#include "worker/data/formats/small_blocks.h"
#include "worker/data/hash.h"
#include "worker/data/media_inputs.h"
#include "worker/data/pipeline.h"

namespace gradmesh::data {
namespace {

std::vector<std::string> PathsIn(RowBlock& block, const ReadOptions& options) {
  std::vector<std::string> paths;
  for (int64_t row = 0; row < block.rows(); ++row) {
    for (size_t i = 0; i < options.wanted.size(); ++i) {
      if (!options.media.contains(options.wanted[i])) continue;
      std::string path = MediaPathIn(block.cells(row)[i], block.file()).value_or("");
      if (!path.empty()) paths.push_back(std::move(path));
    }
  }
  return paths;
}

absl::StatusOr<std::string> DigestOfFiles(FileSystem& files,
                                          const std::vector<std::string>& paths) {
  std::string digests;
  for (const std::string& path : paths) {
    const absl::StatusOr<std::string> bytes = ReadFile(files, path, kLongestRow);
    if (IsOutage(bytes.status())) return bytes.status();
    // A file that cannot be read makes a bad row, until it can.
    Fingerprint fingerprint;
    if (bytes.ok()) fingerprint.AddPart(*bytes);
    digests += fingerprint.Finish();
  }
  return digests;
}

}  // namespace

absl::StatusOr<std::string> DigestOfNamedFiles(FileSystem& files, const InputFile& input,
                                               const ReadOptions& options, int threads) {
  Fingerprint fingerprint;
  if (input.folder != nullptr) {
    for (const std::string& path : input.folder->paths) {
      fingerprint.AddPart(std::string_view(path).substr(input.folder->root.size()));
      fingerprint.AddPart(WantsClasses(options) ? input.folder->ClassOf(path) : "");
    }
  }
  GM_ASSIGN_OR_RETURN(auto source, OpenInput(files, input, options));
  std::vector<absl::StatusOr<std::string>> digests(threads);
  GM_RETURN_IF_ERROR(ForEachBlock(
      *InSmallBlocks(std::move(source)), threads,
      [&](RowBlock& block, int thread) {
        digests[thread] = DigestOfFiles(files, PathsIn(block, options));
      },
      [&](RowBlock& /*block*/, int thread, double /*share*/) {
        if (digests[thread].ok()) fingerprint.Add(*digests[thread]);
        return digests[thread].status();
      }));
  return fingerprint.Finish();
}

std::vector<std::string> ListNamedFiles(const v1::DataSpec& spec) {
  FileSystem& files = LocalFileSystem();
  ReadOptions options = {.spec = spec};
  for (const auto& [name, feature] : spec.features()) {
    if (IsMedia(feature)) options.media.insert(feature.column());
  }
  options.wanted.assign(options.media.begin(), options.media.end());
  std::set<std::string> named;
  const auto add = [&](RowBlock& block, int /*thread*/, double /*share*/) {
    for (std::string& path : PathsIn(block, options)) named.insert(std::move(path));
    return absl::OkStatus();
  };
  for (const InputFile& input : ListInputs(files, spec).value_or(std::vector<InputFile>())) {
    if (input.folder != nullptr) continue;
    const OpenedSource source = OpenInput(files, input, options);
    if (!source.ok()) continue;
    ForEachBlock(**source, /*threads=*/2, [](RowBlock&, int) {}, add).IgnoreError();
  }
  std::erase_if(named, [&](const std::string& path) {
    return IsUrl(path) || !IsUtf8(path) || !files.Open(path).ok() ||
           !MediaKindOfFile(files, path).value_or(std::nullopt);
  });
  return {named.begin(), named.end()};
}

}  // namespace gradmesh::data
