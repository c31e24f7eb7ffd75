gradmesh_library(prepare
  SOURCES lost_base.cc program_fingerprint.cc task.cc weight_scan.cc weights.cc
  DEPENDS gradmesh::data gradmesh::process gradmesh::rekeying)

gradmesh_program(gradmesh-prepare SOURCES main.cc DEPENDS gradmesh::lease gradmesh::prepare)
