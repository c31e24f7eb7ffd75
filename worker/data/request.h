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

// What to make of a job's files.
struct Request {
  const FeatureUse& UseOf(const std::string& feature) const {
    static const absl::NoDestructor<FeatureUse> none;
    const auto found = uses.find(feature);
    return found == uses.end() ? *none : found->second;
  }

  v1::DataSpec spec;
  // Those to prepare, sorted, with all that they are derived from.
  std::vector<std::string> features;
  // A feature that is not among these is encoded with no regard to the model.
  FeatureUses uses;
  // Its vocabularies and statistics are kept.
  std::optional<checkpoint::Encoding> model;
  // That model is to take the rows as it is.
  bool is_bound = false;
  // Each row, even an empty one, is to get a line of results.
  bool predicts = false;
  int threads = 1;
  // On any thread, one call at a time.
  std::function<void(const v1::ReadProgress&)> report = [](const v1::ReadProgress&) {};
};

}  // namespace gradmesh::data

#endif  // GRADMESH_WORKER_DATA_REQUEST_H_
