#include "common/checkpoint/model_files.h"

#include <algorithm>
#include <bit>
#include <span>
#include "absl/cleanup/cleanup.h"
#include "common/base/status.h"
#include "common/base/text.h"
#include "common/base/version.h"
#include "common/checkpoint/model_config.h"
#include "common/checkpoint/reader.h"
#include "common/checkpoint/redaction.h"
#include "common/job/prepared_manifest.h"
#include "common/job/reflection.h"
#include "common/storage/job_files.h"
#include "gradmesh/v1/model.pb.h"

namespace gradmesh::checkpoint {
namespace {

// A model's weights file stores 16-bit floats as float32.
void ToFloat32(v1::DataType type, std::string& bytes) {
  const auto convert = [&]<typename T>(auto widen) {
    const std::span values(reinterpret_cast<const T*>(bytes.data()), bytes.size() / sizeof(T));
    std::string floats(values.size() * sizeof(float), '\0');
    std::ranges::transform(values, reinterpret_cast<float*>(floats.data()), widen);
    bytes = std::move(floats);
  };
  const auto cast = [](auto value) { return static_cast<float>(value); };
  if (type == v1::FLOAT16) convert.operator()<_Float16>(cast);
  if (type == v1::BFLOAT16) {
    convert.operator()<uint16_t>([](uint32_t bits) { return std::bit_cast<float>(bits << 16); });
  }
}

absl::Status ExportWeights(Reader& reader, const v1::Program& program, bool best,
                           const WeightsFile& file, safetensors::FileWriter& writer) {
  std::string bytes;
  for (const auto& [position, box] : file.Slabs(program)) {
    const v1::Variable& variable = program.variables(position);
    const std::string type = TypeName(variable.type());
    bytes.resize(box.elements() * safetensors::ElementBytes(type));
    GM_RETURN_IF_ERROR(
        reader.Read((best ? BestOf : WeightsOf)(variable.name()), type, box, bytes.data()));
    ToFloat32(variable.type(), bytes);
    GM_RETURN_IF_ERROR(writer.Append(bytes));
  }
  return writer.Commit();
}

}  // namespace

std::vector<std::string> ModelFiles(const v1::JobSpec& spec, const v1::Program& program) {
  std::vector<std::string> names;
  if (spec.apply().task() == "predict") names.emplace_back(job_files::kPredictions);
  if (spec.has_apply()) return names;
  for (const std::string& path : spec.model().attachments()) names.push_back(FileName(path));
  names.insert(names.end(), job_files::kModel.begin(), job_files::kModel.end() - 1);
  std::ranges::copy(NamesOf(PlanWeightsFiles(spec, program)), std::back_inserter(names));
  return names;
}

absl::StatusOr<Description> ReadAttachments(FileSystem& files, const v1::ModelSpec& model) {
  Description attached;
  int64_t bytes = 0;
  for (const std::string& path : model.attachments()) {
    GM_ASSIGN_OR_RETURN(std::string contents, ReadFile(files, path, kMostAttachedBytes));
    bytes += std::ssize(contents);
    if (bytes > kMostAttachedBytes) {
      return BadInput("with ", path, ", the attachments together exceed the limit of ",
                      FormatBytes(kMostAttachedBytes));
    }
    attached[FileName(path)] = std::move(contents);
  }
  return attached;
}

absl::StatusOr<Description> DescribeModel(FileSystem& files, const v1::JobSpec& spec,
                                          const v1::DataSummary& data, const v1::Program& program) {
  v1::ModelManifest manifest;
  manifest.set_version(kModelVersion);
  *manifest.mutable_job() = spec;
  *manifest.mutable_data() = data;
  GM_ASSIGN_OR_RETURN(Description description, ReadAttachments(files, spec.model()));
  NameClassesInConfig(spec, data, program, description);
  description.emplace(job_files::kModelManifest, ToJson(Redacted(std::move(manifest))));
  description.emplace(job_files::kProgram, program.SerializeAsString());
  GM_ASSIGN_OR_RETURN(description[std::string(job_files::kVocabularies)],
                      ReadPreparedFile(files, data.directory(), job_files::kVocabularies));
  return description;
}

absl::StatusOr<std::string> ExportModel(FileSystem& files, const std::string& checkpoint,
                                        const std::string& directory, bool best) {
  GM_ASSIGN_OR_RETURN(Reader reader, Reader::Open(files, checkpoint));
  Description description;
  for (const std::string& name : ModelFiles(reader.manifest().job())) {
    if (!job_files::IsFreeName(name) && std::ranges::count(job_files::kModel, name) == 0) {
      return absl::DataLossError(
          absl::StrCat(checkpoint, " lists an attachment with the reserved name ", Quoted(name)));
    }
    if (name == job_files::kWeights) continue;
    GM_ASSIGN_OR_RETURN(description[name], reader.ReadPlainFile(name));
  }
  std::string& manifest = description[std::string(job_files::kModelManifest)];
  manifest = RedactedModelManifest(manifest);
  v1::Program program;
  if (!program.ParseFromString(description[std::string(job_files::kProgram)])) {
    return absl::DataLossError(checkpoint + " has no Program");
  }
  const v1::JobSpec& job = reader.manifest().job();
  const std::vector<std::string> names = ModelFiles(job, program);
  for (const std::string& name : names) {
    GM_ASSIGN_OR_RETURN(const bool is_taken, files.Exists(JoinPath(directory, name)));
    if (is_taken) return BadInput(directory, " already has ", name, "; choose another --out");
  }
  absl::Cleanup remove_all = [&] {
    for (const std::string& name : names) files.RemoveAll(JoinPath(directory, name)).IgnoreError();
  };
  for (const auto& [name, contents] : description) {
    GM_RETURN_IF_ERROR(WriteFile(files, JoinPath(directory, name), contents));
  }
  const std::vector<WeightsFile> weights = PlanWeightsFiles(job, program);
  for (const WeightsFile& file : weights) {
    GM_ASSIGN_OR_RETURN(auto writer, file.Create(files, directory, reader.manifest().data()));
    GM_RETURN_IF_ERROR(ExportWeights(reader, program, best, file, writer));
  }
  GM_RETURN_IF_ERROR(WriteWeightsIndex(files, directory, weights));
  std::move(remove_all).Cancel();
  return JoinPath(directory, names.back());
}

}  // namespace gradmesh::checkpoint
