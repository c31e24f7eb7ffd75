// Times each CUDA kernel beside what PyTorch would run for the same result, and gives its share of
// the bandwidth that a plain copy reaches in the same run. The argument is the number of weights.

#include <algorithm>
#include <chrono>
#include <cstdio>
#include <functional>

#include "ATen/ATen.h"
#include "worker/kernels/id_index.h"
#include "worker/rank/device/gpu.h"

namespace gradmesh::bench {
namespace {

using at::Tensor;
using kernels::Coverage;
using kernels::Rule;
using Work = std::function<void()>;

constexpr int64_t kWidth = 64;
constexpr int kDenseVariables = 128;
constexpr int64_t kBag = 32;

float* Data(const Tensor& tensor) { return tensor.data_ptr<float>(); }
int64_t* Ids(const Tensor& tensor) { return tensor.data_ptr<int64_t>(); }

class Benchmark {
 public:
  Benchmark(const rank::Gpu& gpu, int64_t weights)
      : gpu_(gpu), kernels_(gpu.kernels()), stream_(gpu.current_stream()), rows_(weights / kWidth) {
    for (Tensor* array : {&weights_, &gradient_, &state_[0], &state_[1]}) {
      *array = at::empty({rows_, kWidth}, gpu.device());
      Fill(*array, {kernels::Distribution::Kind::kUniform, 1, 0.5f});
    }
    bandwidth_ = 2 * Bytes(weights_) / Seconds([&] { state_[0].copy_(state_[1]); });
  }

  void Run() {
    std::printf("%ld weights; a copy moves %.0f GB/s\n\n%-34s %9s %9s %12s %8s\n", weights_.numel(),
                bandwidth_ / 1e9, "kernel", "ms", "bandwidth", "PyTorch ms", "speed-up");
    DenseUpdates();
    SparseUpdates();
    RowReads();
    WholeArrayPasses();
  }

 private:
  static double Bytes(const Tensor& tensor) { return static_cast<double>(tensor.nbytes()); }

  // Returns the median time of `work` over several rounds.
  double Seconds(const Work& work) const {
    constexpr int kRepeats = 5;
    std::array<double, 8> rounds = {};
    for (double& seconds : rounds) {
      sums_.cpu();
      const auto start = std::chrono::steady_clock::now();
      for (int i = 0; i < kRepeats; ++i) work();
      sums_.cpu();
      seconds = std::chrono::duration<double>(std::chrono::steady_clock::now() - start).count();
    }
    // The first round is a warm-up.
    std::sort(rounds.begin() + 1, rounds.end());
    return rounds[rounds.size() / 2] / kRepeats;
  }

  // Prints one line of results. `bytes` is the least that must be read and written. `pytorch` is
  // null for an optimizer that PyTorch lacks.
  void Compare(const char* name, double bytes, const Work& ours, const Work& pytorch) const {
    const double seconds = Seconds(ours);
    std::printf("%-34s %9.3f %8.0f%%", name, 1e3 * seconds, 100 * bytes / seconds / bandwidth_);
    if (pytorch) {
      const double theirs = Seconds(pytorch);
      std::printf(" %12.3f %7.2fx", 1e3 * theirs, theirs / seconds);
    }
    std::printf("\n");
  }

  void Fill(const Tensor& array, const kernels::Distribution& distribution) const {
    kernels_.Fill(stream_, distribution, 1, Runs(array.sizes(), Box::Whole(array.sizes())),
                  Data(array));
  }

  Tensor Upload(const std::vector<int64_t>& values) const {
    return at::tensor(values).to(gpu_.device());
  }

  static std::vector<Tensor> Variables(const Tensor& array) { return array.chunk(kDenseVariables); }

  std::vector<kernels::UpdateTarget> DenseTargets() const {
    std::vector<kernels::UpdateTarget> targets;
    for (const Tensor& variable : Variables(weights_)) {
      const int64_t at = variable.storage_offset();
      targets.push_back({.weights = Data(variable),
                         .state = {Data(state_[0]) + at, Data(state_[1]) + at},
                         .rows = variable.numel(),
                         .gradient = Data(gradient_) + at,
                         .gradient_squares = sums_.data_ptr<double>(),
                         .step_squares = sums_.data_ptr<double>()});
    }
    return targets;
  }

