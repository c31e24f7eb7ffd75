// The YAML parser behind JobFile, which most callers should use instead.

#ifndef GRADMESH_COMMON_JOB_YAML_READER_H_
#define GRADMESH_COMMON_JOB_YAML_READER_H_

#include <filesystem>
#include <map>
#include <optional>
#include <string>

#include "absl/status/statusor.h"
#include "google/protobuf/message.h"
#include "yaml-cpp/yaml.h"

namespace gradmesh {

// Reads the YAML shorthand of any part of a job into its message, by reflection. Errors are
// INVALID_ARGUMENT, and either name their line or are marked with a field.
class YamlReader {
 public:
  // Where the YAML text comes from.
  struct Source {
    std::string name;
    // Text from a command line has no line numbers to show.
    bool has_lines = true;
    std::filesystem::path directory;  // Relative paths start from here.
    // The values of ${NAME} in paths. If this is not set, they come from this process's
    // environment.
    std::optional<std::map<std::string, std::string>> variables;
  };

  // The reader records in `places` where each field is written. `places` must outlive it.
  YamlReader(Source source, std::map<std::string, std::string>& places)
      : source_(std::move(source)), places_(places) {}

  absl::StatusOr<YAML::Node> Parse(const std::string& text) const;

  absl::Status ReadMessage(const YAML::Node& node, google::protobuf::Message& message,
                           const std::string& path);
  absl::Status ReadField(const YAML::Node& node, google::protobuf::Message& message,
                         const google::protobuf::FieldDescriptor& field, const std::string& path);

  // Returns the field named `key`, or an error that suggests the nearest name.
  static absl::StatusOr<const google::protobuf::FieldDescriptor*> FindField(
      const google::protobuf::Message& message, const std::string& key);

 private:
  std::string PlaceOf(const YAML::Mark& mark) const;
  absl::Status ReadBareName(const std::string& name, google::protobuf::Message& message,
                            const std::string& path);
  absl::Status ReadMap(const YAML::Node& node, google::protobuf::Message& message,
                       const google::protobuf::FieldDescriptor& field, const std::string& path);
  // Sets the field, or adds an item if it is repeated.
  absl::Status ReadValue(const YAML::Node& node, google::protobuf::Message& message,
                         const google::protobuf::FieldDescriptor& field, const std::string& path);
  // Records where a mapping's key is written, and returns its field path. Refuses a repeated key.
  absl::StatusOr<std::string> EnterKey(const YAML::Node& key, const std::string& parent);
  absl::StatusOr<std::string> ResolvePath(const std::string& written) const;

  const Source source_;
  std::map<std::string, std::string>& places_;
  int values_read_ = 0;
};

}  // namespace gradmesh

#endif  // GRADMESH_COMMON_JOB_YAML_READER_H_
