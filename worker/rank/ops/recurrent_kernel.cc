// Implements LSTM, GRU and SimpleRNN over a whole sequence, with Keras's weights and masks: a
// masked step keeps the state and repeats the last output, which is zero at first.

#include "ATen/TensorOperators.h"
#include "ATen/core/grad_mode.h"
#include "ATen/ops/arange.h"
#include "ATen/ops/cat.h"
#include "ATen/ops/gru.h"
#include "ATen/ops/hardsigmoid.h"
#include "ATen/ops/lstm.h"
#include "ATen/ops/stack.h"
#include "ATen/ops/where.h"
#include "worker/rank/ops/host_lstm.h"
#include "worker/rank/ops/kernel_registry.h"

namespace gradmesh::rank {
namespace {

at::Tensor Activate(std::string_view name, const at::Tensor& x) {
  if (name == "tanh") return x.tanh();
  if (name == "sigmoid") return x.sigmoid();
  if (name == "hard_sigmoid") return at::hardsigmoid(x);
  return name == "relu" ? x.relu() : x;
}

// cuDNN takes its weights as views of one buffer, and else warns and copies them at every call.
std::vector<at::Tensor> InOneBuffer(std::vector<at::Tensor> weights) {
  std::vector<at::Tensor> flat;
  std::vector<int64_t> sizes;
  for (const at::Tensor& weight : weights) {
    flat.push_back(weight.flatten());
    sizes.push_back(weight.numel());
  }
  flat = at::cat(flat).split_with_sizes(sizes);
  for (size_t i = 0; i < weights.size(); ++i) weights[i] = flat[i].view_as(weights[i]);
  return weights;
}

// Takes steps[b][t] of each sequence b. A deterministic backward pass sorts one key for each index,
// so whole vectors are selected, where a gather would have an index for each of their elements.
at::Tensor PickSteps(const at::Tensor& sequences, const at::Tensor& steps) {
  const at::Tensor rows = at::arange(sequences.size(0), steps.options()).unsqueeze(1);
  const at::Tensor positions = steps.add(rows, /*alpha=*/sequences.size(1));
  return sequences.flatten(0, 1).index_select(0, positions.flatten()).unflatten(0, steps.sizes());
}

struct RecurrentArguments {
  std::string_view cell;
  const at::Tensor& x;
  const at::Tensor& kernel;
  const at::Tensor& recurrent_kernel;
  const std::optional<at::Tensor>& bias;
  const std::optional<at::Tensor>& mask;
  ListArgument<at::Tensor> states;
  std::string_view activation;
  std::string_view recurrent_activation;
  // Dropout multiplies what each gate reads of the input and of the state by these factors. Their
  // shapes are [B, gates, width] and [B, gates, units].
  std::optional<at::Tensor> input_factors;
  std::optional<at::Tensor> state_factors;
};

// Runs one call of a recurrent layer on the fastest kernel that supports its options.
class Recurrence {
 public:
  Recurrence(const Device& device, const RecurrentArguments& given)
      : device_(device),
        cell_(given.cell),
        x_(given.x),
        kernel_(given.kernel),
        recurrent_(given.recurrent_kernel),
        mask_(given.mask),
        activation_(given.activation),
        gate_activation_(given.recurrent_activation),
        input_factors_(given.input_factors),
        state_factors_(given.state_factors),
        has_initial_state_(given.states.size() > 0) {
    input_bias_ = recurrent_bias_ = kernel_.new_zeros({kernel_.size(1)});
    if (const auto& bias = given.bias) {
      input_bias_ = bias->dim() == 1 ? *bias : (*bias)[0];
      if (bias->dim() == 2) recurrent_bias_ = (*bias)[1];
    }
    for (size_t i = 0; i < given.states.size(); ++i) state_.push_back(given.states[i]);
    state_.resize(is_lstm() ? 2 : 1, x_.new_zeros({x_.size(0), units()}));
  }

  // Returns the outputs of all steps, and then the final states.
  torch::jit::Stack Run() {
    const bool is_standard = (is_lstm() || cell_ == "gru") && activation_ == "tanh" &&
                             gate_activation_ == "sigmoid" && !state_factors_;
    torch::jit::Stack results = {!is_standard ? StepByStep()
                                 : is_lstm() && x_.is_cpu() && x_.scalar_type() == at::kFloat
                                     ? OnHost()
                                 : mask_ ? FusedWithMask()
                                         : Fused()};
    results.insert(results.end(), state_.begin(), state_.end());
    return results;
  }

 private:
  bool is_lstm() const { return cell_ == "lstm"; }
  int64_t units() const { return recurrent_.size(0); }
  int64_t gate_count() const { return recurrent_.size(1) / units(); }

