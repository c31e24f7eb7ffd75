# The decisions. Nothing here has a clock, a socket or a file.
gradmesh_library(decisions
  SOURCES attempt_watch.cc fair_shares.cc orders.cc planner/blocks.cc planner/layout_map.cc
          planner/planner.cc planner/search.cc planner/strategy.cc roster.cc scheduler.cc seating.cc state_machine.cc
          state_machine_attempts.cc state_machine_queue.cc state_machine_start.cc
  DEPENDS gradmesh::compiler absl::flat_hash_set)

gradmesh_library(coordinator
  SOURCES account_book.cc coordinator.cc coordinator_requests.cc coordinator_submit.cc event_log.cc
          job_folder.cc listings.cc permissions.cc store.cc uploads.cc
  DEPENDS gradmesh::checkpoint gradmesh::decisions gradmesh::security SQLite3::SQLite3)

gradmesh_program(gradmesh-coordinator
  SOURCES exporter.cc main.cc services.cc
  DEPENDS gradmesh::coordinator gradmesh::metrics gradmesh::process gradmesh::rpc
          gradmesh_health gRPC::grpc++_reflection)
