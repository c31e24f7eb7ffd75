gradmesh_library(daemon
  SOURCES attempt.cc gpus.cc launch.cc links.cc network.cc nvml.cc spool.cc supervisor.cc
  DEPENDS gradmesh::checkpoint gradmesh::process gradmesh::rpc ${CMAKE_DL_LIBS})

gradmesh_program(gradmesh-worker SOURCES exporter.cc main.cc DEPENDS gradmesh::daemon gradmesh::metrics)

# The launcher must be that of the library that ranks link. A package names it relative to the worker.
find_program(GRADMESH_MPIRUN NAMES mpirun HINTS ${MPI_C_HEADER_DIR}/../bin REQUIRED)
if(GRADMESH_SITE_PACKAGES)
  # The wheel has the launcher beside the worker, so the build that it is made from links it there.
  cmake_path(GET GRADMESH_MPIRUN PARENT_PATH mpi_programs)
  file(MAKE_DIRECTORY ${CMAKE_RUNTIME_OUTPUT_DIRECTORY})
  foreach(name mpirun prted)
    file(CREATE_LINK ${mpi_programs}/${name} ${CMAKE_RUNTIME_OUTPUT_DIRECTORY}/${name} SYMBOLIC)
  endforeach()
  set(GRADMESH_MPIRUN mpirun)
endif()
set_source_files_properties(main.cc PROPERTIES COMPILE_DEFINITIONS GRADMESH_MPIRUN="${GRADMESH_MPIRUN}")
