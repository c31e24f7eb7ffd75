gradmesh_library(nccl
  SOURCES backlog.cc lane.cc nccl_communicator.cc
  DEPENDS gradmesh::base CUDA::cudart NCCL::nccl)
