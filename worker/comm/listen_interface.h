#ifndef GRADMESH_WORKER_COMM_LISTEN_INTERFACE_H_
#define GRADMESH_WORKER_COMM_LISTEN_INTERFACE_H_

namespace gradmesh::comm {

// This environment variable names the one network interface on which a process that has loaded
// bind_shim.cc may listen. If it is not set, the process listens only on loopback.
inline constexpr char kListenInterface[] = "GRADMESH_LISTEN_INTERFACE";

}  // namespace gradmesh::comm

#endif  // GRADMESH_WORKER_COMM_LISTEN_INTERFACE_H_
