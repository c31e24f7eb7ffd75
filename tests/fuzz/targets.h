#ifndef GRADMESH_TESTS_FUZZ_TARGETS_H_
#define GRADMESH_TESTS_FUZZ_TARGETS_H_

#include <span>
#include <string>
#include <string_view>
#include <vector>

#include "absl/status/statusor.h"

// The fuzz targets. Each runs a parser on arbitrary bytes, and checks the parser's invariants.
namespace gradmesh::fuzz {

// Holds whether the parser accepted the bytes, or an error that names the violated invariant.
using Verdict = absl::StatusOr<bool>;

struct Target {
  std::string_view name;
  Verdict (*check)(std::string_view bytes);
  // Returns valid inputs, which start the fuzzer's corpus.
  std::vector<std::string> (*seeds)();
};

std::span<const Target> Targets();
// Returns null if no target has that name.
const Target* FindTarget(std::string_view name);

// These functions wrap a header or a manifest in a whole file of its format.
std::string SafetensorsFile(std::string_view header, int64_t data_bytes);
std::string CheckpointManifestFile(std::string_view json);

}  // namespace gradmesh::fuzz

#endif  // GRADMESH_TESTS_FUZZ_TARGETS_H_
