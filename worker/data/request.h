#ifndef GRADMESH_WORKER_DATA_REQUEST_H_
#define GRADMESH_WORKER_DATA_REQUEST_H_

#include <functional>
#include <optional>
#include <string>
#include <vector>

#include "common/checkpoint/trained_model.h"
#include "gradmesh/v1/job.pb.h"
#include "gradmesh/v1/metrics.pb.h"

namespace gradmesh::data {

// What to make of a job's files.
struct Request {
  v1::DataSpec spec;
  // Those to prepare, sorted, with all that they are derived from.
  std::vector<std::string> features;
  // Its vocabularies and statistics are kept.
  std::optional<checkpoint::Encoding> model;
  // That model is to take the rows as it is.
  bool is_bound = false;
  int threads = 1;
  // On any thread, one call at a time.
  std::function<void(const v1::Reading&)> report = [](const v1::Reading&) {};
};

}  // namespace gradmesh::data

#endif  // GRADMESH_WORKER_DATA_REQUEST_H_
