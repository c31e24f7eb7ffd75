#ifndef GRADMESH_TESTS_CONFORMANCE_COMMUNICATOR_SUITE_H_
#define GRADMESH_TESTS_CONFORMANCE_COMMUNICATOR_SUITE_H_

#include "worker/comm/communicator.h"

namespace gradmesh::conformance {

// `world` has all the ranks of the launch. The program's main sets it before it runs the tests.
inline comm::Communicator* world = nullptr;
// The main sets this if its back end promises to add in the order of the ranks.
inline bool adds_in_rank_order = false;

}  // namespace gradmesh::conformance

#endif  // GRADMESH_TESTS_CONFORMANCE_COMMUNICATOR_SUITE_H_
