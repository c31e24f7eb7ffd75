// Runs the communicator suite with one process for each GPU. It starts them itself, so that it
// needs no MPI. An argument asks for another number of ranks. If they have to share GPUs, each
// poses as a host of its own, without which NCCL refuses.

#include <spawn.h>
#include <sys/wait.h>
#include <unistd.h>

#include <algorithm>
#include <csignal>
#include <cstdio>
#include <set>

#include "absl/strings/escaping.h"
#include "gmock/gmock.h"
#include "tests/conformance/communicator_suite.h"
#include "tests/gpu/require_gpu.h"
#include "worker/comm/nccl/nccl_communicator.h"

namespace gradmesh::conformance {
namespace {

// A call that blocks inside NCCL has no deadline of its own, so an alarm ends a rank that hangs.
constexpr int kLongestRunSeconds = 240;

int RunRank(int gpus, int size, int rank, const std::string& encoded_id) {
  alarm(kLongestRunSeconds);
  if (size > gpus) setenv("NCCL_HOSTID", std::to_string(rank).c_str(), /*replace=*/1);
  std::string bytes;
  if (cudaSetDevice(rank % gpus) != cudaSuccess || !absl::Base64Unescape(encoded_id, &bytes)) {
    return EXIT_FAILURE;
  }
  comm::NcclId id = {};
  bytes.copy(id.data(), id.size());
  const auto nccl = comm::StartNccl(id, rank, size, absl::Minutes(2)).value();
  world = nccl.get();
  if (RUN_ALL_TESTS() == 0 && nccl->Close().ok()) return EXIT_SUCCESS;
  // CUDA's exit handlers could wait for an exchange that never ends.
  std::fflush(nullptr);
  _exit(EXIT_FAILURE);
}

int Launch(int size) {
  const comm::NcclId id = comm::NewNcclId().value();
  std::set<pid_t> ranks;
  bool has_failed = false;
  for (int rank = 0; rank < size && !has_failed; ++rank) {
    std::array<std::string, 4> words = {"/proc/self/exe", std::to_string(size),
                                        std::to_string(rank),
                                        absl::Base64Escape({id.data(), id.size()})};
    std::array<char*, 5> arguments = {words[0].data(), words[1].data(), words[2].data(),
                                      words[3].data()};
    pid_t pid = 0;
    has_failed = posix_spawn(&pid, arguments[0], nullptr, nullptr, arguments.data(), environ) != 0;
    if (!has_failed) ranks.insert(pid);
  }
  for (int status = 0; !ranks.empty(); has_failed |= status != 0) {
    // The others would wait for the one that has failed.
    if (has_failed) std::ranges::for_each(ranks, [](pid_t pid) { kill(pid, SIGKILL); });
    ranks.erase(wait(&status));
  }
  std::cout << "ran on " << size << " ranks\n";
  return has_failed ? EXIT_FAILURE : EXIT_SUCCESS;
}

}  // namespace
}  // namespace gradmesh::conformance

int main(int argc, char** argv) {
  namespace conformance = gradmesh::conformance;
  testing::InitGoogleMock(&argc, argv);
  setenv("NCCL_SOCKET_IFNAME", "=lo", /*replace=*/0);
  const int gpus = conformance::RequireGpus();
  const int size = argc > 1 ? std::stoi(argv[1]) : gpus;
  return argc == 4 ? conformance::RunRank(gpus, size, std::stoi(argv[2]), argv[3])
                   : conformance::Launch(size);
}
