// The input of data preparation.

#ifndef GRADMESH_WORKER_DATA_REQUEST_H_
#define GRADMESH_WORKER_DATA_REQUEST_H_

#include <functional>
#include <optional>
#include <string>
#include <vector>

#include "absl/base/no_destructor.h"
#include "common/checkpoint/trained_model.h"
#include "gradmesh/v1/job.pb.h"
#include "gradmesh/v1/metrics.pb.h"
#include "worker/data/feature_uses.h"

namespace gradmesh::data {

// Says which features to make of a job's files, and for what purpose.
struct Request {
  const FeatureUse& UseOf(const std::string& feature) const {
    static const absl::NoDestructor<FeatureUse> none;
    const auto found = uses.find(feature);
    return found == uses.end() ? *none : found->second;
  }

  v1::DataSpec spec;
  // The names of the features to prepare, sorted. They include the sources of derived features.
  std::vector<std::string> features;
  // A feature with no entry here is encoded without regard to the model.
  FeatureUses uses;
  // The trained model whose vocabularies and statistics are reused, if there is one.
  std::optional<checkpoint::Encoding> model;
  // If true, the rows are for inference with `model`, so they must fit its shapes and vocabularies.
  bool is_inference = false;
  // If true, every row gets a line of predictions, so even empty rows are kept.
  bool predicts = false;
  int threads = 1;
  // This folder of the host takes what is on its way from or to an object store. If it is empty,
  // the folder for temporary files does.
  std::string scratch;
  // Progress is reported from any thread, one call at a time.
  std::function<void(const v1::ReadProgress&)> report = [](const v1::ReadProgress&) {};
};

}  // namespace gradmesh::data

#endif  // GRADMESH_WORKER_DATA_REQUEST_H_
