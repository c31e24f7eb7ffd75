gradmesh_library(prepare SOURCES task.cc DEPENDS gradmesh::data gradmesh::process)

gradmesh_program(gradmesh-prepare SOURCES main.cc DEPENDS gradmesh::lease gradmesh::prepare)
