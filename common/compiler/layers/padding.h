#ifndef GRADMESH_COMMON_COMPILER_LAYERS_PADDING_H_
#define GRADMESH_COMMON_COMPILER_LAYERS_PADDING_H_

#include <optional>

#include "absl/status/status.h"
#include "common/compiler/ir/graph_builder.h"
#include "gradmesh/v1/job.pb.h"

// These functions keep the padding of a batch out of all results, so that each row gives what it
// would give alone. BuildProgram calls Begin before it adds the model, and Finish after the losses.
//
// Along a padded axis, a row's real positions come first, and the rest hold arbitrary finite
// values. A layer that combines positions must either mask the rest, or call NeedEqualLengths. In
// that case a rank runs each batch in groups of rows of equal length, which is slower.
namespace gradmesh::padding {

// Chooses the axes that count as padded: those of all features that vary in length. A job exempts
// all of them with `mask_padding: false`, or an embedding's input with `mask_zero: false`. So does
// Graph.trains_on_padding by default, if the module computes all losses itself.
void Begin(const v1::JobSpec& spec, GraphBuilder& graph);
// Sets Graph.ignores_padding. Returns INVALID_ARGUMENT for a model that needs groups of equal
// length, but also batch statistics or a global value whose size follows those lengths.
absl::Status Finish(const v1::JobSpec& spec, v1::Graph& graph, GraphBuilder& builder);
// Asks for equal lengths, unless the exported module that the graph holds ignores padding or is
// meant to be trained on it.
void NoteModule(const v1::DataSpec& data, GraphBuilder& graph);

// Asks for equal lengths in a trained graph if the data's rows vary in a length that was fixed in
// training, since the graph has no mask for it.
void NoteNewLengths(const v1::DataSummary& data, v1::Graph& trained);

bool IsPadded(const GraphBuilder& graph, const Dim& axis);
// Asks for equal lengths on behalf of the current layer, if this axis is padded.
void NeedEqualLengths(GraphBuilder& graph, const Dim& axis);

// Returns a BOOL [B, axis] that is true at the real positions. Returns nothing if the axis is not
// padded, or if its lengths are unknown; in that case it asks for equal lengths.
std::optional<GraphValue> RealPositions(GraphBuilder& graph, const Dim& axis);
// Makes the lengths of a new axis known. `mask` is as RealPositions returns it.
void SetRealPositions(GraphBuilder& graph, const GraphValue& mask);
// Returns whether the lengths of all padded axes of this shape are known.
bool HasKnownLengths(const GraphBuilder& graph, const Shape& shape);

// Returns a BOOL of this shape that is false wherever `mask` is false or any axis is padding.
// Returns nothing if there is nothing to mask, or if it has to ask for equal lengths instead.
std::optional<GraphValue> Mask(GraphBuilder& graph, const Shape& shape,
                               const std::optional<GraphValue>& mask = std::nullopt);
// Returns the Mask of all axes of `x` but the last, joined with its mask from `mask_zero`.
std::optional<GraphValue> StepMask(GraphBuilder& graph, const GraphValue& x);
// Returns `x` with this value in place of its padding.
GraphValue Fill(GraphBuilder& graph, const GraphValue& x, double value);

}  // namespace gradmesh::padding

#endif  // GRADMESH_COMMON_COMPILER_LAYERS_PADDING_H_
