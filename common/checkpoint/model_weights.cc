#include "common/checkpoint/model_weights.h"

#include <algorithm>
#include <array>

#include "absl/strings/str_format.h"
#include "common/base/status.h"
#include "common/compiler/ir/analysis.h"
#include "common/compiler/ir/variable_names.h"
#include "common/storage/job_files.h"
#include "common/storage/weight_files.h"
#include "nlohmann/json.hpp"

namespace gradmesh::checkpoint {
namespace {

constexpr int64_t kDefaultShardBytes = 5'000'000'000;

safetensors::Index ModelTensors(const v1::Program& program) {
  safetensors::Index index;
  for (const v1::Variable& variable : program.variables()) {
    for (const std::string& name : StoredNamesOf(variable)) {
      const bool is_narrow = variable.type() == v1::FLOAT16 || variable.type() == v1::BFLOAT16;
      index[name] = {TypeName(is_narrow ? v1::FLOAT32 : variable.type()),
                     {variable.shape().begin(), variable.shape().end()}};
    }
  }
  return index;
}

}  // namespace

std::string TypeName(v1::DataType type) {
  static constexpr std::array kNames = {"F32",  "F32", "F64", "F16", "BF16", "I64", "I32",
                                        "BOOL", "U8",  "I8",  "I16", "C64",  "C128"};
  static_assert(kNames.size() == v1::DataType_ARRAYSIZE);
  return kNames.at(type);
}

absl::StatusOr<safetensors::FileWriter> WeightsFile::Create(FileSystem& files,
                                                            const std::string& directory,
                                                            const v1::DataSummary& data) const {
  // Older versions of transformers refuse metadata that names no format.
  safetensors::Metadata metadata = {{"format", "pt"}};
  // The digest keeps these weights from being mistaken for those of other vocabularies.
  const auto has_vocabulary = [](const auto& each) {
    return !each.second.vocabulary_owner().empty();
  };
  if (std::ranges::any_of(data.features(), has_vocabulary)) {
    metadata[kEncodingDigestKey] = data.encoding_digest();
  }
  return safetensors::FileWriter::Create(files, JoinPath(directory, name), tensors, metadata);
}

std::vector<WeightsFile::Slab> WeightsFile::Slabs(const v1::Program& program) const {
  std::map<std::string, int> variables;
  for (int i = 0; i < program.variables_size(); ++i) {
    for (const std::string& stored : StoredNamesOf(program.variables(i))) variables[stored] = i;
  }
  std::vector<Slab> slabs;
  for (const std::string& tensor : safetensors::InFileOrder(tensors)) {
    for (Box& box : gradmesh::Slabs(Box::Whole(tensors.at(tensor).shape))) {
      slabs.push_back({variables.at(tensor), std::move(box)});
    }
  }
  return slabs;
}

std::vector<WeightsFile> PlanWeightsFiles(const v1::JobSpec& spec, const v1::Program& program) {
  const int64_t limit = spec.checkpoint().has_model_shard_bytes()
                            ? spec.checkpoint().model_shard_bytes()
                            : kDefaultShardBytes;
  std::vector<WeightsFile> weights(1);
  int64_t filled = 0;
  for (const auto& [name, entry] : ModelTensors(program)) {
    if (filled > 0 && safetensors::BytesOf(entry) > limit - filled) {
      weights.emplace_back();
      filled = 0;
    }
    weights.back().tensors[name] = entry;
    filled += safetensors::BytesOf(entry);
  }
  for (size_t i = 0; i < weights.size(); ++i) {
    weights[i].name = weights.size() == 1 ? std::string(job_files::kWeights)
                                          : absl::StrFormat("model-%05d-of-%05d.safetensors", i + 1,
                                                            weights.size());
    safetensors::LayOut(weights[i].tensors);
  }
  return weights;
}

std::vector<std::string> NamesOf(const std::vector<WeightsFile>& weights) {
  std::vector<std::string> names(weights.size());
  std::ranges::transform(weights, names.begin(), &WeightsFile::name);
  if (weights.size() > 1) names.emplace_back(job_files::kWeightsIndex);
  return names;
}

absl::Status WriteWeightsIndex(FileSystem& files, const std::string& directory,
                               const std::vector<WeightsFile>& weights) {
  if (weights.size() < 2) return absl::OkStatus();
  nlohmann::json index;
  int64_t total = 0;
  for (const WeightsFile& file : weights) {
    for (const auto& [name, entry] : file.tensors) {
      index["weight_map"][name] = file.name;
      total += safetensors::BytesOf(entry);
    }
  }
  index["metadata"]["total_size"] = total;
  return WriteFile(files, JoinPath(directory, job_files::kWeightsIndex), index.dump(2) + "\n");
}

absl::StatusOr<bool> HasWeights(FileSystem& files, const std::string& directory) {
  GM_ASSIGN_OR_RETURN(const bool is_whole, files.Exists(JoinPath(directory, job_files::kWeights)));
  if (is_whole) return true;
  return files.Exists(JoinPath(directory, job_files::kWeightsIndex));
}

}  // namespace gradmesh::checkpoint
