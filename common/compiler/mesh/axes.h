#ifndef GRADMESH_COMMON_COMPILER_MESH_AXES_H_
#define GRADMESH_COMMON_COMPILER_MESH_AXES_H_

#include <compare>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "gradmesh/v1/plan.pb.h"

// The device mesh arranges a job's ranks in a grid with named axes, as PyTorch's DeviceMesh and
// JAX's Mesh do. The axes are the fields of v1::Mesh. Ranks fill the grid in row-major order, so
// neighbouring ranks, which tend to share a host, differ along the last axis.
namespace gradmesh {

// Names an axis in code. Its value is the position of its field in v1::Mesh.
enum class MeshAxis { kData, kModel };

// A set of mesh axes. It says over which axes a tensor is sharded, or which ranks form a process
// group: those whose coordinates differ only along these axes.
class AxisSet {
 public:
  AxisSet() = default;
  // A single axis converts to a set, so that callers can write GroupSize(mesh, MeshAxis::kModel).
  AxisSet(MeshAxis axis)  // NOLINT(google-explicit-constructor)
      : bits_(1U << static_cast<int>(axis)) {}

  static AxisSet All();
  // Lists every set of axes, with the empty set first.
  static std::vector<AxisSet> EverySubset();

  // A job file writes a set as its axes joined by "+", and the empty set as "unsharded".
  static std::optional<AxisSet> FromName(std::string_view name);
  std::string Name() const;

  // A Plan stores a set as a v1::Axes. Only the accessors in layout.h need these two.
  static AxisSet FromStored(v1::Axes stored) { return AxisSet(stored); }
  v1::Axes ToStored() const { return static_cast<v1::Axes>(bits_); }

  bool Overlaps(AxisSet other) const { return (bits_ & other.bits_) != 0; }
  AxisSet Complement() const { return AxisSet(All().bits_ & ~bits_); }
  AxisSet operator|(AxisSet other) const { return AxisSet(bits_ | other.bits_); }
  auto operator<=>(const AxisSet&) const = default;

 private:
  explicit AxisSet(unsigned bits) : bits_(bits) {}

  unsigned bits_ = 0;
};

// Returns how many ranks each process group along `axes` has.
int GroupSize(const v1::Mesh& mesh, AxisSet axes);
// Returns the position of `rank` within its own process group along `axes`.
int IndexInGroup(const v1::Mesh& mesh, AxisSet axes, int rank);
// Returns the members of the process group of `rank`, in the order of their positions.
std::vector<int> GroupOf(const v1::Mesh& mesh, AxisSet axes, int rank);

// Returns the world size.
inline int RankCount(const v1::Mesh& mesh) { return GroupSize(mesh, AxisSet::All()); }

// Returns text such as "data=2,model=1", which is also what --mesh takes.
std::string FormatMesh(const v1::Mesh& mesh);

}  // namespace gradmesh

#endif  // GRADMESH_COMMON_COMPILER_MESH_AXES_H_
