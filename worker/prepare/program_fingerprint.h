// Lets a resuming job check that its Program is the one that the checkpoint was trained with.

#ifndef GRADMESH_WORKER_PREPARE_PROGRAM_FINGERPRINT_H_
#define GRADMESH_WORKER_PREPARE_PROGRAM_FINGERPRINT_H_

#include <cstdint>
#include <string>

namespace gradmesh::prepare {

// Hashes the variables and the graph in the bytes of a well-formed Program. The annotations that
// version 2 added do not count, so a module has one fingerprint in both versions, and keeps it when
// its source lines move.
uint64_t FingerprintOfProgram(const std::string& bytes);

}  // namespace gradmesh::prepare

#endif  // GRADMESH_WORKER_PREPARE_PROGRAM_FINGERPRINT_H_
