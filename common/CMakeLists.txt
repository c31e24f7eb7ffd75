# Free of Protocol Buffers and gRPC, so that kernels and communicators can use it.
gradmesh_library(base
  SOURCES base/status.cc base/text.cc base/trace.cc base/box.cc
  DEPENDS absl::absl_check absl::check absl::cleanup absl::cord absl::function_ref absl::log absl::absl_log absl::statusor
          absl::str_format absl::strings absl::synchronization absl::time
          utf8_range::utf8_validity)
target_compile_definitions(gradmesh_base PUBLIC GRADMESH_VERSION="${PROJECT_VERSION}")

gradmesh_library(storage
  SOURCES storage/any_file_system.cc storage/disk.cc storage/file_system.cc
          storage/forwarding_file_system.cc storage/local_disk.cc storage/log_spool.cc
          storage/mount_guard.cc storage/paths.cc
  DEPENDS gradmesh::base absl::crc32c re2::re2 ${CMAKE_DL_LIBS})
gradmesh_library(safetensors
  SOURCES storage/safetensors.cc storage/weight_files.cc
  DEPENDS gradmesh::storage nlohmann_json::nlohmann_json)

# A program finds this module beside itself, and loads it when it is first given an s3:// URL.
set_target_properties(gradmesh_base gradmesh_storage PROPERTIES POSITION_INDEPENDENT_CODE ON)
add_library(gradmesh-s3 MODULE
  storage/s3/client.cc storage/s3/object_lock.cc storage/s3/object_reader.cc
  storage/s3/object_writer.cc storage/s3/s3_file_system.cc)
target_link_libraries(gradmesh-s3 PRIVATE gradmesh::storage aws-cpp-sdk-s3)
target_compile_options(gradmesh-s3 PRIVATE -O1)  # For build time.
target_link_options(gradmesh-s3 PRIVATE LINKER:--as-needed)
set_target_properties(gradmesh-s3 PROPERTIES
  PREFIX "" LIBRARY_OUTPUT_DIRECTORY ${CMAKE_RUNTIME_OUTPUT_DIRECTORY})
add_dependencies(programs gradmesh-s3)
install(TARGETS gradmesh-s3 DESTINATION bin)

set(back_ends "CPU, MPI ${MPI_C_VERSION}, LibTorch ${Torch_VERSION}")
if(GRADMESH_CUDA)
  string(APPEND back_ends ", CUDA ${CUDAToolkit_VERSION}, NCCL")
endif()
# It runs in every build, since the commit changes with no change to any source.
add_custom_target(build_info
  COMMAND ${CMAKE_COMMAND} -DSOURCE=${PROJECT_SOURCE_DIR} -DCOMMIT=${GRADMESH_COMMIT}
          -DBACK_ENDS=${back_ends} -P ${PROJECT_SOURCE_DIR}/cmake/build_info.cmake
  BYPRODUCTS build_info.cc VERBATIM)
set_source_files_properties(build_info.cc PROPERTIES SKIP_UNITY_BUILD_INCLUSION ON)

gradmesh_library(process
  SOURCES system/process/cgroup.cc system/process/host.cc system/process/process.cc
          system/process/program.cc system/process/scratch_directory.cc
          system/process/stop_signals.cc system/process/local_folders.cc build_info.cc
  DEPENDS gradmesh::storage absl::log_globals absl::log_initialize CLI11::CLI11)

gradmesh_library(endpoint SOURCES system/rpc/endpoint.cc DEPENDS gradmesh::storage re2::re2)
gradmesh_library(unix_users
  SOURCES system/security/private_files.cc system/security/socket_owner.cc
  DEPENDS gradmesh::endpoint)
gradmesh_library(rpc SOURCES system/rpc/rpc.cc DEPENDS gradmesh::endpoint gradmesh::services)

gradmesh_library(metrics
  SOURCES system/metrics/metrics_server.cc system/metrics/samples.cc
  DEPENDS gradmesh::unix_users prometheus-cpp::core)
target_link_libraries(gradmesh_metrics PRIVATE httplib::httplib)
target_compile_options(gradmesh_metrics PRIVATE -O1)  # For build time.

gradmesh_library(job
  SOURCES job/class_key.cc job/difference.cc job/features.cc job/former_defaults.cc
          job/job_file.cc job/job_file_system.cc job/limits.cc job/reflection.cc job/resolve.cc
          job/rules.cc job/yaml_reader.cc job/change_paths.cc job/media.cc job/path_tree.cc
  DEPENDS gradmesh::messages gradmesh::safetensors re2::re2 yaml-cpp::yaml-cpp)

