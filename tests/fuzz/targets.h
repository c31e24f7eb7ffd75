#ifndef GRADMESH_TESTS_FUZZ_TARGETS_H_
#define GRADMESH_TESTS_FUZZ_TARGETS_H_

#include <span>
#include <string>
#include <string_view>
#include <vector>

#include "absl/status/statusor.h"

// What each of our parsers promises for any bytes at all.
namespace gradmesh::fuzz {

// Whether the parser accepts the bytes. An error names a promise that it has broken.
using Verdict = absl::StatusOr<bool>;

struct Target {
  std::string_view name;
  Verdict (*check)(std::string_view bytes);
  // Inputs that it accepts.
  std::vector<std::string> (*seeds)();
};

std::span<const Target> Targets();
// Null if there is none.
const Target* FindTarget(std::string_view name);

// Whole files around their inner parts.
std::string SafetensorsFile(std::string_view header, int64_t data_bytes);
std::string CheckpointManifestFile(std::string_view json);

}  // namespace gradmesh::fuzz

#endif  // GRADMESH_TESTS_FUZZ_TARGETS_H_
