#ifndef GRADMESH_WORKER_KERNELS_UPDATE_H_
#define GRADMESH_WORKER_KERNELS_UPDATE_H_

#include <cstdint>

#include "common/base/box.h"

// What an optimizer's pass is given.
namespace gradmesh::kernels {

inline constexpr int kMostStateTensors = 3;

// update_rules.inc has their arithmetic, and says which slots each uses.
enum class Rule { kSgd, kAdagrad, kRmsprop, kAdam, kAdadelta, kFtrl, kLamb, kLion };

// The settings of one step, the same for all elements.
struct UpdateStep {
  Rule rule = Rule::kSgd;
  // For Adam, with its bias correction.
  float learning_rate = 0;
  float momentum = 0;
  // Nesterov's momentum for SGD, centering for RMSprop, and AMSGrad for Adam.
  bool variant = false;
  // The weight of the newest value in the moving mean of the gradient, and of its square.
  float mean_rate = 0;
  float square_rate = 0;
  float epsilon = 0;
  // PyTorch keeps the learning rate out of a velocity, and its epsilon out of the root of Adagrad
  // and RMSprop. Then these two take the places of `learning_rate` and `epsilon`.
  float outer_rate = 1;
  float outer_epsilon = 0;
  // Whether the targets have `narrow_slots` instead of `slots`.
  bool has_bfloat16_state = false;

  // For Lamb: the factors that correct its two means. Its learning rate is then scaled for each
  // variable.
  float mean_correction = 1;
  float square_correction = 1;
  struct {
    float power = 0.5f;
    float l1 = 0;
    float l2 = 0;
    float shrinkage = 0;
    float beta = 0;
  } ftrl;
};

enum class Coverage {
  kDense,        // The gradient has every row.
  kListedRows,   // It has the listed rows, and the others are left alone.
  kZeroForRest,  // It has the listed rows, and the others are updated with a gradient of zero.
};

// Slots in bfloat16. A value is rounded up or down at random, so that small changes add up in the
// mean. The draw follows from the key and the element's position in the whole variable.
struct BFloat16State {
  uint16_t* values[kMostStateTensors] = {};
  uint64_t key = 0;
  // The target is the elements of this part of the variable, from `first` on.
  const Runs* part = nullptr;
  int64_t first = 0;
};

// A shard of a variable as a matrix, with its slots and its gradient.
struct UpdateTarget {
  float* weights = nullptr;
  float* state[kMostStateTensors] = {};
  BFloat16State bfloat16_state;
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

  // The share of each weight that decay takes away.
  float decay = 0;
  // The share of each weight that is added to its gradient, after clipping.
  float coupled_decay = 0;
  // With 0, there is no such clipping.
  float clip_value = 0;
  float clip_norm = 0;
  // Is added to the norm.
  float clip_epsilon = 0;
  // Sums of squares, which Kernels::Measure... add to and Kernels::Update reads: for clipping by
  // norm, that of the gradient; for Lamb, those of the weights and of their direction.
  double* gradient_squares = nullptr;
  double* step_squares = nullptr;
};

// The passes of an optimizer: Kernels::MeasureGradients, MeasureSteps and Update.
enum class Phase { kMeasureGradient, kMeasureStep, kUpdate };

// Leaves out the rows that can add nothing to a phase.
inline UpdateTarget CoveredIn(Phase phase, UpdateTarget target) {
  if (phase == Phase::kMeasureGradient && target.coverage == Coverage::kZeroForRest &&
      target.l1 == 0 && target.l2 == 0) {
    target.coverage = Coverage::kListedRows;
  }
  return target;
}

}  // namespace gradmesh::kernels

#endif  // GRADMESH_WORKER_KERNELS_UPDATE_H_
