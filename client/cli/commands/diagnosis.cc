#include "client/cli/commands/diagnosis.h"

#include <algorithm>

#include "absl/strings/str_cat.h"
#include "absl/strings/str_join.h"
#include "common/base/text.h"

namespace gradmesh::cli {
namespace {

// Open MPI maps 16 MB for each rank, and two attempts overlap in a recovery. NCCL needs far more.
constexpr int64_t kSharedBytesPerSlot = 32'000'000;
constexpr int64_t kSharedBytesPerGpu = 256'000'000;
constexpr int64_t kLeastTemporaryBytes = 100'000'000;
constexpr int64_t kLeastStorageBytes = 1'000'000'000;
// A rank may hold a few sockets to every other rank, besides its data and checkpoint files.
constexpr int64_t kFilesPerRank = 256;
constexpr int64_t kFilesPerPeer = 4;

Finding CheckFreeSpace(std::string subject, int64_t free, int64_t needed, std::string_view how) {
  return {std::move(subject), FormatBytes(static_cast<double>(free)) + " free",
          free >= needed ? ""
                         : absl::StrCat("at least ", FormatBytes(static_cast<double>(needed)),
                                        " must be free; ", how)};
}

Finding CheckStorage(int64_t free) {
  if (free == INT64_MAX) return {"storage", "an object store"};
  return CheckFreeSpace("storage", free, kLeastStorageBytes,
                        "free some space, for example by removing old jobs with gradmesh delete");
}

Finding CheckGpus(const v1::Worker& worker) {
  if (!worker.gpus().empty()) {
    const v1::Gpu& gpu = worker.gpus(0);
    return {"GPUs", absl::StrCat(worker.gpus_size(), ", such as ", gpu.model(), " with ",
                                 FormatBytes(static_cast<double>(gpu.memory_bytes())))};
  }
  return {"GPUs", "none: " + worker.why_no_gpus(),
          worker.has_unusable_gpus()
              ? "install the CUDA build of gradmesh and a driver for the CUDA that gradmesh "
                "--version names; or hide the GPUs with an empty CUDA_VISIBLE_DEVICES"
              : ""};
}

Finding CheckPrograms(const v1::HostFacts& facts) {
  if (facts.missing_programs().empty()) return {"MPI", "Open MPI's launcher is installed"};
  return {"MPI", "cannot run " + absl::StrJoin(facts.missing_programs(), " or "),
          "install gradmesh again, or give the worker Open MPI's launcher with --mpirun"};
}

Finding CheckOpenFiles(int64_t limit, int64_t cluster_slots) {
  const int64_t needed = kFilesPerRank + kFilesPerPeer * cluster_slots;
  return {"open files", "at most " + FormatCount(limit),
          limit >= needed ? ""
                          : absl::StrCat("the limit must be at least ", FormatCount(needed),
                                         "; raise ulimit -n, or LimitNOFILE in a systemd unit")};
}

}  // namespace

std::vector<Finding> Diagnose(const v1::Worker& worker, const v1::ListWorkersResponse& cluster) {
  int64_t cluster_slots = 0;
  for (const v1::Worker& each : cluster.workers()) cluster_slots += each.slots();
  const v1::HostFacts& facts = worker.facts();
  std::vector<Finding> findings = {
      CheckGpus(worker),
      CheckPrograms(facts),
      CheckStorage(worker.free_storage_bytes()),
      CheckFreeSpace("temporary files", facts.free_temporary_bytes(), kLeastTemporaryBytes,
                     "free some space, or point TMPDIR at another disk"),
      CheckFreeSpace("shared memory", facts.free_shared_memory_bytes(),
                     kSharedBytesPerSlot * worker.slots() + kSharedBytesPerGpu * worker.gpus_size(),
                     "enlarge /dev/shm, for example with Docker's --shm-size"),
      CheckOpenFiles(facts.open_file_limit(), cluster_slots)};
  if (std::ranges::count(cluster.workers(), worker.host(), &v1::Worker::host) <
      cluster.workers_size()) {
    findings.push_back(
        worker.address().empty()
            ? Finding{"network", "other hosts cannot reach this worker's ranks",
                      "start the worker with --interface, to name the network that ranks use"}
            : Finding{"network", "ranks use " + worker.address()});
  }
  if (!worker.why_unavailable().empty()) {
    findings.push_back({"work", "this worker gets no jobs, because it " + worker.why_unavailable(),
                        "see the worker's log, or undo a drain with gradmesh drain --undo"});
  }
  return findings;
}

}  // namespace gradmesh::cli
