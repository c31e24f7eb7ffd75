gradmesh_library(comm
  SOURCES mpi/channel.cc mpi/mpi_communicator.cc
  DEPENDS gradmesh::base MPI::MPI_C)
target_compile_definitions(gradmesh_comm PUBLIC OMPI_SKIP_MPICXX)
target_compile_options(gradmesh_comm PRIVATE -O3)

if(GRADMESH_CUDA)
  add_subdirectory(nccl)
endif()
