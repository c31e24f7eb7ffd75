#ifndef GRADMESH_WORKER_KERNELS_UPDATE_H_
#define GRADMESH_WORKER_KERNELS_UPDATE_H_

#include <cstdint>

// What an optimizer's pass is given.
namespace gradmesh::kernels {

inline constexpr int kMostSlots = 3;

// update_rules.inc has their arithmetic, and says which slots each uses.
enum class Rule { kSgd, kAdagrad, kRmsprop, kAdam };

// The settings of one step, the same for all elements.
struct UpdateStep {
  Rule rule = Rule::kSgd;
  // For Adam, with its bias correction.
  float learning_rate = 0;
  float momentum = 0;
  bool nesterov = false;
  // The weight of the newest value in the moving mean of the gradient, and of its square.
  float mean_rate = 0;
  float square_rate = 0;
  float epsilon = 0;
};

enum class Coverage {
  kDense,        // The gradient has every row.
  kListedRows,   // It has the listed rows, and the others are left alone.
  kZeroForRest,  // It has the listed rows, and the others are updated with a gradient of zero.
};

// A shard of a variable as a matrix, with its slots and its gradient.
struct UpdateTarget {
  float* weights = nullptr;
  float* slots[kMostSlots] = {};
  int64_t rows = 0;
  int64_t width = 1;

  Coverage coverage = Coverage::kDense;
  const float* gradient = nullptr;
  const int64_t* listed_rows = nullptr;  // Ascending, each once.
  int64_t listed_count = 0;

  float l1 = 0;
  float l2 = 0;
  // If set, gains the penalty of the covered rows as they were before the update.
  double* penalty = nullptr;
};

}  // namespace gradmesh::kernels

#endif  // GRADMESH_WORKER_KERNELS_UPDATE_H_
