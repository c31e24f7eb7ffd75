gradmesh_library(comm
  SOURCES mpi/channel.cc mpi/mpi_communicator.cc
  DEPENDS gradmesh::base MPI::MPI_C)
target_compile_definitions(gradmesh_comm PUBLIC OMPI_SKIP_MPICXX)
target_compile_options(gradmesh_comm PRIVATE -O3)

# A worker finds this library beside itself, as it does the programs that it starts.
add_library(gradmesh-bind MODULE bind_shim.cc)
target_link_libraries(gradmesh-bind PRIVATE gradmesh_settings)
target_link_options(gradmesh-bind PRIVATE LINKER:--as-needed)
set_target_properties(gradmesh-bind PROPERTIES
  PREFIX "" LIBRARY_OUTPUT_DIRECTORY ${CMAKE_RUNTIME_OUTPUT_DIRECTORY})
add_dependencies(programs gradmesh-bind)
install(TARGETS gradmesh-bind DESTINATION bin)

# The log's reader needs nothing of NCCL's, so the rank of every build can call it.
gradmesh_library(nccl_log SOURCES nccl_log.cc DEPENDS gradmesh::base)

if(GRADMESH_CUDA)
  add_subdirectory(nccl)
endif()
