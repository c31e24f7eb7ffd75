// Profiles the columns of data files, so that `gradmesh new` can propose features for them.

#ifndef GRADMESH_WORKER_DATA_SURVEY_H_
#define GRADMESH_WORKER_DATA_SURVEY_H_

#include <string>

#include "absl/status/statusor.h"
#include "common/storage/file_system.h"
#include "gradmesh/v1/data.pb.h"
#include "gradmesh/v1/job.pb.h"

namespace gradmesh::data {

// Reads all rows of the job's files, or with `is_of_training` only those of `data.train`, and says
// what each column holds. The name of the `label` column serves to find the header.
absl::StatusOr<v1::DataSurvey> Survey(FileSystem& files, const v1::DataSpec& spec,
                                      const std::string& label, bool is_of_training);

}  // namespace gradmesh::data

#endif  // GRADMESH_WORKER_DATA_SURVEY_H_
