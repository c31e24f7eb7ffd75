gradmesh_library(prepare
  SOURCES program_fingerprint.cc task.cc weights.cc
  DEPENDS gradmesh::data gradmesh::process gradmesh::rekeying)

gradmesh_program(gradmesh-prepare SOURCES main.cc DEPENDS gradmesh::lease gradmesh::prepare)
