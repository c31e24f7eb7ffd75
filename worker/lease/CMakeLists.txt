gradmesh_library(lease
  SOURCES lease.cc task_runner.cc
  DEPENDS gradmesh::job gradmesh::process gradmesh::rpc)
