#include "common/optimizer/slots.h"

namespace gradmesh {

std::vector<float> InitialSlots(const v1::OptimizerSpec& optimizer) {
  switch (optimizer.kind_case()) {
    case v1::OptimizerSpec::kSgd:
      return std::vector<float>(optimizer.sgd().momentum() == 0 ? 0 : 1);
    case v1::OptimizerSpec::kAdagrad:
      return {static_cast<float>(optimizer.adagrad().initial_accumulator_value())};
    case v1::OptimizerSpec::kRmsprop:
      return std::vector<float>(optimizer.rmsprop().momentum() == 0 ? 1 : 2);
    case v1::OptimizerSpec::kAdam:
      return {0, 0};
    case v1::OptimizerSpec::KIND_NOT_SET:
      break;
  }
  return {};
}

bool RestsWithoutGradient(const v1::OptimizerSpec& optimizer) {
  return optimizer.has_adagrad() || (optimizer.has_sgd() && optimizer.sgd().momentum() == 0);
}

}  // namespace gradmesh
