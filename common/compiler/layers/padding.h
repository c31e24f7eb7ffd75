#ifndef GRADMESH_COMMON_COMPILER_LAYERS_PADDING_H_
#define GRADMESH_COMMON_COMPILER_LAYERS_PADDING_H_

#include <optional>

#include "absl/status/status.h"
#include "common/compiler/ir/graph_builder.h"
#include "gradmesh/v1/job.pb.h"

// Keeps the padding of a batch out of all results, so that each row gives what it would give alone.
//
// Along a padded axis, a row's real positions come first, and the rest hold arbitrary finite
// values. An operator that combines positions must either mask that rest, or ask for equal lengths.
// A rank then runs each batch in groups of rows that need no padding, which is slower.
namespace gradmesh::padding {

// Chooses the axes that count as padded: those of all lists that vary in length, unless the job
// keeps Keras's numbers for them.
void Begin(const v1::JobSpec& spec, GraphBuilder& graph);
// Records in the graph whether its batches may be padded. Refuses a model that needs both equal
// lengths and whole batches.
absl::Status Finish(const v1::JobSpec& spec, v1::Graph& graph, GraphBuilder& builder);
// Asks for equal lengths, unless the exported module that the graph holds ignores padding.
void NoteModule(const v1::DataSpec& data, GraphBuilder& graph);

// Asks for equal lengths in a trained graph if the data's rows vary in a length that was fixed in
// training, since the graph has no mask for it.
void NoteNewLengths(const v1::DataSummary& data, v1::Graph& trained);

bool IsPadded(const GraphBuilder& graph, const Dim& axis);
// Asks for equal lengths on behalf of the current layer, if this axis is padded.
void NeedEqualLengths(GraphBuilder& graph, const Dim& axis);

// Returns a BOOL [B, axis] that is true at the real positions. Returns nothing if the axis is not
// padded, or if its lengths are unknown; in that case it asks for equal lengths.
std::optional<Term> RealPositions(GraphBuilder& graph, const Dim& axis);
// Makes the lengths of a new axis known. `mask` is as RealPositions returns it.
void SetRealPositions(GraphBuilder& graph, const Term& mask);
// Whether the lengths of all padded axes of this shape are known.
bool HasKnownLengths(const GraphBuilder& graph, const Shape& shape);

// Returns a BOOL of this shape that is false wherever `mask` is, or any axis is padding.
std::optional<Term> Mask(GraphBuilder& graph, const Shape& shape,
                         const std::optional<Term>& mask = std::nullopt);
// The same for all axes of `x` but the last, with the mask that `x` has from `mask_zero`.
std::optional<Term> StepMask(GraphBuilder& graph, const Term& x);
// Returns `x` with this value in place of its padding.
Term Fill(GraphBuilder& graph, const Term& x, double value);

}  // namespace gradmesh::padding

#endif  // GRADMESH_COMMON_COMPILER_LAYERS_PADDING_H_
