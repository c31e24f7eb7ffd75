// Loads a YAML job file, applies `--set` to it, and points errors at its lines.

#ifndef GRADMESH_COMMON_JOB_JOB_FILE_H_
#define GRADMESH_COMMON_JOB_JOB_FILE_H_

#include <map>
#include <optional>
#include <string>
#include <string_view>

#include "absl/status/statusor.h"
#include "gradmesh/v1/job.pb.h"

namespace gradmesh {

// A JobSpec that remembers where each of its fields was written. All errors are INVALID_ARGUMENT.
class JobFile {
 public:
  static absl::StatusOr<JobFile> Load(const std::string& path);
  // `path` names the text in messages, and relative paths start from its folder. If `variables` is
  // given, ${NAME} is looked up there instead of in this process's environment.
  static absl::StatusOr<JobFile> Parse(
      const std::string& text, const std::string& path,
      std::optional<std::map<std::string, std::string>> variables = std::nullopt);

  // Replaces the part at a dotted path, such as "model.layers.0.dense.units", by a YAML value.
  // Paths in the value are relative to the working directory. Messages call the change `origin`.
  absl::Status Set(std::string_view dotted_path, const std::string& yaml, std::string_view origin);

  // Returns the job as it was written, without defaults or validation; see ResolveJob.
  const v1::JobSpec& spec() const { return spec_; }

  // If an error is marked with a field, puts the field's file, line and name before its message.
  absl::Status Locate(const absl::Status& status) const;

 private:
  explicit JobFile(const std::string& path) : places_({{"", path}}) {}

  v1::JobSpec spec_;
  std::map<std::string, std::string> places_;  // This maps a field's path to its "FILE:LINE".
};

}  // namespace gradmesh

#endif  // GRADMESH_COMMON_JOB_JOB_FILE_H_
