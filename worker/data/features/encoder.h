#ifndef GRADMESH_WORKER_DATA_FEATURES_ENCODER_H_
#define GRADMESH_WORKER_DATA_FEATURES_ENCODER_H_

#include <cstdint>
#include <memory>
#include <span>
#include <string>
#include <vector>

#include "absl/status/statusor.h"
#include "gradmesh/v1/data.pb.h"
#include "gradmesh/v1/job.pb.h"
#include "worker/data/features/cell.h"
#include "worker/data/prepared_files.h"

namespace gradmesh::data {

// Where a cell stands. The strings must last until the encoder has finished.
struct Place {
  std::string ToString() const;

  std::string_view path;
  int64_t line = 0;
  std::string_view column;
};

struct PlacedCell {
  Cell cell;
  Place place;
};

struct InputRow {
  // One for each of the feature's columns.
  std::span<const PlacedCell> cells;
  Split split = kTrain;
  int64_t first_index = 0;  // See RowBlock.
};

struct EncodedFeature {
  v1::FeatureSummary summary;
  // The word of each id, for a feature that has a vocabulary.
  std::vector<std::string> vocabulary;
};

// Turns the cells of one feature into its prepared files.
class Encoder {
 public:
  virtual ~Encoder() = default;

  virtual absl::Status Add(const InputRow& row) = 0;
  virtual absl::StatusOr<EncodedFeature> Finish() = 0;
};

std::unique_ptr<Encoder> MakeEncoder(const v1::Feature& feature, const FeatureFiles& files);

// One for each family of features.
std::unique_ptr<Encoder> MakeNumericEncoder(const v1::Feature& feature, const FeatureFiles& files);
std::unique_ptr<Encoder> MakeWordEncoder(const v1::Feature& feature, const FeatureFiles& files);
std::unique_ptr<Encoder> MakeSparseEncoder(const v1::Feature& feature, const FeatureFiles& files);

// Keeps the cells that the checks of ids and labels need.
class Extremes {
 public:
  void Add(double value, const Place& place);
  void WriteTo(v1::FeatureSummary& summary) const;

 private:
  struct Seen {
    double value;
    Place place;
  };

  std::optional<Seen> smallest_;
  std::optional<Seen> largest_;
  std::optional<Seen> fraction_;
  std::optional<Seen> not_a_sign_;
};

}  // namespace gradmesh::data

#endif  // GRADMESH_WORKER_DATA_FEATURES_ENCODER_H_