  at::Tensor OnHost() {
    const at::Tensor hidden =
        HostLstm(x_, kernel_, recurrent_, input_bias_ + recurrent_bias_, mask_, state_);
    return mask_ && has_initial_state_ ? hidden * (mask_->cumsum(1) > 0).unsqueeze(2) : hidden;
  }

  // Uses LibTorch's fused kernels, which on a GPU are cuDNN's.
  at::Tensor Fused() {
    std::vector<at::Tensor> weights;
    for (const at::Tensor& weight : {kernel_.t(), recurrent_.t(), input_bias_, recurrent_bias_}) {
      const std::vector<at::Tensor> gates = is_lstm() ? std::vector{weight} : weight.chunk(3);
      weights.push_back(is_lstm() ? weight.contiguous() : at::cat({gates[1], gates[0], gates[2]}));
    }
    if (!x_.is_cpu()) {
      weights = InOneBuffer(weights);
      device_.PrepareRecurrence(x_.scalar_type());
    }
    const bool train = at::GradMode::is_enabled();
    const auto layered = [&](int i) { return state_[i].unsqueeze(0).contiguous(); };
    at::Tensor outputs;
    if (is_lstm()) {
      std::tie(outputs, state_[0], state_[1]) = at::lstm(
          x_, {layered(0), layered(1)}, weights, true, 1, 0, train, false, /*batch_first=*/true);
    } else {
      std::tie(outputs, state_[0]) =
          at::gru(x_, layered(0), weights, true, 1, 0, train, false, /*batch_first=*/true);
    }
    PrepareBackwardFrom(outputs);
    for (at::Tensor& state : state_) {
      PrepareBackwardFrom(state);
      state = state.squeeze(0);
    }
    return outputs;
  }

  // Sets the device up again before the backward pass, since a layer of another type may have run
  // since the forward pass.
  void PrepareBackwardFrom(const at::Tensor& result) const {
    if (result.is_cpu() || !result.requires_grad()) return;
    result.register_hook([&device = device_, type = x_.scalar_type()](
                             const at::Tensor& /*gradient*/) { device.PrepareRecurrence(type); });
  }

  // The fused kernels take no mask. So each row's real steps move to the front, and on the rest one
  // more input saturates the gates of an LSTM, which then carry its cell to the end unchanged.
  at::Tensor FusedWithMask() {
    constexpr float kSaturating = 1e4;
    const auto [is_padding, order] =
        mask_->logical_not().to(at::kByte).sort(/*stable=*/true, 1, /*descending=*/false);
    x_ = PickSteps(x_, order);
    if (is_lstm()) {
      const at::Tensor hold = kernel_.new_zeros({4, units()});
      hold[0].fill_(-kSaturating);
      hold[1].fill_(kSaturating);
      x_ = at::cat({x_, is_padding.unsqueeze(2).to(x_.scalar_type())}, 2);
      kernel_ = at::cat({kernel_, hold.view({1, -1})});
    }
    const at::Tensor first_output = state_[0];
    const at::Tensor seen = mask_->cumsum(1);
    const at::Tensor has_begun = (seen > 0).unsqueeze(2);
    at::Tensor outputs = PickSteps(Fused(), (seen - 1).clamp_min(0)) * has_begun;
    state_[0] = at::where(has_begun.select(1, -1), outputs.select(1, -1), first_output);
    return outputs;
  }

  at::Tensor StepByStep() {
    std::vector<at::Tensor> outputs;
    at::Tensor output = x_.new_zeros({x_.size(0), units()});
    gate_kernels_ = recurrent_.chunk(gate_count(), 1);
    gate_biases_ = recurrent_bias_.chunk(gate_count());
    for (const at::Tensor& input : (FromInputs() + input_bias_).unbind(1)) {
      const std::vector<at::Tensor> next = Step(input);
      const auto update = [&](const at::Tensor& now, const at::Tensor& before) {
        return mask_ ? at::where(mask_->narrow(1, std::ssize(outputs), 1), now, before) : now;
      };
      for (size_t i = 0; i < next.size(); ++i) state_[i] = update(next[i], state_[i]);
      output = update(next[0], output);
      outputs.push_back(output);
    }
    return at::stack(outputs, 1);
  }

  // Returns what the inputs of all steps add to all gates.
  at::Tensor FromInputs() const {
    if (!input_factors_) return x_.matmul(kernel_);
    std::vector<at::Tensor> gates = kernel_.chunk(gate_count(), 1);
    for (int i = 0; i < std::ssize(gates); ++i) {
      gates[i] = (x_ * input_factors_->narrow(1, i, 1)).matmul(gates[i]);
    }
    return at::cat(gates, 2);
  }

