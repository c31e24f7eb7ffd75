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

// What the model does with a feature, as far as that decides how its cells are encoded.
struct FeatureUse {
  // All fields, for the key of the cache.
  std::string ToString() const;

  // For a label: the classes that its head has room for, or 0; and the model's names for them.
  int64_t classes = 0;
  std::vector<std::string> class_names;
  // The labels that are no class, and the id that they get.
  std::vector<std::string> ignored_labels;
  int64_t ignored_id = -1;
  // The model's own loss ignores that id, so lists are padded with it.
  bool pads_with_ignored_id = false;
  bool has_class_weights = false;
  // The feature that masks this label in all its losses. Masked cells get `ignored_id` too.
  std::string mask;

  // For ids that a table of no stated size looks up: the first of the features that must agree on
  // that size.
  std::string sized_with;
  // The fewest rows among its tables of a stated size.
  std::optional<int64_t> stated_rows;
  // The most rows that the weights or the Program have for its other tables.
  int64_t saved_rows = 0;
  // Whether the feature's longest row sizes a table of positions, and that table's saved rows.
  bool sizes_positions = false;
  int64_t saved_positions = 0;

  // What a trained model does with a list of ids that is not as long as all those of training were.
  enum OtherLengths { kPadsShorter, kRefuses, kTakesAny };
  OtherLengths other_lengths = kPadsShorter;
};

// One for each feature of the job. `model` is that of the job, or of the one that has trained the
// model to apply. `class_names` count if the Program has none.
using FeatureUses = std::map<std::string, FeatureUse>;
absl::StatusOr<FeatureUses> FindFeatureUses(const v1::JobSpec& spec, const v1::ModelSpec& model,
                                            const v1::Prepared& prepared,
                                            std::vector<std::string> class_names);

}  // namespace gradmesh::data

#endif  // GRADMESH_WORKER_DATA_FEATURE_USES_H_
