#ifndef GRADMESH_WORKER_KERNELS_UPDATE_H_
#define GRADMESH_WORKER_KERNELS_UPDATE_H_

#include <cstdint>

#include "common/base/box.h"

// The arguments of the fused optimizer kernels. They are plain data, which a GPU launch can copy.
namespace gradmesh::kernels {

// No optimizer keeps more state tensors for a variable than this.
inline constexpr int kMostStateTensors = 3;

// update_rules.inc has each rule's arithmetic, and says what its state tensors hold.
enum class Rule { kSgd, kAdagrad, kRmsprop, kAdam, kAdadelta, kFtrl, kLamb, kLion };

// The settings of one step, the same for all elements.
struct UpdateStep {
  Rule rule = Rule::kSgd;
  // Adam's learning rate includes its bias correction.
  float learning_rate = 0;
  float momentum = 0;
  // `variant` selects Nesterov momentum for SGD, centering for RMSprop, and AMSGrad for Adam.
  bool variant = false;
  // These are the weights of the newest value in the moving means of the gradient and of its
  // square, such as Adam's 1 - beta_1 and 1 - beta_2.
  float mean_rate = 0;
  float square_rate = 0;
  float epsilon = 0;
  // PyTorch keeps the learning rate out of a velocity, and its epsilon out of the root of Adagrad
  // and RMSprop. Then these two take the places of `learning_rate` and `epsilon`.
  float outer_rate = 1;
  float outer_epsilon = 0;
  // If this is set, the targets have `bfloat16_state` instead of `state`.
  bool has_bfloat16_state = false;

  // These are the bias corrections of LAMB's two means. Its learning rate is then scaled for each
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

// Says which rows of a target the gradient has, and what happens to the others.
enum class Coverage {
  kDense,        // The gradient has every row.
  kListedRows,   // It has the listed rows, and the others are left alone.
  kZeroForRest,  // It has the listed rows, and the others are updated with a gradient of zero.
};

// Optimizer state in bfloat16. Values are rounded stochastically, so that small changes add up on
// average. The random bits follow from the key and the element's position in the whole variable.
struct BFloat16State {
  uint16_t* values[kMostStateTensors] = {};
  uint64_t key = 0;
  // The target is the elements of this part of the variable, from `first` on.
  const Runs* part = nullptr;
  int64_t first = 0;
};

// One shard to update, seen as a matrix, with its optimizer state and its gradient.
struct UpdateTarget {
  float* weights = nullptr;
  float* state[kMostStateTensors] = {};
  BFloat16State bfloat16_state;
  int64_t rows = 0;
  int64_t width = 1;

  Coverage coverage = Coverage::kDense;
  const float* gradient = nullptr;
  const int64_t* listed_rows = nullptr;  // The rows ascend, and none repeats.
  int64_t listed_count = 0;

  float l1 = 0;
  float l2 = 0;
  // If this is set, the update adds to it the penalty of the covered rows as they were before.
  double* penalty = nullptr;

  // Decoupled weight decay, as in AdamW, takes away this fraction of each weight.
  float decay = 0;
  // Coupled weight decay adds this fraction of each weight to its gradient, after clipping.
  float coupled_decay = 0;
  // A limit of 0 turns that kind of clipping off.
  float clip_value = 0;
  float clip_norm = 0;
  // Clipping adds this to the norm.
  float clip_epsilon = 0;
  // Kernels::MeasureGradients and MeasureSteps add to these sums of squares, and Kernels::Update
  // reads them. Clipping by norm needs that of the gradient. LAMB needs two: those of the weights
  // and of their direction.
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
