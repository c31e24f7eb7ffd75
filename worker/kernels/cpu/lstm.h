#ifndef GRADMESH_WORKER_KERNELS_CPU_LSTM_H_
#define GRADMESH_WORKER_KERNELS_CPU_LSTM_H_

#include <cstdint>

// A fused LSTM layer for the CPU, with tanh and sigmoid activations. Each thread takes some rows of
// the batch through all time steps and waits for no other, and the gates are computed while their
// pre-activations are in the L1 cache. A row's results depend neither on the other rows nor on the
// number of threads.
namespace gradmesh::kernels {

struct Lstm {
  int64_t steps = 0;
  int64_t rows = 0;
  int64_t units = 0;
  // The mask is [steps, rows], or null. Where it is false, a row keeps its state and costs nothing.
  const bool* mask = nullptr;
  // Both states are [steps + 1, rows, units]. The caller puts the initial state first.
  float* hidden = nullptr;
  float* cells = nullptr;
  // The gates are [steps, rows, 4 * units], in the order input, forget, candidate and output. They
  // may be null if no backward pass follows.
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
  // These two are [rows, units]. They hold the final state's gradients on entry, and the initial
  // state's on return.
  float* hidden = nullptr;
  float* cells = nullptr;
};

void LstmForward(const Lstm& lstm, const LstmInputs& inputs);

// Overwrites `lstm.gates` with the gradients of the gates' pre-activations.
void LstmBackward(const Lstm& lstm, const float* recurrent, const LstmGradients& gradients);

}  // namespace gradmesh::kernels

#endif  // GRADMESH_WORKER_KERNELS_CPU_LSTM_H_