  Work Update(Rule rule, std::vector<kernels::UpdateTarget> targets) const {
    const kernels::UpdateStep step = {.rule = rule,
                                      .learning_rate = 1e-6f,
                                      .momentum = rule == Rule::kSgd ? 0.9f : 0,
                                      .mean_rate = 0.1f,
                                      .square_rate = 0.001f,
                                      .epsilon = 1e-7f};
    return [this, step, targets = std::move(targets)] { kernels_.Update(stream_, step, targets); };
  }

  void FusedAdam(at::TensorList w, at::TensorList g, at::TensorList m, at::TensorList v) const {
    at::_fused_adam_(w, g, m, v, {}, std::vector(w.size(), step_), 1e-6, 0.9, 0.999, 0, 1e-7, false,
                     false);
  }

  void DenseUpdates() const {
    const auto w = Variables(weights_);
    const auto g = Variables(gradient_);
    const auto m = Variables(state_[0]);
    const auto v = Variables(state_[1]);
    const auto root_of = [](at::TensorList squares) {
      auto roots = at::_foreach_sqrt(squares);
      at::_foreach_add_(roots, 1e-7);
      return roots;
    };
    const auto follow = [](at::TensorList squares, at::TensorList newest) {
      at::_foreach_mul_(squares, 0.999);
      at::_foreach_addcmul_(squares, newest, newest, 0.001);
    };
    const auto compare = [&](const char* name, Rule rule, int state_tensors, const Work& pytorch) {
      Compare(name, (3 + 2 * state_tensors) * Bytes(weights_), Update(rule, DenseTargets()),
              pytorch);
    };
    compare("adam", Rule::kAdam, 2, [&] { FusedAdam(w, g, m, v); });
    compare("adagrad", Rule::kAdagrad, 1, [&] {
      at::_foreach_addcmul_(m, g, g, 1);
      at::_foreach_addcdiv_(w, g, root_of(m), -1e-6);
    });
    compare("rmsprop", Rule::kRmsprop, 1, [&] {
      follow(m, g);
      at::_foreach_addcdiv_(w, g, root_of(m), -1e-6);
    });
    compare("adadelta", Rule::kAdadelta, 2, [&] {
      follow(m, g);
      const auto change = root_of(v);
      at::_foreach_div_(change, root_of(m));
      at::_foreach_mul_(change, g);
      follow(v, change);
      at::_foreach_add_(w, change, -1e-6);
    });
    compare("lamb, its update", Rule::kLamb, 2, nullptr);
    compare("lion", Rule::kLion, 1, nullptr);
    // These two come last, because they leave negative optimizer state, of which the others would
    // take roots.
    compare("ftrl", Rule::kFtrl, 2, nullptr);
    compare("sgd with momentum", Rule::kSgd, 1,
            [&] { at::_fused_sgd_(w, g, m, 0, 0.9, 1e-6, 0, false, false, false); });
    for (const Tensor& array : {weights_, state_[0], state_[1]}) array.fill_(1);
  }

  void SparseUpdates() const {
    const Tensor rows = at::arange(0, rows_, 16, at::TensorOptions(gpu_.device()).dtype(at::kLong));
    const Tensor gradient = gradient_.narrow(0, 0, rows.numel()).clone();
    kernels::UpdateTarget target = {.weights = Data(weights_),
                                    .state = {Data(state_[0]), Data(state_[1])},
                                    .rows = rows_,
                                    .width = kWidth,
                                    .coverage = Coverage::kListedRows,
                                    .gradient = Data(gradient),
                                    .listed_rows = Ids(rows),
                                    .listed_count = rows.numel()};
    Compare("adam, lazy, on 1 row in 16", 7 * Bytes(gradient), Update(Rule::kAdam, {target}), [&] {
      const Tensor w = weights_.index_select(0, rows);
      const Tensor m = state_[0].index_select(0, rows);
      const Tensor v = state_[1].index_select(0, rows);
      FusedAdam(w, gradient, m, v);
      weights_.index_copy_(0, rows, w);
      state_[0].index_copy_(0, rows, m);
      state_[1].index_copy_(0, rows, v);
    });
    target.coverage = Coverage::kZeroForRest;
    Compare("adam, exact, on 1 row in 16", 6 * Bytes(weights_) + Bytes(gradient),
            Update(Rule::kAdam, {target}), [&] {
              FusedAdam(weights_, gradient_.zero_().index_copy_(0, rows, gradient), state_[0],
                        state_[1]);
            });
  }

