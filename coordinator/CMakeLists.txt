# The decisions. Nothing here has a clock, a socket or a file.
gradmesh_library(decisions
  SOURCES planner/layout_map.cc planner/planner.cc planner/strategy.cc scheduler.cc
          state_machine.cc
  DEPENDS gradmesh::program)

gradmesh_library(coordinator
  SOURCES coordinator.cc job_folder.cc store.cc
  DEPENDS gradmesh::decisions SQLite3::SQLite3)

gradmesh_program(gradmesh-coordinator
  SOURCES exporter.cc main.cc services.cc
  DEPENDS gradmesh::coordinator gradmesh::process gradmesh::rpc prometheus-cpp::pull)
