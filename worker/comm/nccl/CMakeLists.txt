gradmesh_library(nccl
  SOURCES pending_collectives.cc nccl_stream.cc nccl_communicator.cc
  DEPENDS gradmesh::base CUDA::cudart NCCL::nccl)
