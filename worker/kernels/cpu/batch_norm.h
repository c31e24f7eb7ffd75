// The passes of a batch norm on the CPU, over matrices of [rows, channels]. No result depends on
// the number of threads.
#ifndef GRADMESH_WORKER_KERNELS_CPU_BATCH_NORM_H_
#define GRADMESH_WORKER_KERNELS_CPU_BATCH_NORM_H_

#include <cstdint>

namespace gradmesh::kernels {

// y = (x - mean) * scale + shift + residual, and then a ReLU if there is one.
struct BatchNorm {
  int64_t rows = 0;
  int64_t channels = 0;
  const float* x = nullptr;
  // These two have a value for each channel.
  const float* mean = nullptr;
  const float* scale = nullptr;
  bool has_relu = false;
  // Only a ReLU needs this in the backward pass.
  float* y = nullptr;
};

// Writes the sums of x and then those of its squares, for each channel. It reads only `x`.
void SumMoments(const BatchNorm& norm, double* sums);

// The residual may be null.
void Normalize(const BatchNorm& norm, const float* shift, const float* residual);

// With g as the gradient before the ReLU, writes the sums of g and then those of g * (x - mean).
void SumGradientMoments(const BatchNorm& norm, const float* of_y, double* sums);

// Writes of_x = (g - offset - (x - mean) * slope) * scale, and of_residual = g unless that is null.
void NormalizeBackward(const BatchNorm& norm, const float* of_y, const float* offset,
                       const float* slope, float* of_x, float* of_residual);

}  // namespace gradmesh::kernels

#endif  // GRADMESH_WORKER_KERNELS_CPU_BATCH_NORM_H_
