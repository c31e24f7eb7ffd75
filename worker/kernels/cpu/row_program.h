// A row program computes each item of its outputs, such as a row or a token, from the same item of
// its inputs. The CPU takes a tile of items through all instructions, and then back through them
// for the gradients, while the tile is in its cache. So a chain of operators reads and writes
// memory once, and needs neither autograd nor an allocation for each operator.
#ifndef GRADMESH_WORKER_KERNELS_CPU_ROW_PROGRAM_H_
#define GRADMESH_WORKER_KERNELS_CPU_ROW_PROGRAM_H_

#include <cstdint>
#include <vector>

namespace gradmesh::kernels {

struct RowProgram {
  // A register holds `width` floats for each item, or once if it is shared. Only inputs are shared,
  // and only kCopy and the weights of kNormalize and kProduct may read those.
  struct Register {
    int64_t width = 0;
    bool is_shared = false;
  };

  // Each instruction writes the register `result` from the registers a, b and c.
  enum class Op {
    kFill,          // result = alpha
    kCopy,          // result[to] = a[from] for each run; several copies may fill one register
    kSum,           // result[from] = the sum of a[to] over all runs
    kFunction,      // result = function(a)
    kRound,         // result = a, rounded to bfloat16, as is its gradient
    kDropout,       // result = a * the factors of Draw number `draw`, at the rate alpha
    kAdd,           // result = a + alpha * b
    kMultiply,      // result = a * b
    kDivide,        // result = a / b
    kSelect,        // result = c ? a : b
    kNormalize,     // result = a, normalized in groups with the epsilon alpha, * b + c
    kProduct,       // result = a x b + c
    kCrossEntropy,  // result = the loss of each group of logits in a, for the class in b
  };

  enum class Function {
    kAffine,  // alpha * x + beta
    kAbs,
    kCube,
    kExp,
    kGelu,
    kGeluTanh,
    kLeakyRelu,  // The slope is alpha.
    kReciprocal,
    kRelu,
    kRsqrt,
    kSigmoid,
    kSilu,
    kSoftplus,
    kSqrt,
    kSquare,
    kTanh,
  };

  // A run covers `count` consecutive floats from `to` on. It reads as many from `from` on, or one
  // float again and again.
  struct Run {
    int32_t from = 0;
    int32_t to = 0;
    int32_t count = 1;
    bool repeats = false;
  };

  struct Instruction {
    Op op = Op::kFill;
    int result = -1;
    int a = -1;
    int b = -1;
    int c = -1;
    Function function = Function::kAffine;
    float alpha = 1;
    float beta = 0;
    std::vector<Run> runs;
    int draw = 0;
    // A group of kNormalize or kCrossEntropy has `depth` floats. In kProduct, a has rows of `depth`
    // floats, and b has matrices of [depth, columns], or their transposes.
    int64_t depth = 0;
    int64_t columns = 0;
    bool is_transposed = false;
    // A layer norm subtracts the mean, and an RMS norm does not.
    bool centers = false;
  };

  // The first `input_count` registers are the inputs.
  std::vector<Register> registers;
  int input_count = 0;
  std::vector<Instruction> instructions;
  std::vector<int> outputs;
};

// The memory of one call of a RowProgram. All tensors are contiguous, with the items first.
struct RowArguments {
  // A tensor and its gradient have the same type, and a shared one must be float32.
  struct Tensor {
    void* values = nullptr;
    void* gradient = nullptr;
    bool is_bfloat16 = false;
  };

  // Element j of item i has the global position first + items[i] * width + j. If `items` is null,
  // items[i] is i.
  struct Draw {
    uint64_t key = 0;
    int64_t first = 0;
    const int64_t* items = nullptr;
  };

  // There must be at least one item.
  int64_t items = 0;
  // A call overwrites the gradients of the inputs and the values of the outputs, where those are
  // not null. An output with no gradient has a gradient of zero. An input that only a
  // kCrossEntropy reads may get its gradient in place of its values.
  std::vector<Tensor> inputs;
  std::vector<Tensor> outputs;
  std::vector<Draw> draws;
};

// Runs a program forward, and also backward if any input has a gradient. Each class of a
// kCrossEntropy must be in range. Only the gradients of shared inputs depend on the number of
// threads.
void RunRowProgram(const RowProgram& program, const RowArguments& arguments);

}  // namespace gradmesh::kernels

#endif  // GRADMESH_WORKER_KERNELS_CPU_ROW_PROGRAM_H_
