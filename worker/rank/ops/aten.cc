#include "worker/rank/ops/aten.h"

#include "ATen/ScalarOps.h"
#include "ATen/core/dispatch/Dispatcher.h"
#include "absl/strings/str_split.h"
#include "common/base/status.h"

namespace gradmesh::rank {
namespace {

template <typename Item>
c10::IValue TypedList(const c10::IValue& items) {
  c10::List<Item> list;
  for (const c10::IValue& item : items.toListRef()) list.push_back(item.to<Item>());
  return list;
}

// Converts an argument to the type that the schema wants. A Program writes 2 for a float, a number
// for a tensor, and lists without a type of item.
c10::IValue Coerce(c10::IValue value, const c10::Type& wanted) {
  if (value.isNone()) return value;
  if (const auto* optional = wanted.castRaw<c10::OptionalType>()) {
    return Coerce(std::move(value), *optional->getElementType());
  }
  if (wanted.kind() == c10::TypeKind::TensorType && value.isScalar()) {
    return at::native::wrapped_scalar_tensor(value.toScalar());
  }
  if (wanted.kind() == c10::TypeKind::FloatType && value.isInt()) {
    return static_cast<double>(value.toInt());
  }
  const auto* list = wanted.castRaw<c10::ListType>();
  if (list == nullptr) return value;
  switch (list->getElementType()->kind()) {
    case c10::TypeKind::TensorType:
      return TypedList<at::Tensor>(value);
    case c10::TypeKind::OptionalType:
      return TypedList<std::optional<at::Tensor>>(value);
    case c10::TypeKind::FloatType:
      return TypedList<double>(value);
    case c10::TypeKind::BoolType:
      return TypedList<bool>(value);
    default:
      return value.isInt() ? c10::List<int64_t>({value.toInt()}) : TypedList<int64_t>(value);
  }
}

// Our kernels give their results other strides than the module had, on which a view could fail.
std::string_view ForAnyStrides(std::string_view op) {
  if (op == "aten.view.default" || op == "aten._unsafe_view.default") return "aten.reshape.default";
  return op == "aten.view_as.default" ? "aten.reshape_as.default" : op;
}

void UnpackLists(torch::jit::Stack& stack) {
  for (const c10::IValue& result : std::exchange(stack, {})) {
    if (result.isList()) {
      stack.insert(stack.end(), result.toListRef().begin(), result.toListRef().end());
    } else {
      stack.push_back(result);
    }
  }
}

}  // namespace

absl::StatusOr<Operator> BindAten(const v1::Node& node, BoundArguments& arguments) {
  const std::vector<std::string> parts = absl::StrSplit(ForAnyStrides(node.op()), '.');
  const std::optional<c10::OperatorHandle> handle = c10::Dispatcher::singleton().findSchema(
      {"aten::" + parts.at(1), parts.at(2) == "default" ? "" : parts[2]});
  if (!handle) return BadInput("LibTorch has no such operator");
  const c10::FunctionSchema& schema = handle->schema();
  if (schema.is_mutable()) return BadInput("an operator must not write to its arguments");

  const std::vector<c10::Argument>& parameters = schema.arguments();
  if (node.arguments_size() > parameters.size()) {
    return BadInput("it has ", node.arguments_size(), " arguments, but takes ", parameters.size());
  }
  std::vector<int> varying;
  for (int i = 0; i < arguments.size(); ++i) {
    if (c10::IValue* const constant = arguments.constant(i)) {
      *constant = Coerce(std::move(*constant), *parameters[i].type());
    } else {
      varying.push_back(i);
    }
  }
  for (size_t i = node.arguments_size(); i < parameters.size(); ++i) {
    if (!parameters[i].default_value()) {
      return BadInput("it lacks the argument ", parameters[i].name());
    }
    arguments.AppendConstant(*parameters[i].default_value());
  }
  const bool returns_list = std::ranges::any_of(schema.returns(), [](const c10::Argument& result) {
    return result.type()->kind() == c10::TypeKind::ListType;
  });
  return [handle, varying, returns_list, &parameters](Pass& /*pass*/, torch::jit::Stack& stack) {
    for (const int i : varying) {
      if (!stack[i].isTensor()) stack[i] = Coerce(std::move(stack[i]), *parameters[i].type());
    }
    handle->callBoxed(stack);
    if (returns_list) UnpackLists(stack);
    return absl::OkStatus();
  };
}

}  // namespace gradmesh::rank
