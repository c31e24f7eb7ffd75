#include <cmath>

#include "gmock/gmock.h"
#include "tests/conformance/memory.h"
#include "tests/gpu/require_gpu.h"
#include "worker/kernels/cuda/cuda_kernels.h"

namespace gradmesh::conformance {
namespace {

// This test is too large to run on the GPU double.
TEST(CudaKernels, ReachElementsBeyondTwoToThe31) {
  constexpr int64_t kWidth = 64;
  constexpr int64_t kRows = (int64_t{1} << 31) / kWidth + 9;
  size_t free = 0;
  size_t total = 0;
  cudaMemGetInfo(&free, &total);
  if (free < kRows * kWidth * 5) GTEST_SKIP() << "it needs 11 GB of the GPU's memory";
  const kernels::Kernels& gpu = kernels::CudaKernels();
  auto* const table = static_cast<float*>(Allocate(kRows * kWidth * sizeof(float)));
  const std::vector<int64_t> shape = {kRows, kWidth};
  const kernels::Distribution uniform = {kernels::Distribution::Draw::kUniform, 0, 1};
  gpu.Fill(TestStream(), uniform, 1, Runs(shape, Box::Whole(shape)), table);

  const Array<int64_t> last({kRows - 1});
  const Array row(std::vector<float>(kWidth, 1));
  for (const auto coverage : {kernels::Coverage::kListedRows, kernels::Coverage::kZeroForRest}) {
    const kernels::UpdateTarget target = {.weights = table,
                                          .rows = kRows,
                                          .width = kWidth,
                                          .coverage = coverage,
                                          .gradient = row.data(),
                                          .listed_rows = last.data(),
                                          .listed_count = 1};
    gpu.Update(TestStream(), {.learning_rate = 1}, {&target, 1});
  }
  gpu.GatherRows(TestStream(), table, kWidth, last.data(), 1, row.data());
  EXPECT_EQ(row.Read().back(), kernels::DrawElement(uniform, 1, kRows * kWidth - 1) - 1 - 1);
  Free(table);
}

}  // namespace
}  // namespace gradmesh::conformance

int main(int argc, char** argv) {
  testing::InitGoogleMock(&argc, argv);
  gradmesh::conformance::RequireGpus();
  return RUN_ALL_TESTS();
}
