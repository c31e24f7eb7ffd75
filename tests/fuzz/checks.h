#ifndef GRADMESH_TESTS_FUZZ_CHECKS_H_
#define GRADMESH_TESTS_FUZZ_CHECKS_H_

#include <algorithm>
#include <initializer_list>
#include <string>
#include <vector>

#include "absl/log/absl_check.h"
#include "common/base/status.h"
#include "gradmesh/v1/data.pb.h"
#include "gradmesh/v1/job.pb.h"
#include "tests/doubles/crashing_file_system.h"
#include "tests/fuzz/targets.h"

#define GM_PROMISE(condition) \
  if (!(condition)) return absl::InternalError("this does not hold: " #condition)

// Helpers that the fuzz targets share.
namespace gradmesh::fuzz {

using Seeds = std::vector<std::string>;
using Codes = std::initializer_list<absl::StatusCode>;

inline Verdict Refused(const absl::Status& error,
                       Codes documented = {absl::StatusCode::kInvalidArgument}) {
  if (std::ranges::count(documented, error.code()) > 0 && !error.message().empty()) return false;
  return absl::InternalError("this error is not documented: " + error.ToString());
}

// A file system in memory, with a target's input files in the folder "/in".
class Disk {
 public:
  Disk() { ABSL_CHECK_OK(files_.MakeDirectories("/in")); }

  FileSystem& With(std::string_view name, std::string_view contents) {
    ABSL_CHECK_OK(WriteFile(files_, JoinPath("/in", name), contents));
    return files_;
  }

 private:
  doubles::CrashingFileSystem files_;
};

// Some targets take their options from the first byte.
inline size_t TakeByte(std::string_view& bytes) {
  if (bytes.empty()) return 0;
  const auto first = static_cast<uint8_t>(bytes[0]);
  bytes.remove_prefix(1);
  return first;
}

inline std::string WithByte(int first, std::string_view rest) {
  return static_cast<char>(first) + std::string(rest);
}

template <typename... Numbers>
std::string Packed(Numbers... numbers) {
  return (std::string(reinterpret_cast<const char*>(&numbers), sizeof(numbers)) + ...);
}

// Job returns one of two valid jobs, and Data the summary that preparing their data would give.
v1::JobSpec Job(size_t number);
v1::DataSummary Data();

std::vector<Target> DataTargets();
std::vector<Target> JobTargets();
std::vector<Target> MediaTargets();
std::vector<Target> StoredTargets();

}  // namespace gradmesh::fuzz

#endif  // GRADMESH_TESTS_FUZZ_CHECKS_H_
