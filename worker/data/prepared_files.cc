#include "worker/data/prepared_files.h"

#include "worker/data/hash.h"

namespace gradmesh::data {

// The name is hashed because it may hold any character.
std::string FeatureFileName(std::string_view feature, Split split, std::string_view part) {
  return absl::StrFormat("%s-%016x.%s", split == kTrain ? "train" : "eval", StableHash(feature),
                         part);
}

std::string FeatureFiles::Path(Split split, std::string_view part) const {
  return JoinPath(directory, FeatureFileName(name, split, part));
}

}  // namespace gradmesh::data