gradmesh_library(prepared
  SOURCES job/data_folders.cc job/long_rows.cc job/media_files.cc job/prepared_manifest.cc
          job/upload_pack.cc
  DEPENDS gradmesh::job)

gradmesh_library(security
  SOURCES system/security/accounts.cc system/security/digest.cc
  DEPENDS gradmesh::job OpenSSL::Crypto)

# The programs carry the operator registry as text, so that they need no file at run time.
file(READ ${PROJECT_SOURCE_DIR}/proto/operators.txtpb operators)
file(CONFIGURE OUTPUT compiler/ops/operators.inc
  CONTENT "inline constexpr char kOperatorsText[] = R\"text(@operators@)text\";\n" @ONLY)

gradmesh_library(compiler
  SOURCES compiler/cost/activation_memory.cc
          compiler/cost/estimate.cc
          compiler/cost/flops.cc
          compiler/cost/value_sizes.cc
          compiler/frontend/apply.cc
          compiler/frontend/build.cc
          compiler/frontend/class_weights.cc
          compiler/frontend/conditions.cc
          compiler/frontend/data_checks.cc
          compiler/frontend/exported.cc
          compiler/frontend/ignored_labels.cc
          compiler/frontend/keyed_axes.cc
          compiler/frontend/logits.cc
          compiler/frontend/loss_metrics.cc
          compiler/frontend/loss_targets.cc
          compiler/frontend/loss_weights.cc
          compiler/frontend/objective.cc
          compiler/frontend/own_loss.cc
          compiler/frontend/own_loss_mask.cc
          compiler/frontend/weight_checks.cc
          compiler/ir/analysis.cc
          compiler/ir/arithmetic.cc
          compiler/ir/graph_builder.cc
          compiler/ir/shape.cc
          compiler/ir/sizes.cc
          compiler/ir/variable_patterns.cc
          compiler/ir/verify.cc
          compiler/layers/activations.cc
          compiler/layers/attention.cc
          compiler/layers/core.cc
          compiler/layers/initializers.cc
          compiler/layers/layer_call.cc
          compiler/layers/layer_list.cc
          compiler/layers/merge.cc
          compiler/layers/noise.cc
          compiler/layers/normalization.cc
          compiler/layers/operation.cc
          compiler/layers/padding.cc
          compiler/layers/preprocessing.cc
          compiler/layers/recurrent.cc
          compiler/layers/reshaping.cc
          compiler/layers/slice.cc
          compiler/layers/sliding.cc
          compiler/layers/spatial.cc
          compiler/layers/tensors.cc
          compiler/mesh/axes.cc
          compiler/mesh/layout.cc
          compiler/ops/registry.cc
          compiler/optimizer/learning_rate.cc
          compiler/optimizer/settings.cc
          compiler/passes/global_batch.cc
          compiler/passes/lowering.cc
          compiler/passes/mixed_precision.cc
          compiler/passes/partial_results.cc
          compiler/passes/rearrange.cc
          compiler/passes/row_rounds.cc
          compiler/passes/stages.cc
          compiler/passes/tensor_parallel.cc
          compiler/rewrites/graph_editor.cc
          compiler/rewrites/layer_fusions.cc
          compiler/rewrites/output_layers.cc
          compiler/rewrites/packing.cc
          compiler/rewrites/rewrites.cc
          compiler/rewrites/row_forms.cc
          compiler/rewrites/row_regions.cc
          compiler/rewrites/simplify.cc
          compiler/rewrites/token_demand.cc
          compiler/rewrites/token_layout.cc
          compiler/rewrites/token_search.cc
  DEPENDS gradmesh::job absl::flat_hash_map absl::flat_hash_set)
target_include_directories(gradmesh_compiler PRIVATE ${PROJECT_BINARY_DIR})

gradmesh_library(checkpoint
  SOURCES checkpoint/files.cc
          checkpoint/first_version.cc
          checkpoint/folder.cc
          checkpoint/handover.cc
          checkpoint/model_config.cc
          checkpoint/model_files.cc
          checkpoint/model_weights.cc
          checkpoint/reader.cc
          checkpoint/redaction.cc
          checkpoint/resumable.cc
          checkpoint/saved_inputs.cc
          checkpoint/trained_model.cc
          checkpoint/verified_uploads.cc
  DEPENDS gradmesh::compiler gradmesh::prepared gradmesh::security absl::crc32c)
