#include "tests/fuzz/targets.h"

#include <algorithm>

#include "tests/fuzz/checks.h"

namespace gradmesh::fuzz {

std::span<const Target> Targets() {
  static const std::vector<Target> all = [] {
    std::vector<Target> targets;
    for (const auto group : {DataTargets, JobTargets, MediaTargets, StoredTargets}) {
      std::ranges::copy(group(), std::back_inserter(targets));
    }
    return targets;
  }();
  return all;
}

const Target* FindTarget(std::string_view name) {
  const auto found = std::ranges::find(Targets(), name, &Target::name);
  return found == Targets().end() ? nullptr : &*found;
}

}  // namespace gradmesh::fuzz
