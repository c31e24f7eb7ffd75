#ifndef GRADMESH_COORDINATOR_PERSISTENCE_RECORD_FOLDER_H_
#define GRADMESH_COORDINATOR_PERSISTENCE_RECORD_FOLDER_H_

#include <cstdint>
#include <set>
#include <string>

#include "absl/status/statusor.h"
#include "common/storage/file_system.h"
#include "coordinator/effects.h"

namespace gradmesh::coordinator {

// What the database knows beside the jobs' records.
struct ClusterState {
  // The contents of the storage's storage.id.
  std::string storage_id;
  // This number rises with every change to the database. A JobRecord has that of its last change.
  int64_t revision = 0;
  // The highest id that a job has ever had.
  int64_t last_id = 0;
  std::set<std::string> drained_workers;
};

// Reads and writes STORAGE/records, the copy of the database from which that can be rebuilt.
//
//   cluster      the Summary
//   ID           a job's record, without its Program
//   ID.program   the Program of a job that has not ended, which is large and rarely changes
//
// Each file has a checksum, and reading a damaged one gives DATA_LOSS. Thread-safe.
class RecordFolder {
 public:
  static constexpr std::string_view kName = "records";

  struct Summary {
    ClusterState cluster;
    // The folder has every change up to this revision, and perhaps later ones.
    int64_t copied_revision = 0;
  };
  // The ids of the jobs that have each kind of file.
  struct Listing {
    std::set<int64_t> records;
    std::set<int64_t> programs;
  };

  RecordFolder(FileSystem& files, const std::string& storage)
      : files_(files), directory_(JoinPath(storage, kName)) {}

  const std::string& directory() const { return directory_; }
  absl::StatusOr<Listing> List() const;

  absl::StatusOr<Summary> ReadSummary() const;
  absl::Status WriteSummary(const Summary& summary) const;

  absl::StatusOr<v1::JobRecord> ReadRecord(int64_t id) const;
  absl::Status WriteRecord(const v1::JobRecord& record) const;
  absl::Status RemoveRecord(int64_t id) const;

  // Puts the job's Program into `record`. Returns NOT_FOUND if the file was compiled for other
  // data.
  absl::Status ReadProgram(v1::JobRecord& record) const;
  absl::Status WriteProgram(const JobSnapshot& job) const;
  absl::Status RemoveProgram(int64_t id) const;

 private:
  absl::StatusOr<std::string> Read(const std::string& name) const;
  absl::StatusOr<v1::JobRecord> Parse(const std::string& name, int64_t id) const;
  absl::Status Write(const std::string& name, std::string_view contents) const;
  absl::Status Damaged(const std::string& name) const;

  FileSystem& files_;
  const std::string directory_;
};

}  // namespace gradmesh::coordinator

#endif  // GRADMESH_COORDINATOR_PERSISTENCE_RECORD_FOLDER_H_
