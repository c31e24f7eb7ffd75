// Implements `gradmesh extract`, through which the Python client reads data files.

#ifndef GRADMESH_WORKER_DATA_EXTRACT_H_
#define GRADMESH_WORKER_DATA_EXTRACT_H_

#include <ostream>
#include <string>

#include "absl/status/status.h"

namespace gradmesh::data {

// Reads the features' columns from all files of a job that has only `data`, so that the Python
// client can tokenise them. Each file's rows are staged as Arrow beside the job file, with the
// paths of images and sounds made absolute. `listing` gets a line of JSON for each file, with its
// `split`, `pattern`, `path` and `rows_file`.
absl::Status Extract(const std::string& job_path, std::ostream& listing);

// Gives `listing` a JSON string for each image or sound that the tables of such a job name, as
// ListNamedFiles does.
absl::Status ExtractNamedFiles(const std::string& job_path, std::ostream& listing);

}  // namespace gradmesh::data

#endif  // GRADMESH_WORKER_DATA_EXTRACT_H_
