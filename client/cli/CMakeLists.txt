# commands/ may include all the other folders. display/ may include rpc/, and job/, rpc/ and
# scaffold/ may include local/.
gradmesh_program(gradmesh
  SOURCES commands/checkpoint_commands.cc
          commands/cluster_commands.cc
          commands/command_line.cc
          commands/demo_command.cc
          commands/diagnosis.cc
          commands/doctor_command.cc
          commands/extract_command.cc
          commands/help.cc
          commands/job_commands.cc
          commands/local_commands.cc
          commands/model_commands.cc
          commands/new_command.cc
          commands/watch_command.cc
          display/charts.cc
          display/listings.cc
          display/progress.cc
          display/reporting.cc
          display/streams.cc
          job/job_options.cc
          job/model_changes.cc
          local/buckets.cc
          local/data_reader.cc
          local/empty_folder.cc
          local/local_cluster.cc
          local/run_directory.cc
          rpc/client.cc
          rpc/job_folders.cc
          rpc/download.cc
          rpc/transfers.cc
          rpc/uploader.cc
          scaffold/certificates.cc
          scaffold/column_roles.cc
          scaffold/job_draft.cc
          scaffold/secrets.cc
          main.cc
  DEPENDS gradmesh::checkpoint gradmesh::process gradmesh::compiler gradmesh::rpc gradmesh::security
          gradmesh::unix_users)
# No code here is performance-critical, and -O1 compiles much faster.
target_compile_options(gradmesh PRIVATE -O1)
