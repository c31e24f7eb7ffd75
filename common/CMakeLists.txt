# Free of Protocol Buffers and gRPC, so that kernels and communicators can use it.
gradmesh_library(base
  SOURCES base/status.cc base/text.cc base/trace.cc mesh/box.cc
  DEPENDS absl::absl_check absl::check absl::cleanup absl::cord absl::function_ref absl::log absl::absl_log absl::statusor
          absl::str_format absl::strings absl::synchronization absl::time
          utf8_range::utf8_validity)
target_compile_definitions(gradmesh_base PUBLIC GRADMESH_VERSION="${PROJECT_VERSION}")

gradmesh_library(storage
  SOURCES storage/file_system.cc storage/local_path.cc storage/safetensors.cc
          storage/weight_files.cc
  DEPENDS gradmesh::base nlohmann_json::nlohmann_json)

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
  SOURCES process/cgroup.cc process/host.cc process/process.cc process/program.cc
          process/scratch_directory.cc process/stop_signals.cc build_info.cc
  DEPENDS gradmesh::storage absl::log_globals absl::log_initialize CLI11::CLI11)

gradmesh_library(endpoint SOURCES rpc/endpoint.cc DEPENDS gradmesh::storage re2::re2)
gradmesh_library(rpc SOURCES rpc/rpc.cc DEPENDS gradmesh::endpoint gradmesh::services)

gradmesh_library(metrics
  SOURCES metrics/metrics_server.cc metrics/samples.cc
  DEPENDS gradmesh::endpoint prometheus-cpp::core)
target_link_libraries(gradmesh_metrics PRIVATE httplib::httplib)
target_compile_options(gradmesh_metrics PRIVATE -O1)  # For build time.

gradmesh_library(job
  SOURCES job/class_key.cc job/difference.cc job/features.cc job/former_defaults.cc
          job/job_file.cc job/job_file_system.cc job/limits.cc job/reflection.cc job/resolve.cc
          job/rules.cc job/yaml_reader.cc
  DEPENDS gradmesh::messages gradmesh::storage re2::re2 yaml-cpp::yaml-cpp)

gradmesh_library(security
  SOURCES security/accounts.cc security/digest.cc
  DEPENDS gradmesh::job OpenSSL::Crypto)

file(READ ${PROJECT_SOURCE_DIR}/proto/aten_operators.txt aten_operators)
file(CONFIGURE OUTPUT program/aten_operators.inc
  CONTENT "inline constexpr char kAtenOperators[] = R\"(@aten_operators@)\";\n" @ONLY)

gradmesh_library(program
  SOURCES lowering/estimate.cc
          lowering/lowering.cc
          lowering/precision.cc
          lowering/rearrange.cc
          lowering/tensor_parallel.cc
          mesh/layout.cc
          optimizer/schedule.cc
          optimizer/settings.cc
          program/analysis.cc
          program/apply.cc
          program/build.cc
          program/conditions.cc
          program/data_checks.cc
          program/exported.cc
          program/graph_builder.cc
          program/keyed_axes.cc
          program/layer_list.cc
          program/layers/activations.cc
          program/layers/attention.cc
          program/layers/core.cc
          program/layers/initializers.cc
          program/layers/layer_call.cc
          program/layers/merge.cc
          program/layers/normalization.cc
          program/layers/recurrent.cc
          program/layers/sliding.cc
          program/layers/spatial.cc
          program/class_weights.cc
          program/ignored_labels.cc
          program/logits.cc
          program/objective.cc
          program/padding.cc
          program/operators.cc
          program/shape.cc
          program/sizes.cc
          program/variable_patterns.cc
          program/verify.cc
          program/weight_checks.cc
  DEPENDS gradmesh::job absl::flat_hash_map)
target_include_directories(gradmesh_program PRIVATE ${PROJECT_BINARY_DIR})

gradmesh_library(checkpoint
  SOURCES checkpoint/files.cc
          checkpoint/first_version.cc
          checkpoint/folder.cc
          checkpoint/model_config.cc
          checkpoint/model_files.cc
          checkpoint/reader.cc
          checkpoint/redaction.cc
          checkpoint/resumable.cc
          checkpoint/trained_model.cc
  DEPENDS gradmesh::program gradmesh::security absl::crc32c)
