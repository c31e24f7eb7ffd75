#ifndef GRADMESH_COORDINATOR_PERSISTENCE_TENSORBOARD_WRITER_H_
#define GRADMESH_COORDINATOR_PERSISTENCE_TENSORBOARD_WRITER_H_

#include <string>

#include "common/storage/file_system.h"
#include "gradmesh/v1/metrics.pb.h"

namespace gradmesh::coordinator {

// Writes a job's steps and evaluations as TensorBoard's event files. It is not thread-safe.
class TensorBoardWriter {
 public:
  TensorBoardWriter(FileSystem& files, std::string directory)
      : files_(&files), directory_(std::move(directory)) {}

  // Buffers a record until Flush. Records that fail to be written are dropped.
  void Add(const v1::Record& record);
  absl::Status Flush();
  // Makes the next step replace, in TensorBoard, all steps that have its number or a higher one.
  void Rewind() { is_continuous_ = false; }

 private:
  FileSystem* files_;
  std::string directory_;
  // A new file is begun after a crash or an error, since either may have left half an event.
  std::string path_;
  std::string pending_;
  bool is_continuous_ = false;
};

}  // namespace gradmesh::coordinator

#endif  // GRADMESH_COORDINATOR_PERSISTENCE_TENSORBOARD_WRITER_H_
