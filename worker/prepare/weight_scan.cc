#include "worker/prepare/weight_scan.h"

#include <algorithm>
#include <bit>
#include <cmath>
#include <cstring>
#include <limits>
#include <set>

#include "absl/crc/crc32c.h"
#include "common/base/status.h"
#include "common/base/text.h"
#include "common/compiler/ir/variable_names.h"
#include "worker/data/hash.h"

namespace gradmesh::prepare {
namespace {

constexpr int64_t kScanBlockBytes = 1 << 20;

// Without their signs, floats have the order of their bits, in which NaN comes after infinity.
template <typename Bits>
uint64_t LargestBits(std::string_view bytes) {
  Bits largest = 0;
  for (size_t at = 0; at < bytes.size(); at += sizeof(Bits)) {
    Bits bits = 0;
    std::memcpy(&bits, bytes.data() + at, sizeof(Bits));
    largest = std::max<Bits>(largest, bits & std::numeric_limits<Bits>::max());
  }
  return largest;
}

uint64_t LargestBitsOf(std::string_view type, std::string_view bytes) {
  if (type == "F64") return LargestBits<int64_t>(bytes);
  return type == "F32" ? LargestBits<int32_t>(bytes) : LargestBits<int16_t>(bytes);
}

double FloatOfBits(std::string_view type, uint64_t bits) {
  if (type == "F64") return std::bit_cast<double>(bits);
  if (type == "F16") return std::bit_cast<_Float16>(static_cast<uint16_t>(bits));
  return std::bit_cast<float>(static_cast<uint32_t>(type == "BF16" ? bits << 16 : bits));
}

// Returns the smallest magnitude that becomes infinite in a type.
double OverflowOf(v1::DataType type) {
  if (type == v1::FLOAT64) return std::numeric_limits<double>::infinity();
  if (type == v1::FLOAT16) return 0x1.ffep15;
  return type == v1::BFLOAT16 ? 0x1.ffp127 : 0x1.ffffffp127;
}

absl::Status VerifyWeightsFile(const File& file, const safetensors::TensorCrcs& crcs) {
  absl::Status status = safetensors::VerifyChecksum(file, crcs);
  if (!absl::IsDataLoss(status)) return status;
  return BadInput(status.message(), "; copy or download it again, or export it from a checkpoint");
}

}  // namespace

absl::StatusOr<ScannedWeights> ScanWeights(FileSystem& files, const v1::ModelSpec& model,
                                           SavedTensors tensors) {
  std::set<std::string> in_memory;
  for (const auto& [name, saved] : tensors) {
    if (saved.path.ends_with(kInMemorySuffix)) in_memory.emplace(FileName(saved.path));
  }
  data::Fingerprint fingerprint;
  for (const std::string& name : in_memory) fingerprint.AddPart(name);

  ScannedWeights scanned;
  std::map<std::string, safetensors::TensorCrcs> crcs;
  LastOpenFile opened(files);
  std::string block;
  for (const auto& [name, saved] : tensors) {
    GM_ASSIGN_OR_RETURN(const File* const file, AsBadInput(opened.Open(saved.path)));
    const std::string& type = saved.entry.type;
    const bool is_digested = !saved.path.ends_with(kInMemorySuffix);
    const bool is_float = safetensors::IsLoadableFloat(type);
    if (is_digested) {
      fingerprint.AddPart(absl::StrCat(name, " ", type, FormatShape(saved.entry.shape)));
    }
    absl::crc32c_t crc{0};
    uint64_t largest = 0;
    const int64_t size = safetensors::BytesOf(saved.entry);
    for (int64_t at = 0; at < size; at += kScanBlockBytes) {
      block.resize(std::min(kScanBlockBytes, size - at));
      GM_ASSIGN_OR_RETURN(const int64_t count, file->ReadAt(saved.entry.offset + at, block));
      if (count < std::ssize(block)) return BadInput(saved.path, " shrank while it was being read");
      if (is_digested) fingerprint.Add(block);
      if (is_float) largest = std::max(largest, LargestBitsOf(type, block));
      crc = absl::ExtendCrc32c(crc, block);
    }
    crcs[saved.path][name] = crc;
    if (is_float) scanned.largest[name] = FloatOfBits(type, largest);
  }

  for (const std::string& given : model.weights()) {
    GM_ASSIGN_OR_RETURN(const WeightFiles found, FindWeightFiles(files, given));
    for (const std::string& path : found.parts) {
      GM_ASSIGN_OR_RETURN(const File* const file, AsBadInput(opened.Open(path)));
      GM_RETURN_IF_ERROR(Annotate(path, VerifyWeightsFile(*file, crcs[path])));
    }
  }
  scanned.digest = fingerprint.Finish();
  scanned.tensors = std::move(tensors);
  return scanned;
}

absl::Status CheckFinite(const ScannedWeights& weights, const v1::Program& program,
                         bool is_exported) {
  for (const v1::Variable& variable : program.variables()) {
    const std::vector<std::string> names = StoredNamesOf(variable);
    const auto name = std::ranges::find_if(
        names, [&](const std::string& each) { return weights.tensors.contains(each); });
    if (name == names.end() || !weights.largest.contains(*name)) continue;
    const double largest = weights.largest.at(*name);
    const bool may_be_infinite = is_exported && !variable.trainable();
    if (!std::isnan(largest) && (may_be_infinite || largest < OverflowOf(variable.type()))) {
      continue;
    }
    std::string value = std::isnan(largest) ? "NaN" : "an infinity";
    if (std::isfinite(largest)) {
      value = absl::StrCat("a value of the magnitude ", FormatNumber(largest),
                           ", which is infinite in the variable's type");
    }
    return BadInput(weights.tensors.at(*name).path, ": the tensor ", Quoted(*name), " holds ",
                    value, "; repair these weights, or use an earlier copy of them");
  }
  return absl::OkStatus();
}

}  // namespace gradmesh::prepare
