gradmesh_library(rank
  SOURCES device.cc
          feed/batch_reader.cc
          interpreter/aten.cc
          interpreter/batch_norm_operator.cc
          interpreter/interpreter.cc
          interpreter/layer_operators.cc
          interpreter/linear_map.cc
          interpreter/loss_operators.cc
          interpreter/parallel_operators.cc
          interpreter/recurrent_operator.cc
          interpreter/spatial_operators.cc
          interpreter/table_operators.cc
          prepare_task.cc
          site.cc
          train_task.cc
          training/metrics.cc
          training/model.cc
          training/optimizer.cc
          training/scores.cc
          training/trainer.cc
          training/update_settings.cc
          variables/dense_shard.cc
          variables/pieces.cc
          variables/row_use.cc
          variables/shard.cc
          variables/table.cc
          variables/weights_file.cc
  DEPENDS gradmesh::comm gradmesh::data gradmesh::kernels gradmesh::program torch)

gradmesh_program(gradmesh-rank
  SOURCES lease.cc main.cc
  DEPENDS gradmesh::process gradmesh::rank gradmesh::rpc)
