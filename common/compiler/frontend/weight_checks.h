#ifndef GRADMESH_COMMON_COMPILER_FRONTEND_WEIGHT_CHECKS_H_
#define GRADMESH_COMMON_COMPILER_FRONTEND_WEIGHT_CHECKS_H_

#include <map>
#include <string>
#include <vector>

#include "absl/status/status.h"
#include "gradmesh/v1/job.pb.h"
#include "gradmesh/v1/program.pb.h"
#include "gradmesh/v1/task.pb.h"

// Whether a job's `model.weights` suit its variables. Errors are INVALID_ARGUMENT.
namespace gradmesh {

// Each variable must be in the weights with its type and shape, unless it may be initialised.
absl::Status CheckWeights(const v1::ModelSpec& model, const v1::Program& program,
                          const v1::Prepared& prepared, std::vector<std::string>& warnings);

// By name.
using TensorShapes = std::map<std::string, std::vector<int64_t>>;

// Refuses `offered` tensors that go unused while the body of the model starts without them, which
// means that their names are wrong. A new head or adapter, and a dropped old head, pass. `supplied`
// are those of earlier weights. The exporter's body_check.py applies the same rule to `weights=`.
absl::Status CheckBodyIsLoaded(const v1::Program& program, const TensorShapes& offered,
                               const TensorShapes& supplied = {});

}  // namespace gradmesh

#endif  // GRADMESH_COMMON_COMPILER_FRONTEND_WEIGHT_CHECKS_H_
