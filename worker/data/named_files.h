// Walks the image and sound files that the rows of a job name by their paths.

#ifndef GRADMESH_WORKER_DATA_NAMED_FILES_H_
#define GRADMESH_WORKER_DATA_NAMED_FILES_H_

#include <string>
#include <vector>

#include "absl/status/statusor.h"
#include "worker/data/inputs.h"

namespace gradmesh::data {

// Returns a hash of the contents of the files that an input names in the columns `options.media`.
// That of a folder covers its files' names below its root, and their classes, too.
absl::StatusOr<std::string> DigestOfNamedFiles(FileSystem& files, const InputFile& input,
                                               const ReadOptions& options, int threads);

// Returns the images and sounds on this host that the tables of a resolved `spec` name, for an
// upload. Other files are left out, so that a table cannot make a client upload any file that it
// likes. So is whatever cannot be read, which the job itself reports.
std::vector<std::string> ListNamedFiles(const v1::DataSpec& spec);

}  // namespace gradmesh::data

#endif  // GRADMESH_WORKER_DATA_NAMED_FILES_H_
