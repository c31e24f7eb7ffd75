// The interface by which each kind of feature turns cells into prepared columns. A new kind
// implements Encoder, and FeatureSet::Add creates it.

#ifndef GRADMESH_WORKER_DATA_FEATURES_ENCODER_H_
#define GRADMESH_WORKER_DATA_FEATURES_ENCODER_H_

#include <memory>
#include <string>
#include <vector>

#include "absl/status/statusor.h"
#include "gradmesh/v1/data.pb.h"
#include "gradmesh/v1/job.pb.h"
#include "worker/data/feature_uses.h"
#include "worker/data/features/feature_chunk.h"
#include "worker/data/features/missing_values.h"
#include "worker/data/formats/row_block.h"

namespace gradmesh::data {

class Vocabulary;

// All that is known of a feature before its rows are read. Its references must outlive the encoder.
struct FeatureSetup {
  // Returns whether the rows of a split decide the sizes that the job does not state.
  bool DecidesSizes(Split split) const {
    return !is_inference && (split == kTrain || data.size_by_evaluation());
  }

  const v1::DataSpec& data;
  const v1::Feature& feature;
  const FeatureUse& use;
  FeatureFiles files;
  // Blocks are already cleared of missing values, but the items that a separator splits off are
  // not.
  MissingValues missing_values;
  // The positions of the feature's columns in a block.
  std::vector<int> columns;
  // What a trained model has learnt about the feature, or null if nothing is reused.
  const v1::FeatureSummary* earlier = nullptr;
  // The feature as the job of that model declared it.
  const v1::Feature* earlier_feature = &v1::Feature::default_instance();
  // If true, the rows are for inference with that model, so they must have its shapes.
  bool is_inference = false;
};

// Turns the cells of one feature into its prepared files. Read may run on many blocks at once.
// Check, KeepInTraining and Append then see each block in turn, in the file's order, and Finish
// comes last.
class Encoder {
 public:
  explicit Encoder(FeatureSetup setup) : setup_(std::move(setup)) {}
  virtual ~Encoder() = default;

  // Parses the feature's cells into `chunk`, and rejects the rows that are bad in themselves.
  void Read(RowBlock& block, FeatureChunk& chunk) const;
  // Rejects the rows that are bad in view of earlier rows or of the model, as by their shape.
  virtual void Check(RowBlock& /*block*/, const FeatureChunk& /*chunk*/) {}
  // Moves held-out rows back to training if it cannot do without them.
  virtual void KeepInTraining(const FeatureChunk& /*chunk*/, RowSplits& /*row_splits*/) const {}
  // Writes each row that has a split.
  virtual void Append(const RowBlock& block, const FeatureChunk& chunk,
                      const RowSplits& row_splits) = 0;
  virtual absl::StatusOr<v1::FeatureSummary> Finish(std::vector<std::string>& warnings) = 0;

 protected:
  // Adds the values of one cell to the chunk, and returns their RowForm. The default flattens lists
  // and calls ReadValue on each item.
  virtual absl::StatusOr<int32_t> ReadCell(const Cell& cell, RowBlock& block,
                                           FeatureChunk& chunk) const;
  // Adds a single value, which is not a list, to the chunk.
  virtual absl::Status ReadValue(const Cell& cell, RowBlock& block, FeatureChunk& chunk) const = 0;

  const FeatureSetup setup_;

 private:
  absl::Status ReadItem(const Cell& cell, std::span<const int64_t> shape, RowBlock& block,
                        FeatureChunk& chunk) const;
};

std::unique_ptr<Encoder> MakeNumberEncoder(FeatureSetup setup);
// Features that share an embedding table share `largest_known`, the id of its last row, and each
// may raise it. It must outlive the encoder.
std::unique_ptr<Encoder> MakeIdEncoder(FeatureSetup setup, int64_t& largest_known);
std::unique_ptr<Encoder> MakeSparseEncoder(FeatureSetup setup);
// These two read the feature's processor, and fail if its options do not fit together.
absl::StatusOr<std::unique_ptr<Encoder>> MakeImageEncoder(FeatureSetup setup);
absl::StatusOr<std::unique_ptr<Encoder>> MakeAudioEncoder(FeatureSetup setup);
// This encodes categories, labels and text. The vocabulary must be finished before the encoder is.
std::unique_ptr<Encoder> MakeWordEncoder(FeatureSetup setup, Vocabulary& vocabulary);

// Parses a number, which must be finite and within the range of float32.
absl::StatusOr<double> ReadNumber(const Cell& cell, const NumberMarks& marks);
// Parses a whole number, which must be small enough for a double to hold exactly.
absl::StatusOr<int64_t> ReadInteger(const Cell& cell, const NumberMarks& marks);

}  // namespace gradmesh::data

#endif  // GRADMESH_WORKER_DATA_FEATURES_ENCODER_H_
