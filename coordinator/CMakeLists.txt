# The StateMachine and the planner. Nothing here has a clock, a socket, a file or a thread.
gradmesh_library(decisions
  SOURCES effects.cc state_machine.cc
          jobs/assignments.cc jobs/attempt_launcher.cc jobs/attempt_monitor.cc jobs/attempt_watch.cc
          jobs/compile_job.cc jobs/job_table.cc jobs/save_tracker.cc jobs/staged_checkpoints.cc
          scheduling/allocation.cc scheduling/fair_shares.cc scheduling/placement.cc
          scheduling/plan_cache.cc scheduling/preemption.cc scheduling/scheduler.cc
          scheduling/slot_ledger.cc scheduling/worker_registry.cc
          planner/blocks.cc planner/layout_map.cc planner/planner.cc planner/search.cc
          planner/strategy.cc
  DEPENDS gradmesh::compiler gradmesh::prepared absl::flat_hash_set)

# What the other Unix users of the coordinator's host may do.
gradmesh_library(unix_access
  SOURCES auth/cluster_files.cc auth/unix_user_gate.cc
  DEPENDS gradmesh::unix_users)

# The threads, files and database around the StateMachine, and what the RPC handlers call.
gradmesh_library(coordinator
  SOURCES coordinator.cc effect_executor.cc engine.cc startup.cc task_pool.cc
          api/job_control.cc api/job_deleter.cc api/job_reader.cc api/job_submitter.cc
          api/listings.cc api/worker_gateway.cc
          auth/account_book.cc auth/permissions.cc
          persistence/disk_reserve.cc persistence/rebuild.cc persistence/record_copier.cc
          persistence/record_folder.cc persistence/relocation.cc persistence/storage_identity.cc
          persistence/handed_over.cc
          persistence/job_folder.cc persistence/store.cc persistence/tensorboard_writer.cc
          persistence/uploads.cc
  DEPENDS gradmesh::checkpoint gradmesh::decisions gradmesh::security gradmesh::unix_access
          SQLite3::SQLite3)

gradmesh_program(gradmesh-coordinator
  SOURCES grpc_services.cc main.cc monitoring/exporter.cc
  DEPENDS gradmesh::coordinator gradmesh::metrics gradmesh::process gradmesh::rpc
          gradmesh_health gRPC::grpc++_reflection)
