#ifndef GRADMESH_TESTS_DOUBLES_NCCL_DEBUG_LOG_H_
#define GRADMESH_TESTS_DOUBLES_NCCL_DEBUG_LOG_H_

#include <string_view>

#include "tests/doubles/nccl/transfer.h"

// The log of the NCCL double. Like NCCL's, it follows NCCL_DEBUG, NCCL_DEBUG_SUBSYS and
// NCCL_DEBUG_FILE, and does not flush the standard output.
namespace gradmesh::doubles {

void LogWarning(std::string_view text);
// Logs the transport to the next rank of the ring. NCCL_P2P_DISABLE and NCCL_SHM_DISABLE choose it
// within a host, and hosts have only sockets between them.
void LogConnection(const Members& members);

}  // namespace gradmesh::doubles

#endif  // GRADMESH_TESTS_DOUBLES_NCCL_DEBUG_LOG_H_
