#ifndef GRADMESH_COORDINATOR_EVENT_LOG_H_
#define GRADMESH_COORDINATOR_EVENT_LOG_H_

#include <string>

#include "common/storage/file_system.h"
#include "gradmesh/v1/metrics.pb.h"

namespace gradmesh::coordinator {

// Writes a job's records as TensorBoard's event files.
class EventLog {
 public:
  EventLog(FileSystem& files, std::string directory)
      : files_(&files), directory_(std::move(directory)) {}

  void Add(const v1::Record& record);
  absl::Status Flush();
  // The next step replaces any that were written with its number or a higher one.
  void Rewind() { is_continuous_ = false; }

 private:
  FileSystem* files_;
  std::string directory_;
  // A file is never taken up again after a crash or an error, which may have left half an event.
  std::string path_;
  std::string pending_;
  bool is_continuous_ = false;
};

}  // namespace gradmesh::coordinator

#endif  // GRADMESH_COORDINATOR_EVENT_LOG_H_
