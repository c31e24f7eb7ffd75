#ifndef GRADMESH_COORDINATOR_OPTIONS_H_
#define GRADMESH_COORDINATOR_OPTIONS_H_

#include <sys/types.h>
#include <cstdint>

#include <string>

#include "absl/time/time.h"
#include "coordinator/auth/permissions.h"
#include "coordinator/state_machine.h"

namespace gradmesh::coordinator {

// The coordinator's settings. main.cc fills them from its flags. All paths are absolute.
struct Options {
  std::string storage;
  std::string database;
  // If this is set, a database that is lost, damaged or outdated is made again from the storage.
  bool rebuilds_database = false;
  // The file on this host that remembers the storage's id; see persistence/storage_identity.h.
  std::string storage_memo;
  std::string cache;
  int64_t cache_limit = 50'000'000'000;
  // If this is set, it is the folder of every job, in place of STORAGE/jobs/ID.
  std::string job_directory;
  StateMachine::Options rules;
  FileRules files;
  // The file of accounts, or empty.
  std::string accounts;
  // At the start, the cluster's files lose these permissions.
  mode_t umask = 0;
  // Each account may have this many jobs that have not ended, and this many bytes of uploads.
  int queue_limit = 20'000;
  int64_t upload_limit = 100'000'000'000;
  // A job is deleted this long after its end.
  absl::Duration retention = absl::InfiniteDuration();
};

}  // namespace gradmesh::coordinator

#endif  // GRADMESH_COORDINATOR_OPTIONS_H_
