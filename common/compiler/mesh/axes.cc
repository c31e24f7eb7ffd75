#include "common/compiler/mesh/axes.h"

#include <array>
#include <cstdint>

#include "absl/strings/str_cat.h"
#include "absl/strings/str_join.h"

namespace gradmesh {
namespace {

struct NamedAxis {
  MeshAxis axis;
  std::string_view name;
  int32_t (v1::Mesh::*size)() const;
};

// The axes are listed from the outermost to the innermost.
constexpr auto kNamedAxes = std::to_array<NamedAxis>({
    {MeshAxis::kData, "data", &v1::Mesh::data},
    {MeshAxis::kModel, "model", &v1::Mesh::model},
});

}  // namespace

AxisSet AxisSet::All() { return AxisSet((1U << kNamedAxes.size()) - 1); }

std::vector<AxisSet> AxisSet::EverySubset() {
  std::vector<AxisSet> subsets;
  for (unsigned bits = 0; bits <= All().bits_; ++bits) subsets.push_back(AxisSet(bits));
  return subsets;
}

std::optional<AxisSet> AxisSet::FromName(std::string_view name) {
  for (const AxisSet axes : EverySubset()) {
    if (axes.Name() == name) return axes;
  }
  return std::nullopt;
}

std::string AxisSet::Name() const {
  std::vector<std::string_view> names;
  for (const NamedAxis& named : kNamedAxes) {
    if (Overlaps(named.axis)) names.push_back(named.name);
  }
  return names.empty() ? "unsharded" : absl::StrJoin(names, "+");
}

int GroupSize(const v1::Mesh& mesh, AxisSet axes) {
  int size = 1;
  for (const NamedAxis& named : kNamedAxes) {
    if (axes.Overlaps(named.axis)) size *= (mesh.*named.size)();
  }
  return size;
}

int IndexInGroup(const v1::Mesh& mesh, AxisSet axes, int rank) {
  int index = 0;
  int stride = RankCount(mesh);
  for (const NamedAxis& named : kNamedAxes) {
    const int size = (mesh.*named.size)();
    stride /= size;
    if (axes.Overlaps(named.axis)) index = index * size + rank / stride % size;
  }
  return index;
}

std::vector<int> GroupOf(const v1::Mesh& mesh, AxisSet axes, int rank) {
  const AxisSet fixed = axes.Complement();
  std::vector<int> members;
  for (int other = 0; other < RankCount(mesh); ++other) {
    if (IndexInGroup(mesh, fixed, other) == IndexInGroup(mesh, fixed, rank)) {
      members.push_back(other);
    }
  }
  return members;
}

std::string FormatMesh(const v1::Mesh& mesh) {
  return absl::StrJoin(kNamedAxes, ",", [&](std::string* out, const NamedAxis& named) {
    absl::StrAppend(out, named.name, "=", (mesh.*named.size)());
  });
}

}  // namespace gradmesh
