// A double of CudaKernels: the same kernels, over the same grids, on the host.

#include <cstring>
#include <stdexcept>
#include <string>
#include <vector>

#include "absl/log/absl_check.h"
#include "tests/doubles/cuda/failed_assertion.h"
#include "tests/doubles/cuda/queue.h"
#include "worker/kernels/cuda/cuda_kernels.h"
#include "worker/kernels/grid/grid_kernels.h"

namespace gradmesh::kernels {
namespace {

using doubles::OnHost;

template <typename Shared>
struct HostBlock {
  int64_t index() const { return number; }
  Shared& shared() const { return memory; }

  // The threads run in another order each time, so that a missing barrier shows.
  template <typename Work>
  void Each(Work work) const {
    const auto order = static_cast<int>(RandomBits(number, ++barriers) % grid::kThreads);
    for (int thread = 0; thread < grid::kThreads; ++thread) work(thread ^ order);
  }

  int64_t number;
  Shared& memory;
  mutable int barriers = 0;
};

class HostLauncher {
 public:
  template <typename Kernel>
  void Launch(Stream /*stream*/, int64_t blocks, const Kernel& kernel) {
    static_assert(std::is_trivially_copyable_v<Kernel> && sizeof kernel < 32'000);
    static_assert(sizeof(typename Kernel::Shared) <= 48 << 10);
    ABSL_CHECK_GT(blocks, 0);
    for (int64_t block = blocks - 1; block >= 0; --block) {
      typename Kernel::Shared shared;
      std::memset(static_cast<void*>(&shared), 0xff, sizeof shared);
      kernel(HostBlock<typename Kernel::Shared>{block, shared});
    }
  }

  grid::Sums* Scratch(Stream /*stream*/) { return scratch_.data(); }

 private:
  std::vector<grid::Sums> scratch_{grid::kScratchSums, {NAN, NAN}};
};

// Turns device addresses into the host's, and puts each call on its stream.
class KernelsDouble final : public Kernels {
 public:
  void GatherRows(Stream stream, const float* source, int64_t width, const int64_t* rows,
                  int64_t count, float* out) const override {
    On(stream, [=, this] {
      grid_.GatherRows({}, OnHost(source), width, OnHost(rows), count, OnHost(out));
    });
  }

  void SumRows(Stream stream, const float* source, int64_t width, const Segments& segments,
               float* out) const override {
    const Segments moved = {segments.count, segments.entries, OnHost(segments.offsets),
                            OnHost(segments.rows), OnHost(segments.weights)};
    On(stream, [=, this] { grid_.SumRows({}, OnHost(source), width, moved, OnHost(out)); });
  }

  void Fill(Stream stream, const Distribution& distribution, uint64_t key, const Runs& part,
            float* out) const override {
    On(stream, [=, this] { grid_.Fill({}, distribution, key, part, OnHost(out)); });
  }

  void Dropout(Stream stream, float rate, uint64_t key, const Runs& part, const float* in,
               float* out) const override {
    On(stream, [=, this] { grid_.Dropout({}, rate, key, part, OnHost(in), OnHost(out)); });
  }

  void MeasureGradients(Stream stream, std::span<const UpdateTarget> targets) const override {
    On(stream, [this, moved = Moved(targets)] { grid_.MeasureGradients({}, moved); });
  }

  void MeasureSteps(Stream stream, const UpdateStep& step,
                    std::span<const UpdateTarget> targets) const override {
    On(stream, [this, step, moved = Moved(targets)] { grid_.MeasureSteps({}, step, moved); });
  }

  void Update(Stream stream, const UpdateStep& step,
              std::span<const UpdateTarget> targets) const override {
    On(stream, [this, step, moved = Moved(targets)] { grid_.Update({}, step, moved); });
  }

  void AddPenalty(Stream stream, const float* values, int64_t count, float l1, float l2,
                  double* sum) const override {
    On(stream, [=, this] { grid_.AddPenalty({}, OnHost(values), count, l1, l2, OnHost(sum)); });
  }

  void CountNonFinite(Stream stream, const float* values, int64_t count,
                      double* sum) const override {
    On(stream, [=, this] { grid_.CountNonFinite({}, OnHost(values), count, OnHost(sum)); });
  }

 private:
  static void On(Stream stream, std::function<void()> work) {
    ABSL_CHECK(stream.handle != nullptr) << "a kernel was launched on the default stream";
    if (doubles::FailedAssertion::Fails("launch")) {
      throw std::runtime_error(std::string("launching a CUDA kernel failed: ") +
                               doubles::FailedAssertion::kText);
    }
    static_cast<doubles::Queue*>(stream.handle)->Add(std::move(work));
  }

  static std::vector<UpdateTarget> Moved(std::span<const UpdateTarget> targets) {
    std::vector<UpdateTarget> moved(targets.begin(), targets.end());
    const auto move = [](auto*&... pointers) { ((pointers = OnHost(pointers)), ...); };
    for (UpdateTarget& t : moved) {
      move(t.weights, t.gradient, t.listed_rows, t.penalty, t.gradient_squares, t.step_squares);
      for (float*& tensor : t.state) move(tensor);
      for (uint16_t*& tensor : t.bfloat16_state.values) move(tensor);
      move(t.bfloat16_state.part);
    }
    return moved;
  }

  grid::GridKernels<HostLauncher> grid_;
};

}  // namespace

const Kernels& CudaKernels() {
  static const Kernels* const kernels = new KernelsDouble;
  return *kernels;
}

}  // namespace gradmesh::kernels
