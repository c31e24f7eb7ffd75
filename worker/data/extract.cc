#include "worker/data/extract.h"

#include <filesystem>

#include "common/base/status.h"
#include "common/job/features.h"
#include "common/job/job_file.h"
#include "common/job/media.h"
#include "common/job/rules.h"
#include "nlohmann/json.hpp"
#include "worker/data/features/feature_set.h"
#include "worker/data/features/missing_values.h"
#include "worker/data/formats/media_cells.h"
#include "worker/data/formats/staged_rows.h"
#include "worker/data/input_files.h"
#include "worker/data/media_inputs.h"
#include "worker/data/named_files.h"
#include "worker/data/pipeline.h"

namespace gradmesh::data {
namespace {

absl::StatusOr<v1::DataSpec> ResolvedData(v1::DataSpec data) {
  // Validation requires training files, but the training rows may all be in the client's memory.
  const bool has_train = !data.train().empty();
  if (!has_train) *data.mutable_train() = data.eval();
  GM_RETURN_IF_ERROR(ApplyRules(data));
  GM_RETURN_IF_ERROR(ResolveData(data));
  if (!has_train) data.clear_train();
  return data;
}

// Staged rows lie in another folder than their file, at which relative paths start.
void MakePathsAbsolute(const ReadOptions& options, RowBlock& block) {
  for (size_t i = 0; i < options.wanted.size(); ++i) {
    for (int64_t row = 0; options.media.contains(options.wanted[i]) && row < block.rows(); ++row) {
      Cell& cell = block.cells(row)[i];
      const std::string path = MediaPathIn(cell, block.file()).value_or("");
      if (!path.empty()) cell = Cell::Text(block.Keep(path));
    }
  }
}

absl::Status ExtractFiles(FileSystem& files, const v1::DataSpec& data, const std::string& folder,
                          std::ostream& listing) {
  GM_ASSIGN_OR_RETURN(const v1::DataSpec spec, ResolvedData(data));
  GM_ASSIGN_OR_RETURN(const std::vector<InputFile> inputs, ListInputs(files, spec));
  ReadOptions options = {.spec = spec};
  for (const std::string& name : FeatureNames(spec)) {
    const v1::Feature& feature = spec.features().at(name);
    WantColumn(feature.column(), options);
    if (feature.has_number()) options.numeric.insert(feature.column());
    if (IsMedia(feature)) options.media.insert(feature.column());
  }
  GM_RETURN_IF_ERROR(CheckClassFolders(inputs, options));
  options.usual_marks = ShownMarks(files, inputs, options);
  const MissingValues missing_values(spec);
  BadRows bad_rows(spec.max_bad_rows());
  for (size_t i = 0; i < inputs.size(); ++i) {
    const std::string rows_file = JoinPath(folder, absl::StrCat(i, ".arrow"));
    StagedRowsWriter writer(rows_file);
    GM_ASSIGN_OR_RETURN(const auto source, OpenInput(files, inputs[i], options));
    GM_RETURN_IF_ERROR(ForEachBlock(
        *source, /*threads=*/2,
        [&](RowBlock& block, int) {
          missing_values.Clear(block);
          MakePathsAbsolute(options, block);
        },
        [&](RowBlock& block, int /*thread*/, double /*share*/) {
          GM_RETURN_IF_ERROR(bad_rows.Add(block));
          return writer.Add(block);
        }));
    GM_RETURN_IF_ERROR(writer.Finish(source->facts()));
    const nlohmann::json entry = {{"split", inputs[i].split == kTrain ? "train" : "eval"},
                                  {"pattern", inputs[i].pattern},
                                  {"path", Printable(inputs[i].path)},
                                  {"rows_file", FileName(rows_file)}};
    listing << entry.dump() << '\n';
  }
  return absl::OkStatus();
}

}  // namespace

absl::Status Extract(const std::string& job_path, std::ostream& listing) {
  GM_ASSIGN_OR_RETURN(const JobFile job, JobFile::Load(job_path));
  InputFiles files(AnyFileSystem());
  const absl::Status status = files.Explain(ExtractFiles(
      files, job.spec().data(), std::filesystem::path(job_path).parent_path(), listing));
  return status.ok() ? status : job.Locate(status);
}

absl::Status ExtractNamedFiles(const std::string& job_path, std::ostream& listing) {
  GM_ASSIGN_OR_RETURN(const JobFile job, JobFile::Load(job_path));
  const absl::StatusOr<v1::DataSpec> spec = ResolvedData(job.spec().data());
  if (!spec.ok()) return job.Locate(spec.status());
  for (const std::string& path : ListNamedFiles(*spec)) listing << nlohmann::json(path) << '\n';
  return absl::OkStatus();
}

}  // namespace gradmesh::data
