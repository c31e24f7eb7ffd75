#ifndef GRADMESH_COMMON_COMPILER_OPS_REGISTRY_H_
#define GRADMESH_COMMON_COMPILER_OPS_REGISTRY_H_

#include <string_view>

// The operators that a Program may use. docs/formats.md gives the arguments of our own.
namespace gradmesh::ops {

inline constexpr std::string_view kLinear = "gradmesh.linear";
inline constexpr std::string_view kLookup = "gradmesh.lookup";
inline constexpr std::string_view kSparseMatmul = "gradmesh.sparse_matmul";
inline constexpr std::string_view kDropout = "gradmesh.dropout";
inline constexpr std::string_view kAttention = "gradmesh.attention";
inline constexpr std::string_view kToHeads = "gradmesh.to_heads";
inline constexpr std::string_view kFromHeads = "gradmesh.from_heads";
inline constexpr std::string_view kRecurrent = "gradmesh.recurrent";
inline constexpr std::string_view kConvolution = "gradmesh.convolution";
inline constexpr std::string_view kPool = "gradmesh.pool";
inline constexpr std::string_view kBatchNorm = "gradmesh.batch_norm";
inline constexpr std::string_view kConstant = "gradmesh.constant";
inline constexpr std::string_view kArithmetic = "gradmesh.arithmetic";
inline constexpr std::string_view kByMode = "gradmesh.by_mode";
inline constexpr std::string_view kRealPositions = "gradmesh.real_positions";
inline constexpr std::string_view kCheckRange = "gradmesh.check_range";
inline constexpr std::string_view kMse = "gradmesh.mse";
inline constexpr std::string_view kHuber = "gradmesh.huber";
inline constexpr std::string_view kMae = "gradmesh.mae";
inline constexpr std::string_view kCrossentropy = "gradmesh.categorical_crossentropy";
inline constexpr std::string_view kBinaryCrossentropy = "gradmesh.binary_crossentropy";
inline constexpr std::string_view kSparseCrossentropy = "gradmesh.sparse_categorical_crossentropy";

// Only lowering adds these. They move activations along the `model` axis.
inline constexpr std::string_view kGatherRows = "lowered.gather_rows";
inline constexpr std::string_view kScatterRows = "lowered.scatter_rows";
inline constexpr std::string_view kTakePart = "lowered.take_part";
inline constexpr std::string_view kPadPart = "lowered.pad_part";

// These take a table and then ids, and read only the rows that the ids name.
inline bool ReadsRows(std::string_view op) { return op == kLookup || op == kSparseMatmul; }

inline bool IsOurs(std::string_view op) { return op.starts_with("gradmesh."); }

// The NAME of "aten.NAME.OVERLOAD"; empty for any other operator.
std::string_view AtenName(std::string_view op);

enum Trait {
  kAllowedAten,
  // Each element of its result depends only on the same element of its broadcast inputs.
  kElementwise,
  // It gives the elements of its first argument in the same order, in another shape.
  kReshapes,
  // It gives some or all of the elements of its tensors, in other places.
  kRearranges,
  // In mixed precision: it takes its inputs in 16 bits; it stays in 16 bits if they are; or it
  // computes in float32 and gives 16 bits. All others compute in float32 and give that.
  kProduct,
  kSafeIn16Bits,
  kNormalizes,
  // For the backward pass. All others keep their inputs.
  kKeepsNothing,
  kKeepsResult,
};

bool Has(std::string_view op, Trait trait);

}  // namespace gradmesh::ops

#endif  // GRADMESH_COMMON_COMPILER_OPS_REGISTRY_H_
