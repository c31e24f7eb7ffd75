#ifndef GRADMESH_WORKER_DAEMON_LAUNCH_H_
#define GRADMESH_WORKER_DAEMON_LAUNCH_H_

#include <span>
#include <string>

#include "common/system/process/process.h"
#include "gradmesh/v1/cluster.pb.h"

// Builds the command lines that start ranks through Open MPI.
//
// One worker of an attempt runs mpirun. To reach another host, mpirun runs gradmesh's launch agent
// in place of ssh. The agent's request travels through the coordinator to a worker on that host,
// which starts Open MPI's daemon (prted) itself.
namespace gradmesh::worker {

// gradmesh-worker acts as the launch agent when this is its first argument. The link to it in the
// scratch folder has the same name.
inline constexpr char kAgent[] = "launch-agent";

// The paths of the programs that a worker starts, and the commands that start them.
struct Launcher {
  // Finds the programs that are installed beside this one. The agent and the bind shim are linked
  // into the scratch folder, because a space or a colon in their own paths would split Open MPI's
  // parameter or LD_PRELOAD.
  static absl::StatusOr<Launcher> Create(std::string mpirun, std::string scratch_directory);

  std::string prepare_program;
  std::string rank_program;
  // This program exists only in a build with CUDA. It is separate because loading
  // CUDA's libraries would cost a rank on the CPU much time and memory.
  std::string gpu_rank_program;
  // The library that keeps Open MPI from listening on all interfaces.
  std::string bind_shim;
  std::string mpirun;
  // The folder for Open MPI's sockets and session files.
  std::string scratch_directory;

  bool HasLinks() const;
  // Makes those links in the scratch folder that are missing.
  absl::Status MakeLinks() const;
  // Returns the path of the Unix socket on which processes take their leases.
  std::string LeaseSocket() const;
  // Returns the path of Open MPI's daemon.
  std::string Daemon() const;
  // The loader only warns of a preloaded library that it cannot load, and Open MPI would then
  // listen on all interfaces. So no command below may run unless this succeeds.
  absl::Status CheckBindShim() const;

  // Returns the command that starts all ranks of an attempt, or its data preparation. `interface`
  // names the network interface that reaches the other hosts.
  Command CommandFor(const v1::Assignment& assignment, const std::string& interface) const;
  // Returns the command of the daemon through which a remote mpirun starts ranks on this host. The
  // assignment's daemon must have passed CheckDaemon.
  Command DaemonFor(const v1::Assignment& assignment, const std::string& interface) const;
  // Returns a command that succeeds if a rank can use this GPU, and otherwise prints the reason.
  Command ProbeFor(const std::string& gpu) const;
};

// The address at which mpirun waits for its daemons to connect.
struct Rendezvous {
  std::string address;
  int port = 0;
};

// Validates a request for a daemon, and returns mpirun's address. The request arrives over the
// network, so only a few parameters of known forms may reach a command line.
absl::StatusOr<Rendezvous> CheckDaemon(const v1::Daemon& daemon);

// Runs the launch agent. `arguments` are what mpirun would pass to ssh: a host, and the words of a
// shell command. Blocks until the attempt ends.
absl::Status RunAgent(std::span<const std::string> arguments);

}  // namespace gradmesh::worker

#endif  // GRADMESH_WORKER_DAEMON_LAUNCH_H_
