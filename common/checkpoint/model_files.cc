#include "common/checkpoint/model_files.h"

#include <algorithm>
#include <array>
#include <bit>
#include <span>
#include "absl/cleanup/cleanup.h"
#include "common/base/status.h"
#include "common/base/version.h"
#include "common/checkpoint/reader.h"
#include "common/job/reflection.h"
#include "common/storage/job_files.h"
#include "gradmesh/v1/model.pb.h"

namespace gradmesh::checkpoint {
namespace {

// A model has all floats as float32.
void ToFloat32(v1::DataType type, std::string& bytes) {
  const auto convert = [&]<typename T>(auto widen) {
    const std::span values(reinterpret_cast<const T*>(bytes.data()), bytes.size() / sizeof(T));
    std::string floats(values.size() * sizeof(float), '\0');
    std::ranges::transform(values, reinterpret_cast<float*>(floats.data()), widen);
    bytes = std::move(floats);
  };
  const auto cast = [](auto value) { return static_cast<float>(value); };
  if (type == v1::FLOAT64) convert.operator()<double>(cast);
  if (type == v1::FLOAT16) convert.operator()<_Float16>(cast);
  if (type == v1::BFLOAT16) {
    convert.operator()<uint16_t>([](uint32_t bits) { return std::bit_cast<float>(bits << 16); });
  }
}

absl::Status ExportWeights(Reader& reader, const v1::Program& program, File& file) {
  safetensors::Index index;
  for (const v1::Variable& variable : program.variables()) {
    const bool is_float = variable.type() <= v1::BFLOAT16;
    index[variable.name()] = {TypeName(is_float ? v1::FLOAT32 : variable.type()),
                              {variable.shape().begin(), variable.shape().end()}};
  }
  GM_RETURN_IF_ERROR(file.Resize(0));
  GM_RETURN_IF_ERROR(file.WriteAt(0, safetensors::LayOut(index)));
  std::string bytes;
  for (const v1::Variable& variable : program.variables()) {
    const std::string type = TypeName(variable.type());
    for (const Box& slab : Slabs(Box::Whole(variable.shape()))) {
      bytes.resize(slab.elements() * safetensors::ElementBytes(type));
      GM_RETURN_IF_ERROR(reader.Read(WeightsOf(variable.name()), type, slab, bytes.data()));
      ToFloat32(variable.type(), bytes);
      GM_RETURN_IF_ERROR(
          safetensors::WriteSlice(file, index.at(variable.name()), slab, bytes.data()));
    }
  }
  return file.Sync();
}

}  // namespace

std::string TypeName(v1::DataType type) {
  static constexpr std::array kNames = {"F32", "F32", "F64", "F16", "BF16", "I64", "I32", "BOOL"};
  static_assert(kNames.size() == v1::DataType_ARRAYSIZE);
  return kNames.at(type);
}

absl::StatusOr<Description> DescribeModel(FileSystem& files, const v1::JobSpec& spec,
                                          const v1::DataSummary& data, const v1::Program& program) {
  v1::ModelManifest manifest;
  manifest.set_version(kModelVersion);
  *manifest.mutable_job() = spec;
  *manifest.mutable_data() = data;
  manifest.mutable_data()->clear_directory();
  Description description = {{job_files::kModelManifest, ToJson(manifest)},
                             {job_files::kProgram, program.SerializeAsString()}};
  GM_ASSIGN_OR_RETURN(
      description[job_files::kVocabularies],
      ReadFile(files, JoinPath(data.directory(), job_files::kVocabularies), INT64_MAX));
  return description;
}

absl::Status ExportModel(FileSystem& files, const std::string& checkpoint,
                         const std::string& directory) {
  GM_ASSIGN_OR_RETURN(Reader reader, Reader::Open(files, checkpoint));
  Description description;
  for (const std::string_view name : job_files::kModel) {
    if (name == job_files::kWeights) continue;
    GM_ASSIGN_OR_RETURN(description[name], reader.ReadPlainFile(name));
  }
  v1::Program program;
  if (!program.ParseFromString(description[job_files::kProgram])) {
    return absl::DataLossError(checkpoint + " has no Program");
  }
  GM_RETURN_IF_ERROR(files.MakeDirectories(directory));
  const std::string weights = JoinPath(directory, job_files::kWeights);
  const std::string draft = weights + ".draft";
  const absl::Cleanup remove_draft = [&] { files.RemoveAll(draft).IgnoreError(); };
  GM_ASSIGN_OR_RETURN(const auto file, files.Open(draft, FileSystem::Mode::kWrite));
  GM_RETURN_IF_ERROR(ExportWeights(reader, program, *file));
  for (const auto& [name, contents] : description) {
    GM_RETURN_IF_ERROR(WriteFile(files, JoinPath(directory, name), contents));
  }
  GM_RETURN_IF_ERROR(files.Rename(draft, weights));
  return files.SyncDirectory(directory);
}

}  // namespace gradmesh::checkpoint
