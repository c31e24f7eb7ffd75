// Infers and checks the shape of a dense feature.

#ifndef GRADMESH_WORKER_DATA_FEATURES_ROW_SHAPES_H_
#define GRADMESH_WORKER_DATA_FEATURES_ROW_SHAPES_H_

#include <array>
#include <cstdint>
#include <map>
#include <optional>
#include <string>
#include <vector>

#include "worker/data/features/column_writer.h"
#include "worker/data/features/encoder.h"

namespace gradmesh::data {

// Checks that the rows of a feature have compatible shapes, and writes the offset at which each
// list starts. It sees the rows in the file's order, on one thread at a time.
class RowShapes {
 public:
  struct Rules {
    // If set, lists are cut and padded to this length.
    std::optional<int64_t> length;
    // If true, a single value among lists counts as a list of one, and not as a fault.
    bool mixes = false;
    // If true, lists count as varying in length, even if these happen not to.
    bool varies = false;
    // If true, a list may be shorter than those of a model that was trained on only one length.
    bool pads = true;
  };

  RowShapes(const FeatureSetup& setup, Rules rules);

  // Rejects the rows whose shape does not fit the earlier rows or the model.
  void Check(RowBlock& block, const FeatureChunk& chunk);
  // Records a row, and returns the range of its values that remains after cutting.
  Range Add(const FeatureChunk& chunk, int64_t row, Split split) {
    if (is_list_ || chunk.forms[row] != RowForm::kSingle) return AddList(chunk, row, split);
    ++values_[split];
    return chunk.ValuesOf(row);
  }
  // Sets the summary's shape and lengths. A feature of single values gets an empty shape.
  absl::Status Finish(v1::FeatureSummary& summary, std::vector<std::string>& warnings);

  // Returns the size of the last axis of nested lists, or 0 if they are not nested.
  int64_t inner_size() const {
    return !item_shape_ || item_shape_->empty() ? 0 : item_shape_->back();
  }
  // Returns the length of the lists in training, if all have the same one.
  std::optional<int64_t> length_in_training() const {
    if (lengths_in_training_.size() != 1) return std::nullopt;
    return lengths_in_training_.begin()->first;
  }
  bool has_padding(const v1::FeatureSummary& summary) const {
    return is_list_ && shortest_ < summary.shape(0);
  }

  bool pads_in_training(const v1::FeatureSummary& summary) const {
    if (lengths_in_training_.empty()) return false;
    return lengths_in_training_.begin()->first <
           (summary.lengths_key() == 0 ? summary.shape(0) : summary.longest_in_training());
  }

 private:
  absl::Status CheckRow(const FeatureChunk& chunk, int64_t row);
  Range AddList(const FeatureChunk& chunk, int64_t row, Split split);
  void NoteLength(int64_t length, Split split);
  void WarnOfLongerRows(int64_t longest_known, std::vector<std::string>& warnings) const;

  const FeatureSetup& setup_;
  Rules rules_;
  ColumnWriter<int64_t> offsets_;
  std::array<int64_t, 2> values_ = {};
  bool is_list_ = false;

  // For inference the model decides these, and otherwise the first good row that shows them.
  std::optional<bool> expects_list_;
  std::optional<std::vector<int64_t>> item_shape_;
  std::optional<int64_t> model_length_;

  int64_t shortest_ = INT64_MAX;
  int64_t longest_ = 0;
  // These describe the largest row that Check has seen, which may yet be rejected or cut.
  int64_t most_values_ = 0;
  std::string place_of_most_;
  uint64_t lengths_key_ = 0;
  // These count the rows of each length.
  std::map<int64_t, int64_t> lengths_in_training_;
  std::map<int64_t, int64_t> other_lengths_;
};

}  // namespace gradmesh::data

#endif  // GRADMESH_WORKER_DATA_FEATURES_ROW_SHAPES_H_
