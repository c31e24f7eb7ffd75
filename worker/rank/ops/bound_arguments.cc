#include "worker/rank/ops/bound_arguments.h"

#include <algorithm>

#include "ATen/core/jit_type.h"
#include "worker/rank/device/device.h"

namespace gradmesh::rank {
namespace {

bool ReadsFrame(const v1::Argument& argument) {
  return argument.has_value() || std::ranges::any_of(argument.list().items(), ReadsFrame);
}

c10::IValue ToConstant(const v1::Argument& argument, at::Device device) {
  switch (argument.kind_case()) {
    case v1::Argument::kInteger:
      return argument.integer();
    case v1::Argument::kReal:
      return argument.real();
    case v1::Argument::kComplexNumber:
      return c10::complex<double>(argument.complex_number().real(),
                                  argument.complex_number().imaginary());
    case v1::Argument::kFlag:
      return argument.flag();
    case v1::Argument::kText:
      return argument.text();
    case v1::Argument::kType:
      return ToScalarType(argument.type());
    case v1::Argument::kDevice:
      return device;
    case v1::Argument::kList: {
      c10::impl::GenericList list(c10::AnyType::get());
      for (const v1::Argument& item : argument.list().items()) {
        list.push_back(ToConstant(item, device));
      }
      return list;
    }
    default:
      return {};
  }
}

}  // namespace

BoundArguments::BoundArguments(const v1::Node& node, at::Device device)
    : constants_(node.arguments_size()) {
  for (int position = 0; position < node.arguments_size(); ++position) {
    const v1::Argument& argument = node.arguments(position);
    if (ReadsFrame(argument)) {
      readers_.emplace_back(position, ReaderOf(argument, device));
    } else {
      constants_[position] = ToConstant(argument, device);
    }
  }
}

c10::IValue* BoundArguments::constant(int position) {
  const bool varies = std::ranges::count(readers_, position, &std::pair<int, Reader>::first) > 0;
  return varies ? nullptr : &constants_[position];
}

void BoundArguments::Load(const Frame& frame, torch::jit::Stack& stack) const {
  stack.assign(constants_.begin(), constants_.end());
  for (const auto& [position, read] : readers_) stack[position] = read(frame);
}

BoundArguments::Reader BoundArguments::ReaderOf(const v1::Argument& argument, at::Device device) {
  if (argument.has_value()) {
    return [id = argument.value()](const Frame& frame) { return frame[id]; };
  }
  if (!ReadsFrame(argument)) {
    return [constant = ToConstant(argument, device)](const Frame& /*frame*/) { return constant; };
  }
  std::vector<Reader> items;
  for (const v1::Argument& item : argument.list().items()) items.push_back(ReaderOf(item, device));
  return [items = std::move(items)](const Frame& frame) {
    c10::impl::GenericList list(c10::AnyType::get());
    list.reserve(items.size());
    for (const Reader& read : items) list.push_back(read(frame));
    return c10::IValue(list);
  };
}

}  // namespace gradmesh::rank
