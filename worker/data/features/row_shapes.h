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

// Sees that the rows of a dense feature go together, and writes where each starts.
class RowShapes {
 public:
  struct Rules {
    // Lists are cut and padded to it.
    std::optional<int64_t> length;
    // A single value among lists is a list of one, and not a fault.
    bool mixes = false;
    // Lists count as varying in length, even if these happen not to.
    bool varies = false;
    // A list may be shorter than those of a model that has seen only one length.
    bool pads = true;
  };

  RowShapes(const FeatureSetup& setup, Rules rules);

  void Check(RowBlock& block, const Piece& piece);
  // Returns the values of the row that are kept.
  Range Add(const Piece& piece, int64_t row, Split split) {
    if (is_list_ || piece.forms[row] != RowForm::kSingle) return AddList(piece, row, split);
    ++values_[split];
    return piece.ValuesOf(row);
  }
  // Sets the shape, and what goes with it. A single value has none.
  absl::Status Finish(v1::FeatureSummary& summary, std::vector<std::string>& warnings);

  // The size of the last axis of lists of lists, or else 0.
  int64_t inner_size() const {
    return !item_shape_ || item_shape_->empty() ? 0 : item_shape_->back();
  }
  // The length that all lists of training have, if they have one.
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
  absl::Status CheckRow(const Piece& piece, int64_t row);
  Range AddList(const Piece& piece, int64_t row, Split split);
  void NoteLength(int64_t length, Split split);
  void WarnOfLongerRows(int64_t longest_known, std::vector<std::string>& warnings) const;

  const FeatureSetup& setup_;
  Rules rules_;
  ColumnWriter<int64_t> offsets_;
  std::array<int64_t, 2> values_ = {};
  bool is_list_ = false;

  // These are decided by the first good row that shows them, or else by a model.
  std::optional<bool> expects_list_;
  std::optional<std::vector<int64_t>> item_shape_;
  std::optional<int64_t> bound_length_;

  int64_t shortest_ = INT64_MAX;
  int64_t longest_ = 0;
  uint64_t lengths_key_ = 0;
  // How many rows have each length.
  std::map<int64_t, int64_t> lengths_in_training_;
  std::map<int64_t, int64_t> other_lengths_;
};

}  // namespace gradmesh::data

#endif  // GRADMESH_WORKER_DATA_FEATURES_ROW_SHAPES_H_
