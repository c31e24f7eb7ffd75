gradmesh_program(gradmesh
  SOURCES certificates.cc
          charts.cc
          checkpoint_commands.cc
          client.cc
          cluster_commands.cc
          column_roles.cc
          demo_command.cc
          diagnosis.cc
          doctor_command.cc
          extract_command.cc
          job_commands.cc
          job_options.cc
          job_draft.cc
          listings.cc
          local_cluster.cc
          local_commands.cc
          main.cc
          model_changes.cc
          model_commands.cc
          new_command.cc
          progress.cc
          reporting.cc
          run_directory.cc
          secrets.cc
          transfers.cc
          watch_command.cc
  DEPENDS gradmesh::checkpoint gradmesh::process gradmesh::compiler gradmesh::rpc gradmesh::security)
# Nothing here is hot, and it compiles much faster this way.
target_compile_options(gradmesh PRIVATE -O1)
