#ifndef GRADMESH_WORKER_RANK_OPS_UNBOXING_H_
#define GRADMESH_WORKER_RANK_OPS_UNBOXING_H_

#include <optional>
#include <string>
#include <string_view>
#include <type_traits>
#include <utility>
#include <vector>

#include "ATen/core/Tensor.h"
#include "ATen/core/stack.h"
#include "absl/status/statusor.h"

// Calls a kernel with typed parameters on a stack of boxed arguments.
namespace gradmesh::rank {

// Each specialization ties a C++ type that a kernel may take to its name in the operator registry.
template <typename T>
struct Unboxed;

template <>
struct Unboxed<at::Tensor> {
  static constexpr std::string_view kType = "Tensor";
  static const at::Tensor& From(const c10::IValue& boxed) { return boxed.toTensor(); }
};
// A kernel takes this for a tensor that the frame may not hold, such as an embedding table.
template <>
struct Unboxed<c10::IValue> {
  static constexpr std::string_view kType = "Tensor";
  static c10::IValue From(const c10::IValue& boxed) { return boxed; }
};
template <>
struct Unboxed<std::optional<at::Tensor>> {
  static constexpr std::string_view kType = "Tensor?";
  static std::optional<at::Tensor> From(const c10::IValue& boxed) {
    return boxed.toOptional<at::Tensor>();
  }
};
template <>
struct Unboxed<bool> {
  static constexpr std::string_view kType = "bool";
  static bool From(const c10::IValue& boxed) { return boxed.toBool(); }
};
template <>
struct Unboxed<int64_t> {
  static constexpr std::string_view kType = "int";
  static int64_t From(const c10::IValue& boxed) { return boxed.toInt(); }
};
template <>
struct Unboxed<std::optional<int64_t>> {
  static constexpr std::string_view kType = "int?";
  static std::optional<int64_t> From(const c10::IValue& boxed) {
    return boxed.toOptional<int64_t>();
  }
};

template <>
struct Unboxed<double> {
  static constexpr std::string_view kType = "float";
  static double From(const c10::IValue& boxed) { return boxed.toScalar().toDouble(); }
};
template <>
struct Unboxed<std::optional<double>> {
  static constexpr std::string_view kType = "float?";
  static std::optional<double> From(const c10::IValue& boxed) {
    return boxed.isNone() ? std::nullopt : std::optional(boxed.toScalar().toDouble());
  }
};
template <>
struct Unboxed<at::Scalar> {
  static constexpr std::string_view kType = "Scalar";
  static at::Scalar From(const c10::IValue& boxed) { return boxed.toScalar(); }
};
template <>
struct Unboxed<std::string_view> {
  static constexpr std::string_view kType = "str";
  static std::string_view From(const c10::IValue& boxed) { return boxed.toStringRef(); }
};

// Views a list argument without copying it.
template <typename Item>
struct ListArgument {
  size_t size() const { return items.size(); }
  Item operator[](size_t i) const { return Unboxed<Item>::From(items.at(i)); }
  std::vector<Item> ToVector() const {
    std::vector<Item> all;
    all.reserve(size());
    for (const c10::IValue& item : items) all.push_back(Unboxed<Item>::From(item));
    return all;
  }

  c10::ArrayRef<c10::IValue> items;
};
template <>
struct Unboxed<ListArgument<at::Tensor>> {
  static constexpr std::string_view kType = "Tensor[]";
  static ListArgument<at::Tensor> From(const c10::IValue& boxed) { return {boxed.toListRef()}; }
};
template <>
struct Unboxed<ListArgument<c10::IValue>> {
  static constexpr std::string_view kType = "Tensor[]";
  static ListArgument<c10::IValue> From(const c10::IValue& boxed) { return {boxed.toListRef()}; }
};

template <>
struct Unboxed<ListArgument<int64_t>> {
  static constexpr std::string_view kType = "int[]";
  static ListArgument<int64_t> From(const c10::IValue& boxed) { return {boxed.toListRef()}; }
};
template <>
struct Unboxed<ListArgument<double>> {
  static constexpr std::string_view kType = "float[]";
  static ListArgument<double> From(const c10::IValue& boxed) { return {boxed.toListRef()}; }
};
template <>
struct Unboxed<ListArgument<at::Scalar>> {
  static constexpr std::string_view kType = "Scalar[]";
  static ListArgument<at::Scalar> From(const c10::IValue& boxed) { return {boxed.toListRef()}; }
};

inline absl::Status BoxResult(torch::jit::Stack results, torch::jit::Stack& stack) {
  stack = std::move(results);
  return absl::OkStatus();
}

inline absl::Status BoxResult(c10::IValue result, torch::jit::Stack& stack) {
  stack.clear();
  stack.push_back(std::move(result));
  return absl::OkStatus();
}

template <typename Result>
absl::Status BoxResult(absl::StatusOr<Result> result, torch::jit::Stack& stack) {
  return result.ok() ? BoxResult(*std::move(result), stack) : result.status();
}

// Replaces the arguments on the stack by the kernel's results.
template <typename... Parameters, typename Kernel>
absl::Status CallUnboxed(const Kernel& kernel, torch::jit::Stack& stack) {
  auto result = [&]<size_t... kPositions>(std::index_sequence<kPositions...> /*positions*/) {
    return kernel(Unboxed<std::decay_t<Parameters>>::From(stack[kPositions])...);
  }(std::index_sequence_for<Parameters...>());
  return BoxResult(std::move(result), stack);
}

}  // namespace gradmesh::rank

#endif  // GRADMESH_WORKER_RANK_OPS_UNBOXING_H_
