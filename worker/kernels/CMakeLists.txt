gradmesh_library(kernels
  SOURCES cpu/convolution.cc cpu/cpu_kernels.cc cpu/deferred_steps.cc cpu/parallel.cc
          cpu/row_program.cc cpu/simd_attention.cc cpu/simd_batch_norm.cc cpu/simd_lstm.cc
          cpu/simd_product.cc cpu/simd_replay.cc cpu/simd_row_program.cc cpu/simd_rows.cc
          cpu/simd_update.cc id_index.cc
  DEPENDS gradmesh::base hwy::hwy hwy::hwy_contrib OpenMP::OpenMP_CXX)
# Highway includes each of these files again for each instruction set.
set_target_properties(gradmesh_kernels PROPERTIES UNITY_BUILD OFF)
# Without contraction into fused multiply-adds, every instruction set gives the same bits.
target_compile_options(gradmesh_kernels PRIVATE -O3 -ffp-contract=off -fno-math-errno)
# Only AVX-512, AVX2 and SSE2 are built. The other targets would add build time and no speed.
target_compile_definitions(gradmesh_kernels PUBLIC
  "HWY_DISABLED_TARGETS=(HWY_SSSE3|HWY_SSE4|HWY_AVX3_DL|HWY_AVX3_ZEN4|HWY_AVX3_SPR|HWY_AVX10_2)")

if(GRADMESH_CUDA)
  gradmesh_library(cuda_kernels SOURCES cuda/cuda_kernels.cu DEPENDS gradmesh::base CUDA::cudart)
  # These flags make the GPU round as the CPU's kernels do.
  target_compile_options(gradmesh_cuda_kernels PRIVATE --fmad=false --ftz=true)
endif()
