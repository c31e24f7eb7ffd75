#ifndef GRADMESH_COMMON_COMPILER_FRONTEND_IGNORED_LABELS_H_
#define GRADMESH_COMMON_COMPILER_FRONTEND_IGNORED_LABELS_H_

#include <cstdint>
#include <optional>
#include <string>

#include "gradmesh/v1/job.pb.h"
#include "gradmesh/v1/program.pb.h"

// These functions decide which label a loss ignores (PyTorch's `ignore_index`), and pad labels with
// it.
namespace gradmesh {

// Returns whether a layer reads the feature, or the graph looks it up in an embedding table. Such
// labels must be padded with a valid id, whatever their loss ignores.
bool IndexesEmbeddingTable(const v1::ModelSpec& model, const v1::Graph& graph,
                           const std::string& feature);

// Returns the prepared value that marks a label as ignored by this loss: its `ignore_class`, or
// else the index that the exported module's own loss ignores in the same feature.
std::optional<int64_t> IgnoredLabel(const v1::LossSpec& loss, const v1::DataSpec& data,
                                    const v1::Graph& graph);

// Gives each `id` feature that holds labels, and states no `pad_value`, the ignored value as one.
// `graph` is that of the job's Program file, or empty.
void PadLabelsWithIgnored(const v1::JobSpec& spec, const v1::Graph& graph, v1::DataSpec& data);

}  // namespace gradmesh

#endif  // GRADMESH_COMMON_COMPILER_FRONTEND_IGNORED_LABELS_H_
