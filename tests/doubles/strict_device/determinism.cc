// Knows which CUDA kernels are not deterministic. The kernels that throw are the callers of
// Context::alertNotDeterministic in LibTorch 2.11.

#include <set>
#include <string>

#include "ATen/Context.h"
#include "ATen/core/Reduction.h"
#include "tests/doubles/strict_device/strict_device.h"

namespace gradmesh::doubles::strict {
namespace {

bool Alerts(const c10::FunctionSchema& schema, const std::vector<c10::IValue>& arguments) {
  static const auto& always = *new std::set<std::string>{
      "aten::_adaptive_avg_pool2d_backward",
      "aten::_adaptive_avg_pool3d_backward",
      "aten::_ctc_loss_backward",
      "aten::_upsample_bicubic2d_aa_backward",
      "aten::_upsample_bilinear2d_aa_backward",
      "aten::adaptive_avg_pool3d_backward",
      "aten::adaptive_max_pool2d_backward",
      "aten::avg_pool3d_backward",
      "aten::fractional_max_pool2d_backward",
      "aten::fractional_max_pool3d_backward",
      "aten::grid_sampler_2d_backward",
      "aten::grid_sampler_3d_backward",
      "aten::index_reduce",
      "aten::max_pool3d_with_indices_backward",
      "aten::max_unpool2d",
      "aten::max_unpool3d",
      "aten::put_",
      "aten::reflection_pad1d_backward",
      "aten::reflection_pad3d_backward",
      "aten::replication_pad1d_backward",
      "aten::replication_pad2d_backward",
      "aten::replication_pad3d_backward",
      "aten::upsample_bicubic2d_backward",
      "aten::upsample_bilinear2d_backward",
      "aten::upsample_linear1d_backward",
      "aten::upsample_trilinear3d_backward",
  };
  constexpr int64_t kBagModeMax = 2;
  const std::string& name = schema.name();
  const auto given = [&](const char* argument) {
    const std::optional<int> i = schema.argumentIndexWithName(argument);
    return i ? arguments[*i] : c10::IValue();
  };
  if (name == "aten::nll_loss2d_forward") return given("reduction").toInt() != at::Reduction::None;
  if (name == "aten::scatter") return given("src").isTensor() && given("reduce") == "multiply";
  if (name == "aten::scatter_reduce") return given("reduce") == "prod";
  if (name == "aten::_embedding_bag_dense_backward") return given("mode").toInt() == kBagModeMax;
  if (name == "aten::bincount") return given("weights").isTensor();
  if (name == "aten::histc") return given("self").toTensor().is_floating_point();
  if (name == "aten::median" || name == "aten::nanmedian") return given("dim").isInt();
  return always.contains(name);
}

// CUB scans a single line in an order that depends on timing, and LibTorch gives no alert.
bool ScansByTiming(const std::string& name, const std::vector<c10::IValue>& arguments) {
  if (name != "aten::cumprod" && name != "aten::_logcumsumexp") return false;
  const at::Tensor& x = arguments[0].toTensor();
  return x.numel() > 1 && x.numel() == x.size(arguments[1].toInt());
}

}  // namespace

void CheckDeterminism(const c10::FunctionSchema& schema,
                      const std::vector<c10::IValue>& arguments) {
  const bool alerts = Alerts(schema, arguments);
  if (alerts) at::Context::alertNotDeterministic(schema.name());
  counts().unrepeatable_kernels += alerts || ScansByTiming(schema.name(), arguments);
  if (at::globalContext().deterministicAlgorithms() &&
      (schema.name().starts_with("aten::scatter_add") ||
       schema.name().starts_with("aten::index_add"))) {
    counts().sorted_keys += arguments[2].toTensor().numel();
  }
}

}  // namespace gradmesh::doubles::strict
