#include "worker/daemon/host_health.h"

#include <fcntl.h>
#include <unistd.h>

#include <vector>

#include "absl/log/log.h"
#include "absl/time/clock.h"
#include "common/base/status.h"
#include "common/base/text.h"
#include "common/storage/paths.h"
#include "common/system/process/host.h"
#include "common/system/process/local_folders.h"
#include "re2/re2.h"

namespace gradmesh::worker {
namespace {

constexpr char kSharedMemory[] = "/dev/shm";
// OpenMP puts a page there for each process. Open MPI maps 16 MiB for a rank that has a peer on its
// host, and wants a twentieth more to be free.
constexpr int64_t kSharedBytesForOneRank = 1'000'000;
constexpr int64_t kSharedBytesForPeers = 18'000'000;
// Starting a process and taking its lease needs this many descriptors at most.
constexpr size_t kSpareDescriptors = 16;
// How many files a job opens is known only once it has run out of them. The host then counts as
// short of files for this long, after which a smaller job may find enough.
constexpr absl::Duration kShortOfFiles = absl::Minutes(1);
// A failure this soon after the scratch folder was mended is put down to its loss.
constexpr absl::Duration kAfterMending = absl::Seconds(5);

bool HasSpareDescriptors() {
  std::vector<int> opened;
  while (opened.size() < kSpareDescriptors) {
    const int descriptor = open("/dev/null", O_RDONLY | O_CLOEXEC);
    if (descriptor < 0) break;
    opened.push_back(descriptor);
  }
  for (const int descriptor : opened) close(descriptor);
  return opened.size() == kSpareDescriptors;
}

}  // namespace

absl::Status HostHealth::KeepListening(std::function<absl::Status()> listen) {
  const absl::MutexLock lock(check_mutex_);
  listen_ = std::move(listen);
  return listen_();
}

void HostHealth::Check() {
  const absl::MutexLock lock(check_mutex_);
  const std::string found = Printable(FindProblem());
  if (found == problem()) return;
  LOG_IF(INFO, found.empty()) << "this worker can start processes again";
  LOG_IF(WARNING, !found.empty()) << "this worker gets no jobs while " << found;
  const absl::MutexLock problem_lock(problem_mutex_);
  problem_ = found;
}

std::string HostHealth::ExplainFailure(std::string_view message) {
  // These are the words of the C library and of Open MPI.
  static const LazyRE2 out_of_files = {
      "Too many open files|SYS_LIMITS_(PIPES|SOCKETS|FILES)|limit on number of (pipes|files)"};
  if (RE2::PartialMatch(message, *out_of_files)) {
    const absl::MutexLock lock(check_mutex_);
    ran_out_of_files_ = absl::Now();
  }
  Check();
  if (std::string found = problem(); !found.empty()) return found;
  const absl::MutexLock lock(check_mutex_);
  if (absl::Now() - scratch_mended_ > kAfterMending) return "";
  return absl::StrCat("the worker's folder ", launcher_.scratch_directory,
                      " was removed, and has been made again");
}

std::string HostHealth::problem() const {
  const absl::MutexLock lock(problem_mutex_);
  return problem_;
}

absl::Status HostHealth::MendScratch() {
  const bool has_socket = access(launcher_.LeaseSocket().c_str(), F_OK) == 0;
  if (has_socket && launcher_.HasLinks()) return absl::OkStatus();
  GM_RETURN_IF_ERROR(MakePrivateDirectory(launcher_.scratch_directory));
  GM_RETURN_IF_ERROR(launcher_.MakeLinks());
  if (!has_socket && listen_) GM_RETURN_IF_ERROR(listen_());
  scratch_mended_ = absl::Now();
  LOG(WARNING) << "files of the worker's folder " << launcher_.scratch_directory
               << " were removed, and have been made again";
  return absl::OkStatus();
}

std::string HostHealth::FindProblem() {
  if (!HasSpareDescriptors() || absl::Now() - ran_out_of_files_ < kShortOfFiles) {
    return absl::StrCat("open files have run out, at a limit of ", FormatCount(OpenFileLimit()),
                        " for each process; raise ulimit -n, or LimitNOFILE in a systemd unit");
  }
  const absl::Status has_room = CheckTemporarySpace(ParentOf(launcher_.scratch_directory));
  if (!has_room.ok()) return std::string(has_room.message());
  if (const absl::Status mended = MendScratch(); !mended.ok()) {
    return absl::StrCat("the worker's scratch folder is gone, and cannot be made again: ",
                        mended.message());
  }
  const int64_t shared_bytes = slots_ > 1 ? kSharedBytesForPeers : kSharedBytesForOneRank;
  if (!IsFull(kSharedMemory, shared_bytes)) return "";
  return absl::StrCat(kSharedMemory, " is full: ranks need ",
                      FormatBytes(static_cast<double>(shared_bytes)),
                      " there; free some, or enlarge it, for example with Docker's --shm-size");
}

}  // namespace gradmesh::worker
