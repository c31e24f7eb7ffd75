#ifndef GRADMESH_WORKER_RANK_OPS_HOST_LSTM_H_
#define GRADMESH_WORKER_RANK_OPS_HOST_LSTM_H_

#include <optional>
#include <vector>

#include "ATen/core/Tensor.h"

namespace gradmesh::rank {

// Runs our own CPU kernel for LSTMs under autograd, on float32 tensors with the rows first. Returns
// the hidden state after each step, and replaces the two tensors of `state` by the last.
at::Tensor HostLstm(const at::Tensor& x, const at::Tensor& kernel, const at::Tensor& recurrent,
                    const at::Tensor& bias, const std::optional<at::Tensor>& mask,
                    std::vector<at::Tensor>& state);

}  // namespace gradmesh::rank

#endif  // GRADMESH_WORKER_RANK_OPS_HOST_LSTM_H_
