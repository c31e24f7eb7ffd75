#ifndef GRADMESH_WORKER_DATA_FEATURES_ENCODER_H_
#define GRADMESH_WORKER_DATA_FEATURES_ENCODER_H_

#include <memory>
#include <string>
#include <vector>

#include "absl/status/statusor.h"
#include "gradmesh/v1/data.pb.h"
#include "gradmesh/v1/job.pb.h"
#include "worker/data/feature_uses.h"
#include "worker/data/features/missing_values.h"
#include "worker/data/features/piece.h"
#include "worker/data/formats/row_block.h"

namespace gradmesh::data {

class Vocabulary;

// All that is known of a feature before its rows are read.
struct FeatureSetup {
  // Whether the rows of a split decide the sizes that the job does not state.
  bool Sizes(Split split) const {
    return !is_bound && (split == kTrain || data.size_by_evaluation());
  }

  const v1::DataSpec& data;
  const v1::Feature& feature;
  const FeatureUse& use;
  FeatureFiles files;
  // For the items of a text with separators, which are no cells before it is split.
  MissingValues missing_values;
  // The positions of its columns in a block.
  std::vector<int> columns;
  // What a model has learnt of it; or null.
  const v1::FeatureSummary* earlier = nullptr;
  // How the job of that model declared it.
  const v1::Feature* earlier_feature = &v1::Feature::default_instance();
  // That model is to take the rows as it is, so they must have its shapes.
  bool is_bound = false;
};

// Turns the cells of one feature into its prepared files. Read may run on many blocks at once, and
// the other methods see the blocks one after another, in order.
class Encoder {
 public:
  explicit Encoder(FeatureSetup setup) : setup_(std::move(setup)) {}
  virtual ~Encoder() = default;

  // These two reject the rows that are bad: by themselves, and after the rows before.
  void Read(RowBlock& block, Piece& piece) const;
  virtual void Check(RowBlock& /*block*/, const Piece& /*piece*/) {}
  // Takes back held-out rows that training cannot do without.
  virtual void KeepInTraining(const Piece& /*piece*/, Fates& /*fates*/) const {}
  virtual void Append(const RowBlock& block, const Piece& piece, const Fates& fates) = 0;
  virtual absl::StatusOr<v1::FeatureSummary> Finish(std::vector<std::string>& warnings) = 0;

 protected:
  // Adds the values of one cell to the piece, and returns their RowForm. This one takes lists
  // apart.
  virtual absl::StatusOr<int32_t> ReadCell(const Cell& cell, RowBlock& block, Piece& piece) const;
  // Adds what is not a list.
  virtual absl::Status ReadValue(const Cell& cell, RowBlock& block, Piece& piece) const = 0;

  const FeatureSetup setup_;

 private:
  absl::Status ReadItem(const Cell& cell, std::span<const int64_t> shape, RowBlock& block,
                        Piece& piece) const;
};

// One for each family of features.
std::unique_ptr<Encoder> MakeNumberEncoder(FeatureSetup setup);
// Features that share a table share `largest_known`, the id of its last row, and each may raise it.
std::unique_ptr<Encoder> MakeIdEncoder(FeatureSetup setup, int64_t& largest_known);
std::unique_ptr<Encoder> MakeSparseEncoder(FeatureSetup setup);
// The vocabulary must be finished before the encoder is.
std::unique_ptr<Encoder> MakeWordEncoder(FeatureSetup setup, Vocabulary& vocabulary);

// Finite, and within the range of float32.
absl::StatusOr<double> ReadNumber(const Cell& cell, const NumberMarks& marks);
// A double holds it exactly.
absl::StatusOr<int64_t> ReadInteger(const Cell& cell, const NumberMarks& marks);

}  // namespace gradmesh::data

#endif  // GRADMESH_WORKER_DATA_FEATURES_ENCODER_H_
