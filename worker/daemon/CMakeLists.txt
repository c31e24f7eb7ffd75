gradmesh_library(freeze_detector SOURCES freeze_detector.cc DEPENDS gradmesh::process)

gradmesh_library(daemon
  SOURCES attempt.cc attempt_files.cc coordinator_link.cc gpus.cc host_health.cc launch.cc
          lease_service.cc network.cc nvml.cc report_budget.cc spool.cc storage_watch.cc
          supervisor.cc
  DEPENDS gradmesh::checkpoint gradmesh::process gradmesh::rpc gradmesh::unix_users
          absl::leak_check ${CMAKE_DL_LIBS} gradmesh::freeze_detector)

gradmesh_program(gradmesh-worker SOURCES exporter.cc main.cc DEPENDS gradmesh::daemon gradmesh::metrics)

# mpirun must come from the Open MPI that the ranks link. A package gives its path relative to the worker.
find_program(GRADMESH_MPIRUN NAMES mpirun HINTS ${MPI_C_HEADER_DIR}/../bin REQUIRED)
if(GRADMESH_SITE_PACKAGES)
  # The wheel puts mpirun and prted beside the worker, so the wheel's build links them there too.
  cmake_path(GET GRADMESH_MPIRUN PARENT_PATH mpi_programs)
  file(MAKE_DIRECTORY ${CMAKE_RUNTIME_OUTPUT_DIRECTORY})
  foreach(name mpirun prted)
    file(CREATE_LINK ${mpi_programs}/${name} ${CMAKE_RUNTIME_OUTPUT_DIRECTORY}/${name} SYMBOLIC)
  endforeach()
  set(GRADMESH_MPIRUN mpirun)
endif()
set_source_files_properties(main.cc PROPERTIES COMPILE_DEFINITIONS GRADMESH_MPIRUN="${GRADMESH_MPIRUN}")
