add_library(gradmesh_blas SHARED device/blas.cc)
# The library is not linked but loaded, from the run path.
cmake_path(GET DNNL_LIBRARY PARENT_PATH dnnl_folder)
set_property(TARGET gradmesh_blas APPEND PROPERTY BUILD_RPATH ${dnnl_folder})
set_property(TARGET gradmesh_blas APPEND PROPERTY INSTALL_RPATH ${dnnl_folder})
target_include_directories(gradmesh_blas SYSTEM PRIVATE ${DNNL_INCLUDE_DIR})
target_link_libraries(gradmesh_blas PRIVATE absl::absl_check gradmesh_settings ${CMAKE_DL_LIBS})
install(TARGETS gradmesh_blas)

gradmesh_library(rank
  SOURCES apply/apply.cc
          apply/formatter.cc
          apply/generator.cc
          apply/prediction_file.cc
          checkpoint/checkpointer.cc
          checkpoint/state.cc
          device/device.cc
          device/host_memory.cc
          feed/batch_reader.cc
          interpreter/aten.cc
          interpreter/axis_taps.cc
          interpreter/batch_norm_operator.cc
          interpreter/deterministic_forms.cc
          interpreter/host_lstm.cc
          interpreter/input_operators.cc
          interpreter/interpreter.cc
          interpreter/layer_operators.cc
          interpreter/linear_map.cc
          interpreter/loss_operators.cc
          interpreter/parallel_operators.cc
          interpreter/recurrent_operator.cc
          interpreter/spatial_operators.cc
          interpreter/table_operators.cc
          interpreter/widened.cc
          site.cc
          train_task.cc
          training/loop.cc
          training/loss_scaler.cc
          training/metrics.cc
          training/model.cc
          training/optimizer.cc
          training/profiler.cc
          training/ranked_scores.cc
          training/scores.cc
          training/trainer.cc
          training/update_settings.cc
          variables/dense_shard.cc
          variables/pieces.cc
          variables/row_use.cc
          variables/shard.cc
          variables/table.cc
          variables/weights_file.cc
  DEPENDS gradmesh::checkpoint gradmesh::columns gradmesh::comm gradmesh::kernels gradmesh::process
          gradmesh::program gradmesh::nccl_log gradmesh::rekeying gradmesh_blas torch)
# Only LibTorch calls this library, so the linker would leave it out. As an option it also precedes
# LibTorch, whose build on PyPI exports the same routine.
target_link_options(gradmesh_rank INTERFACE
  -Wl,--push-state,--no-as-needed,$<TARGET_FILE:gradmesh_blas>,--pop-state)

# All of the program but its definition of Gpu::Open.
gradmesh_library(rank_main
  SOURCES main.cc
  DEPENDS gradmesh::lease gradmesh::rank)

gradmesh_program(gradmesh-rank SOURCES device/no_gpu.cc DEPENDS gradmesh::rank_main)

if(GRADMESH_CUDA)
  gradmesh_program(gradmesh-rank-cuda
    SOURCES device/cuda_gpu.cc
    DEPENDS gradmesh::cuda_kernels gradmesh::nccl gradmesh::rank_main torch_cuda_library)
endif()
