gradmesh_program(gradmesh
  SOURCES checkpoint_commands.cc
          client.cc
          commands.cc
          job_options.cc
          listings.cc
          local_cluster.cc
          main.cc
          progress.cc
          run_directory.cc
  DEPENDS gradmesh::checkpoint gradmesh::process gradmesh::program gradmesh::rpc)
