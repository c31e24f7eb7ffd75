gradmesh_library(nccl
  SOURCES lane.cc nccl_communicator.cc
  DEPENDS gradmesh::base CUDA::cudart NCCL::nccl)
