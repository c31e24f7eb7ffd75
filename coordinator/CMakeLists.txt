# The decisions. Nothing here has a clock, a socket or a file.
gradmesh_library(decisions
  SOURCES attempt_watch.cc orders.cc planner/blocks.cc planner/layout_map.cc planner/planner.cc planner/strategy.cc
          roster.cc scheduler.cc seating.cc state_machine.cc state_machine_attempts.cc
          state_machine_queue.cc
  DEPENDS gradmesh::program)

gradmesh_library(coordinator
  SOURCES coordinator.cc job_folder.cc store.cc
  DEPENDS gradmesh::checkpoint gradmesh::decisions SQLite3::SQLite3)

gradmesh_program(gradmesh-coordinator
  SOURCES exporter.cc main.cc services.cc
  DEPENDS gradmesh::coordinator gradmesh::process gradmesh::rpc prometheus-cpp::pull)
