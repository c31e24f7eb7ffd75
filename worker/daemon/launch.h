#ifndef GRADMESH_WORKER_DAEMON_LAUNCH_H_
#define GRADMESH_WORKER_DAEMON_LAUNCH_H_

#include <span>
#include <string>

#include "common/system/process/process.h"
#include "gradmesh/v1/cluster.pb.h"

// The commands that start ranks. One worker of an attempt runs mpirun. To reach another host, that
// runs our agent in place of ssh, which has the coordinator ask a worker there for Open MPI's
// daemon.
namespace gradmesh::worker {

// The first argument of the worker's program when it is the agent; its name in the scratch folder.
inline constexpr char kAgent[] = "launch-agent";

struct Launcher {
  // Takes the programs that are installed beside this one, and links the agent and the bind shim
  // into the scratch folder, whose path has none of the spaces and colons that would split theirs.
  static absl::StatusOr<Launcher> Create(std::string mpirun, std::string scratch_directory);

  std::string prepare_program;
  std::string rank_program;
  // This program exists only in a build with CUDA. It is apart from the other because loading
  // CUDA's libraries would cost a rank on the CPU much time and memory.
  std::string gpu_rank_program;
  // The library that keeps Open MPI from listening on all interfaces.
  std::string bind_shim;
  std::string mpirun;
  // For Open MPI's sockets and session files.
  std::string scratch_directory;

  // The path of Open MPI's daemon.
  std::string Daemon() const;
  // The loader only warns of a preloaded library that it cannot load, and Open MPI would then
  // listen on all interfaces. So no command below may run unless this succeeds.
  absl::Status CheckBindShim() const;

  // Starts all the ranks of an attempt. `interface` is the one that reaches other hosts.
  Command CommandFor(const v1::Assignment& assignment, const std::string& interface) const;
  // Lets mpirun start ranks on this host. The daemon must have been checked.
  Command DaemonFor(const v1::Assignment& assignment, const std::string& interface) const;
  // Succeeds if a rank could use this GPU, and else prints why not.
  Command ProbeFor(const std::string& gpu) const;
};

// Where mpirun waits for a daemon.
struct Rendezvous {
  std::string address;
  int port = 0;
};

// A daemon comes over the network, so only a few parameters of known forms reach its command.
absl::StatusOr<Rendezvous> CheckDaemon(const v1::Daemon& daemon);

// Takes what mpirun gives an agent: a host, and the words of a shell command. Returns when the
// attempt has ended.
absl::Status RunAgent(std::span<const std::string> arguments);

}  // namespace gradmesh::worker

#endif  // GRADMESH_WORKER_DAEMON_LAUNCH_H_
