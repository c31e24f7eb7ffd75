#include "worker/data/prepared_files.h"

#include "worker/data/hash.h"

namespace gradmesh::data {

// The name is hashed because it may hold any character.
std::string FeatureFiles::Path(Split split, std::string_view part) const {
  return JoinPath(directory, absl::StrFormat("%s-%016x.%s", split == kTrain ? "train" : "eval",
                                             StableHash(name), part));
}

}  // namespace gradmesh::data