  void RowReads() const {
    const int64_t count = rows_ / 4 / kBag * kBag;
    std::vector<int64_t> uniform(count);
    std::vector<int64_t> skewed(count);
    for (int64_t i = 0; i < count; ++i) {
      uniform[i] = static_cast<int64_t>(RandomBits(1, i) % rows_);
      skewed[i] = static_cast<int64_t>(std::pow(rows_, UnitFloat(RandomBits(2, i))));
    }
    const Tensor ids = Upload(uniform);
    const Tensor offsets = at::arange(0, count + 1, kBag, ids.options());
    const Tensor factors = state_[1].flatten().narrow(0, 0, count);
    const Tensor out = state_[0].narrow(0, 0, count);
    Compare(
        "lookup", 2 * Bytes(out),
        [&] { kernels_.GatherRows(stream_, Data(weights_), kWidth, Ids(ids), count, Data(out)); },
        [&] { weights_.index_select(0, ids); });
    for (const bool is_weighted : {false, true}) {
      const kernels::Segments bags = {count / kBag, count, Ids(offsets), Ids(ids),
                                      is_weighted ? Data(factors) : nullptr};
      Compare(
          is_weighted ? "sparse-input matmul" : "pooled lookup", Bytes(out) * (1 + 1.0 / kBag),
          [&] { kernels_.SumRows(stream_, Data(weights_), kWidth, bags, Data(out)); },
          [&] {
            at::embedding_bag(weights_, ids, offsets, false, 0, false,
                              is_weighted ? factors : Tensor(), true);
          });
    }

    const kernels::IdIndex index = kernels::IdIndex::Of(skewed);
    const Tensor starts = Upload(index.offsets);
    const Tensor positions = Upload(index.positions);
    const Tensor groups = Upload(index.groups);
    const Tensor sums = out.narrow(0, 0, std::ssize(index.distinct));
    const kernels::Segments repeats = {sums.size(0), count, Ids(starts), Ids(positions)};
    // PyTorch adds with atomics here, so its result does not repeat.
    Compare(
        "sum of repeated ids, Zipf", Bytes(out) + Bytes(sums),
        [&] { kernels_.SumRows(stream_, Data(weights_), kWidth, repeats, Data(sums)); },
        [&] { sums.zero_().index_add_(0, groups, weights_.narrow(0, 0, count)); });
  }

  void WholeArrayPasses() const {
    const auto targets = DenseTargets();
    const auto gradients = Variables(gradient_);
    const Runs whole(weights_.sizes(), Box::Whole(weights_.sizes()));
    const double bytes = Bytes(weights_);
    Compare(
        "gradient norm", bytes, [&] { kernels_.MeasureGradients(stream_, targets); },
        [&] { at::_foreach_norm(gradients); });
    Compare(
        "overflow check", bytes,
        [&] {
          kernels_.CountNonFinite(stream_, Data(weights_), weights_.numel(),
                                  sums_.data_ptr<double>());
        },
        [&] { weights_.sum().isfinite(); });
    Compare(
        "dropout", 2 * bytes,
        [&] { kernels_.Dropout(stream_, 0.1f, 1, whole, Data(weights_), Data(gradient_)); },
        [&] { at::native_dropout(weights_, 0.1, true); });
    Compare(
        "normal initializer", bytes,
        [&] { Fill(weights_, {kernels::Distribution::Kind::kNormal, 0, 1}); },
        [&] { weights_.normal_(); });
  }

  const rank::Gpu& gpu_;
  const kernels::Kernels& kernels_;
  const Stream stream_;
  const int64_t rows_;
  const Tensor sums_ = at::ones({2}, at::TensorOptions(gpu_.device()).dtype(at::kDouble));
  const Tensor step_ = at::ones({}, gpu_.device());
  Tensor weights_;
  Tensor gradient_;
  std::array<Tensor, 2> state_;
  double bandwidth_ = 0;
};

}  // namespace
}  // namespace gradmesh::bench

int main(int argc, char** argv) {
  const auto gpu = gradmesh::rank::Gpu::Open();
  if (!gpu.ok()) {
    std::printf("skipped, for lack of a GPU: %s\n", gpu.status().ToString().c_str());
    return EXIT_SUCCESS;
  }
  gradmesh::bench::Benchmark(**gpu, argc > 1 ? std::stoll(argv[1]) : int64_t{1} << 28).Run();
}
