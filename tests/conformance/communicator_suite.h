#ifndef GRADMESH_TESTS_CONFORMANCE_COMMUNICATOR_SUITE_H_
#define GRADMESH_TESTS_CONFORMANCE_COMMUNICATOR_SUITE_H_

#include "worker/comm/communicator.h"

namespace gradmesh::conformance {

// All the ranks of the launch. The program's main sets it before it runs the tests.
inline comm::Communicator* world = nullptr;
// Whether the back end also promises that.
inline bool adds_in_rank_order = false;

}  // namespace gradmesh::conformance

#endif  // GRADMESH_TESTS_CONFORMANCE_COMMUNICATOR_SUITE_H_
