#include <cstdlib>
#include <cstring>

#include "gmock/gmock.h"
#include "tests/conformance/communicator_suite.h"
#include "tests/conformance/memory.h"
#include "worker/comm/mpi/channel.h"
#include "worker/comm/mpi/mpi_communicator.h"

namespace gradmesh::conformance {

Stream TestStream() { return {}; }
void* Allocate(size_t bytes) { return std::malloc(bytes); }
void Free(void* pointer) { std::free(pointer); }
void CopyIn(void* to, const void* from, size_t bytes) { std::memcpy(to, from, bytes); }
void CopyOut(void* to, const void* from, size_t bytes) { std::memcpy(to, from, bytes); }

}  // namespace gradmesh::conformance

int main(int argc, char** argv) {
  testing::InitGoogleMock(&argc, argv);
  auto mpi = gradmesh::comm::StartMpi().value();
  gradmesh::conformance::world = mpi.get();
  gradmesh::conformance::adds_in_rank_order =
      gradmesh::conformance::world->size() <= gradmesh::comm::Channel::kMostDirectRanks;
  const int status = RUN_ALL_TESTS();
  mpi.reset();
  gradmesh::comm::StopMpi();
  return status;
}