  // Returns what a state adds to one gate.
  at::Tensor FromState(int gate, const at::Tensor& state) const {
    const at::Tensor kept = state_factors_ ? state * state_factors_->select(1, gate) : state;
    return gate_biases_[gate].addmm(kept, gate_kernels_[gate]);
  }

  // Returns the next states. `input` is what the step's input adds to all gates.
  std::vector<at::Tensor> Step(const at::Tensor& input) const {
    if (is_lstm()) return LstmStep(input);
    if (cell_ == "simple_rnn") return {Activate(activation_, input + FromState(0, state_[0]))};
    return {GruStep(input)};
  }

  std::vector<at::Tensor> LstmStep(const at::Tensor& input) const {
    // Without dropout, all gates read the same state, so one product serves them.
    std::vector<at::Tensor> gates =
        (state_factors_ ? input : input.addmm(state_[0], recurrent_)).chunk(4, 1);
    for (int i = 0; i < 4 && state_factors_; ++i) gates[i] = gates[i] + FromState(i, state_[0]);
    const auto gate = [&](int i) { return Activate(gate_activation_, gates[i]); };
    const at::Tensor cell = gate(1) * state_[1] + gate(0) * Activate(activation_, gates[2]);
    return {gate(3) * Activate(activation_, cell), cell};
  }

  at::Tensor GruStep(const at::Tensor& input) const {
    const at::Tensor& h = state_[0];
    const std::vector<at::Tensor> x = input.chunk(3, 1);
    const at::Tensor keep = Activate(gate_activation_, x[0] + FromState(0, h));
    const at::Tensor reset = Activate(gate_activation_, x[1] + FromState(1, h));
    const at::Tensor past = cell_ == "gru" ? reset * FromState(2, h) : FromState(2, reset * h);
    return Activate(activation_, x[2] + past).lerp(h, keep);
  }

  const Device& device_;
  const std::string cell_;
  at::Tensor x_;
  at::Tensor kernel_;
  const at::Tensor recurrent_;
  const std::optional<at::Tensor> mask_;
  const std::string activation_;
  const std::string gate_activation_;
  const std::optional<at::Tensor> input_factors_;
  const std::optional<at::Tensor> state_factors_;
  const bool has_initial_state_;
  at::Tensor input_bias_;
  at::Tensor recurrent_bias_;
  std::vector<at::Tensor> state_;
  // StepByStep splits the recurrent kernel and its bias by gate, once for all steps.
  std::vector<at::Tensor> gate_kernels_;
  std::vector<at::Tensor> gate_biases_;
};

class RecurrentKernel {
 public:
  explicit RecurrentKernel(const Binding& binding) : device_(binding.context.device()) {}

  torch::jit::Stack operator()(Pass& /*pass*/, std::string_view cell, const at::Tensor& x,
                               const at::Tensor& kernel, const at::Tensor& recurrent_kernel,
                               const std::optional<at::Tensor>& bias,
                               const std::optional<at::Tensor>& mask,
                               ListArgument<at::Tensor> states, std::string_view activation,
                               std::string_view recurrent_activation) const {
    const RecurrentArguments given = {cell, x,      kernel,     recurrent_kernel,    bias,
                                      mask, states, activation, recurrent_activation};
    return Recurrence(device_, given).Run();
  }

 private:
  const Device& device_;
};

class RecurrentWithDropoutKernel {
 public:
  explicit RecurrentWithDropoutKernel(const Binding& binding) : device_(binding.context.device()) {}

  torch::jit::Stack operator()(Pass& pass, std::string_view cell, const at::Tensor& x,
                               const at::Tensor& kernel, const at::Tensor& recurrent_kernel,
                               const std::optional<at::Tensor>& bias,
                               const std::optional<at::Tensor>& mask,
                               ListArgument<at::Tensor> states, std::string_view activation,
                               std::string_view recurrent_activation,
                               const std::optional<at::Tensor>& input_factors,
                               const at::Tensor& state_factors) const {
    RecurrentArguments given = {cell, x,      kernel,     recurrent_kernel,    bias,
                                mask, states, activation, recurrent_activation};
    // Evaluation leaves the factors out, and so may use the fused kernels.
    if (pass.training) {
      given.input_factors = input_factors;
      given.state_factors = state_factors;
    }
    return Recurrence(device_, given).Run();
  }

 private:
  const Device& device_;
};

}  // namespace

void AddRecurrentKernel(KernelRegistry& kernels) {
  kernels.Add<RecurrentKernel>("gradmesh.recurrent");
  kernels.Add<RecurrentWithDropoutKernel>("gradmesh.recurrent_with_dropout");
}

}  // namespace gradmesh::rank
