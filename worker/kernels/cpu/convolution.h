// Convolutions for the CPU that suit small images with many channels, as the later layers of a
// ResNet have. They multiply no padding, which is over half of the work on an image of 2 x 2, and
// rearrange each part of the weights while it is in the cache. Results do not depend on the number
// of threads.
#ifndef GRADMESH_WORKER_KERNELS_CPU_CONVOLUTION_H_
#define GRADMESH_WORKER_KERNELS_CPU_CONVOLUTION_H_

#include <array>
#include <cstdint>

namespace gradmesh::kernels {

// Images and their gradients are [height, width, rows, channels], so that each pixel is a matrix.
// Weights and their gradients are [outputs, inputs, height, width], as in PyTorch.
struct Convolution {
  struct Axis {
    int64_t input = 0;
    int64_t output = 0;
    int64_t window = 0;
    int64_t stride = 1;
    int64_t padding = 0;
    int64_t dilation = 1;
  };

  int64_t taps() const { return axes[0].window * axes[1].window; }

  int64_t rows = 0;
  int64_t inputs = 0;
  int64_t outputs = 0;
  std::array<Axis, 2> axes;
};

// The bias may be null.
void Convolve(const Convolution& shape, const float* x, const float* weights, const float* bias,
              float* y);
void ConvolveBackward(const Convolution& shape, const float* of_y, const float* weights,
                      float* of_x);
void ConvolveForWeights(const Convolution& shape, const float* x, const float* of_y,
                        float* of_weights);

}  // namespace gradmesh::kernels

#endif  // GRADMESH_WORKER_KERNELS_CPU_CONVOLUTION_H_
