#include "worker/rank/ops/widened.h"

#include <algorithm>
#include <memory>

#include "ATen/core/List.h"
#include "common/base/status.h"

namespace gradmesh::rank {
namespace {

// Pairs a 16-bit argument with its float32 copy. Autograd knows neither tensor, but both share
// their memory with tensors that it does know.
struct Copy {
  at::Tensor narrow;
  at::Tensor wide;
};

void Widen(c10::IValue& argument, std::vector<Copy>& copies) {
  // A list that has tensors is made anew for each call, so it can be changed in place.
  if (argument.isList()) {
    const c10::impl::GenericList list = argument.toList();
    for (size_t i = 0; i < list.size(); ++i) {
      c10::IValue item = list.get(i);
      if (!item.isTensor()) continue;
      Widen(item, copies);
      list.set(i, std::move(item));
    }
  } else if (argument.isTensor() && Has16Bits(argument.toTensor().scalar_type())) {
    at::Tensor wide = argument.toTensor().to(at::kFloat);
    copies.push_back({argument.toTensor().variable_data(), wide.variable_data()});
    argument = std::move(wide);
  }
}

// The copies that autograd has saved give up their memory until the gradient of a result arrives.
void SetAside(std::vector<Copy> copies, const torch::jit::Stack& results) {
  std::erase_if(copies, [&](const Copy& copy) {
    return copy.wide.storage().use_count() == 1 ||
           std::ranges::any_of(results, [&](const c10::IValue& result) {
             return result.isTensor() && result.toTensor().is_alias_of(copy.wide);
           });
  });
  if (copies.empty()) return;
  for (const Copy& copy : copies) GiveUpMemory(copy.wide);
  const auto waiting = std::make_shared<std::vector<Copy>>(std::move(copies));
  for (const c10::IValue& result : results) {
    if (!result.isTensor() || !result.toTensor().requires_grad()) continue;
    result.toTensor().register_hook([waiting](const at::Tensor& /*gradient*/) {
      for (const Copy& copy : std::exchange(*waiting, {})) {
        RegainMemory(copy.wide);
        copy.wide.copy_(copy.narrow);
      }
    });
  }
}

}  // namespace

Operator Widened(Operator inner, std::vector<at::ScalarType> result_types) {
  return [inner = std::move(inner), types = std::move(result_types)](Pass& pass,
                                                                     torch::jit::Stack& stack) {
    std::vector<Copy> copies;
    for (c10::IValue& argument : stack) Widen(argument, copies);
    GM_RETURN_IF_ERROR(inner(pass, stack));
    SetAside(std::move(copies), stack);
    for (size_t i = 0; i < std::min(stack.size(), types.size()); ++i) {
      if (stack[i].isTensor() && Has16Bits(types[i])) stack[i] = stack[i].toTensor().to(types[i]);
    }
    return absl::OkStatus();
  };
}

}  // namespace gradmesh::rank
