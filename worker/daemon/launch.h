#ifndef GRADMESH_WORKER_DAEMON_LAUNCH_H_
#define GRADMESH_WORKER_DAEMON_LAUNCH_H_

#include <string>

#include "common/process/process.h"
#include "gradmesh/v1/cluster.pb.h"

namespace gradmesh::worker {

struct Launcher {
  std::string rank_program;
  std::string mpirun;
  // For Open MPI's sockets and session files.
  std::string scratch_directory;

  // Starts all the ranks of an attempt, those of other workers on this host included.
  Command CommandFor(const v1::Assignment& assignment) const;
  // Succeeds if a rank could use this GPU, and else prints why not.
  Command ProbeFor(const std::string& gpu) const;
};

}  // namespace gradmesh::worker

#endif  // GRADMESH_WORKER_DAEMON_LAUNCH_H_
