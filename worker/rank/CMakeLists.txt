add_library(gradmesh_blas SHARED device/blas.cc)
# gradmesh_blas loads oneDNN with dlopen, which searches this run path.
cmake_path(GET DNNL_LIBRARY PARENT_PATH dnnl_folder)
set_property(TARGET gradmesh_blas APPEND PROPERTY BUILD_RPATH ${dnnl_folder})
set_property(TARGET gradmesh_blas APPEND PROPERTY INSTALL_RPATH ${dnnl_folder})
target_include_directories(gradmesh_blas SYSTEM PRIVATE ${DNNL_INCLUDE_DIR})
target_link_libraries(gradmesh_blas PRIVATE absl::absl_check gradmesh_settings ${CMAKE_DL_LIBS})
install(TARGETS gradmesh_blas)

# This library is separate so that its tests need no LibTorch.
gradmesh_library(checkpoint_schedule
  SOURCES checkpoint/checkpoint_schedule.cc
  DEPENDS gradmesh::job)

gradmesh_library(media_decoder
  SOURCES feed/log_mel.cc feed/media_decoder.cc
  DEPENDS gradmesh::columns gradmesh::media torch)

gradmesh_library(rank
  SOURCES checkpoint/checkpointer.cc
          checkpoint/model_writer.cc
          checkpoint/state_part.cc
          checkpoint/weights_file.cc
          device/device.cc
          device/host_memory.cc
          eval/evaluate.cc
          eval/f_score.cc
          eval/metric_accumulator.cc
          eval/metric_inputs.cc
          eval/metrics.cc
          eval/ranked_scores.cc
          executor/batch_passes.cc
          executor/interpreter.cc
          executor/sharded_model.cc
          feed/batch_reader.cc
          infer/inference.cc
          infer/prediction_file.cc
          infer/prediction_formatter.cc
          infer/text_generator.cc
          ops/aten.cc
          ops/attention_kernels.cc
          ops/axis_taps.cc
          ops/batch_exchange.cc
          ops/batch_norm_kernel.cc
          ops/bound_arguments.cc
          ops/branch_kernels.cc
          ops/convolution_kernel.cc
          ops/custom_gradient_kernel.cc
          ops/deterministic_forms.cc
          ops/embedding_kernels.cc
          ops/fused_batch_norm_kernel.cc
          ops/fused_rows_kernel.cc
          ops/global_batch_kernels.cc
          ops/grouped_linear_kernel.cc
          ops/host_attention.cc
          ops/host_lstm.cc
          ops/kernel_registry.cc
          ops/layer_kernels.cc
          ops/linear_map.cc
          ops/loss_kernels.cc
          ops/manual_gradient.cc
          ops/output_layer_kernel.cc
          ops/random_stream.cc
          ops/recurrent_kernel.cc
          ops/row_builder.cc
          ops/row_translator.cc
          ops/spatial_kernels.cc
          ops/tensor_parallel_kernels.cc
          ops/token_packing.cc
          ops/utility_kernels.cc
          ops/widened.cc
          parameters/box_packer.cc
          parameters/dense_shard.cc
          parameters/embedding_table.cc
          parameters/fsdp_shard.cc
          parameters/gradient_bucket.cc
          parameters/lookup_index.cc
          parameters/regularization.cc
          parameters/shard.cc
          parameters/zero1_shard.cc
          rank_context.cc
          task/rank_task.cc
          train/loss_divisors.cc
          train/loss_scaler.cc
          train/optimizer.cc
          train/profiler.cc
          train/trainer.cc
          train/training.cc
          train/training_loop.cc
          train/training_state.cc
          train/update_settings.cc
  DEPENDS gradmesh::checkpoint gradmesh::columns gradmesh::comm gradmesh::kernels gradmesh::process
          gradmesh::compiler gradmesh::nccl_log gradmesh::rekeying gradmesh_blas torch
          gradmesh::checkpoint_schedule gradmesh::media_decoder)
# Only LibTorch calls this library, so the linker would leave it out. As an option it also precedes
# LibTorch, whose build on PyPI exports the same routine.
target_link_options(gradmesh_rank INTERFACE
  -Wl,--push-state,--no-as-needed,$<TARGET_FILE:gradmesh_blas>,--pop-state)

# This library is the whole rank program, except for its definition of Gpu::Open.
gradmesh_library(rank_main
  SOURCES task/main.cc
  DEPENDS gradmesh::lease gradmesh::rank)

gradmesh_program(gradmesh-rank SOURCES device/no_gpu.cc DEPENDS gradmesh::rank_main)

if(GRADMESH_CUDA)
  gradmesh_program(gradmesh-rank-cuda
    SOURCES device/cuda_gpu.cc
    DEPENDS gradmesh::cuda_kernels gradmesh::nccl gradmesh::rank_main torch_cuda_library)
endif()
