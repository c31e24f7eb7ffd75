#ifndef GRADMESH_COMMON_COMPILER_FRONTEND_WEIGHT_CHECKS_H_
#define GRADMESH_COMMON_COMPILER_FRONTEND_WEIGHT_CHECKS_H_

#include <map>
#include <string>
#include <vector>

#include "absl/status/status.h"
#include "gradmesh/v1/job.pb.h"
#include "gradmesh/v1/program.pb.h"
#include "gradmesh/v1/task.pb.h"

// These functions check that a job's `model.weights` fit its variables. They see only names, types
// and shapes. Errors are INVALID_ARGUMENT.
namespace gradmesh {

// Requires each variable to be in the weights with its shape and a supported type. A missing one
// passes if it has an initializer and `model.strict` is off, and then adds a warning. Without any
// weights, each variable needs an initializer.
absl::Status CheckWeights(const v1::ModelSpec& model, const v1::Program& program,
                          const v1::Prepared& prepared, std::vector<std::string>& warnings);

// Maps the name of a tensor to its shape.
using TensorShapes = std::map<std::string, std::vector<int64_t>>;

// Catches weights whose names are wrong: it refuses `offered` tensors that go unused while the body
// (backbone) of the model would start untrained. A new head or adapter passes, and so does a
// dropped old head. `supplied` holds the tensors of earlier weights files. The exporter's
// body_check.py applies the same rule to `weights=`.
absl::Status CheckBodyIsLoaded(const v1::Program& program, const TensorShapes& offered,
                               const TensorShapes& supplied = {});

}  // namespace gradmesh

#endif  // GRADMESH_COMMON_COMPILER_FRONTEND_WEIGHT_CHECKS_H_
