// Creates and finishes the encoders of all of a job's features.

#ifndef GRADMESH_WORKER_DATA_FEATURES_FEATURE_SET_H_
#define GRADMESH_WORKER_DATA_FEATURES_FEATURE_SET_H_

#include <map>
#include <memory>
#include <string>
#include <vector>

#include "worker/data/features/encoder.h"
#include "worker/data/features/vocabulary.h"
#include "worker/data/formats/row_source.h"
#include "worker/data/request.h"

namespace gradmesh::data {

// Owns the encoders and the vocabularies that they share. Derived features (masks and shifted
// copies) have no encoder, only a summary.
class FeatureSet {
 public:
  // Adds the columns that the features read to `options`. The request must outlive the set.
  static absl::StatusOr<FeatureSet> Create(FileSystem& files, const Request& request,
                                           const std::string& directory, ReadOptions& options);

  const std::vector<std::unique_ptr<Encoder>>& encoders() const { return encoders_; }
  // Fills one chunk for each encoder. This may run on many blocks at once.
  void Read(RowBlock& block, std::vector<FeatureChunk>& chunks) const;

  // Writes the vocabularies, and adds all features to the summary, the derived ones too.
  absl::Status Finish(v1::DataSummary& summary, std::vector<std::string>& warnings);

 private:
  FeatureSet(FileSystem& files, const Request& request, std::string directory)
      : files_(&files), request_(&request), directory_(std::move(directory)) {}

  const v1::FeatureSummary* Earlier(const std::string& name) const;
  const v1::FeatureSummary* EarlierVocabulary(const std::string& owner) const;
  void WarnOfStatisticsNotKept(const v1::ModelManifest& model,
                               std::vector<std::string>& warnings) const;
  absl::Status Add(const std::string& name, ReadOptions& options);
  absl::StatusOr<Vocabulary*> VocabularyOf(const std::string& name);
  absl::Status CheckLengths(const v1::DataSummary& summary) const;

  FileSystem* files_;
  const Request* request_;
  std::string directory_;
  std::map<std::string, Vocabulary> vocabularies_;  // The key is the vocabulary's owner.
  // The key is the first of the features that share an embedding table.
  std::map<std::string, int64_t> largest_known_ids_;
  std::vector<std::string> names_;
  std::vector<std::unique_ptr<Encoder>> encoders_;
};

// Returns the position of a column in `options.wanted`, to which it is added if need be.
int WantColumn(const std::string& name, ReadOptions& options);

}  // namespace gradmesh::data

#endif  // GRADMESH_WORKER_DATA_FEATURES_FEATURE_SET_H_
