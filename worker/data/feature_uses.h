// Finds out how the model uses each feature, before any data is read. The encoding depends on that:
// labels must get the model's class numbers, and ids must fit its embedding tables.

#ifndef GRADMESH_WORKER_DATA_FEATURE_USES_H_
#define GRADMESH_WORKER_DATA_FEATURE_USES_H_

#include <cstdint>
#include <map>
#include <optional>
#include <string>
#include <vector>

#include "absl/status/statusor.h"
#include "gradmesh/v1/job.pb.h"
#include "gradmesh/v1/task.pb.h"

namespace gradmesh::data {

// What the model does with one feature, as far as that decides how its cells are encoded.
struct FeatureUse {
  // Serializes every field, for the key of the cache. A new field must be added here.
  std::string ToString() const;

  // For a label, these give the number of classes that its head predicts (or 0), and the model's
  // names for them.
  int64_t classes = 0;
  std::vector<std::string> class_names;
  // These labels stand for no class, and are encoded as `ignored_id`.
  std::vector<std::string> ignored_labels;
  int64_t ignored_id = -1;
  // If true, the model's own loss ignores `ignored_id`, so lists are padded with it.
  bool pads_with_ignored_id = false;
  bool has_class_weights = false;
  // The feature that masks this label in all its losses. Masked cells get `ignored_id` too.
  std::string mask;

  // If an embedding table of no stated size looks these ids up, this names the first of the
  // features that must agree on its size.
  std::string sized_with;
  // The fewest rows among the feature's embedding tables that state a size.
  std::optional<int64_t> stated_rows;
  // The most rows that the initial weights or the Program have for its other embedding tables.
  int64_t saved_rows = 0;
  // Whether the feature's longest row sizes a position embedding, and the rows that the initial
  // weights have for that.
  bool sizes_positions = false;
  int64_t saved_positions = 0;

  // For an image or a sound, this is the shape of a row of the Program's input, with 0 for a size
  // that may vary. It is empty for a model of layers.
  std::vector<int64_t> input_shape;

  // What inference does with a list of ids of another length, if all the lists in training had the
  // same one.
  enum OtherLengths { kPadsShorter, kRefuses, kTakesAny };
  OtherLengths other_lengths = kPadsShorter;
};

// The use of each feature, by its name.
using FeatureUses = std::map<std::string, FeatureUse>;
// `model` is the job's own, or for inference that of the job that trained it. `class_names` are
// used if the Program names no classes.
absl::StatusOr<FeatureUses> FindFeatureUses(const v1::JobSpec& spec, const v1::ModelSpec& model,
                                            const v1::Prepared& prepared,
                                            std::vector<std::string> class_names);

}  // namespace gradmesh::data

#endif  // GRADMESH_WORKER_DATA_FEATURE_USES_H_
