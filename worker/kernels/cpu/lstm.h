#ifndef GRADMESH_WORKER_KERNELS_CPU_LSTM_H_
#define GRADMESH_WORKER_KERNELS_CPU_LSTM_H_

#include <cstdint>

// An LSTM with tanh and sigmoid in host memory. Each thread takes some rows through all steps and
// waits for no other, and the gates are computed while their sums are in the nearest cache. A row's
// results depend neither on the other rows nor on the number of threads.
namespace gradmesh::kernels {

struct Lstm {
  int64_t steps = 0;
  int64_t rows = 0;
  int64_t units = 0;
  // [steps, rows], or null. Where it is false, a row keeps its state and costs nothing.
  const bool* mask = nullptr;
  // [steps + 1, rows, units], from the initial state on.
  float* hidden = nullptr;
  float* cells = nullptr;
  // [steps, rows, 4 * units]: input, forget, candidate and output. Null if no backward pass
  // follows.
  float* gates = nullptr;
};

struct LstmInputs {
  int64_t width = 0;
  const float* x = nullptr;          // [steps, rows, width]
  const float* kernel = nullptr;     // [width, 4 * units]
  const float* recurrent = nullptr;  // [units, 4 * units]
  const float* bias = nullptr;       // [4 * units]
};

struct LstmGradients {
  const float* outputs = nullptr;  // [steps, rows, units]
  // [rows, units]. Those of the final state, which become those of the initial one.
  float* hidden = nullptr;
  float* cells = nullptr;
};

void LstmForward(const Lstm& lstm, const LstmInputs& inputs);

// Replaces the gates by the gradients of the sums that they were made from.
void LstmBackward(const Lstm& lstm, const float* recurrent, const LstmGradients& gradients);

}  // namespace gradmesh::kernels

#endif  // GRADMESH_WORKER_KERNELS_CPU_LSTM_H_
