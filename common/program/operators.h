#ifndef GRADMESH_COMMON_PROGRAM_OPERATORS_H_
#define GRADMESH_COMMON_PROGRAM_OPERATORS_H_

#include <string_view>

// The operators that a Program may use. docs/formats.md gives the arguments of our own.
namespace gradmesh::ops {

inline constexpr std::string_view kLinear = "gradmesh.linear";
inline constexpr std::string_view kLookup = "gradmesh.lookup";
inline constexpr std::string_view kSparseMatmul = "gradmesh.sparse_matmul";
inline constexpr std::string_view kDropout = "gradmesh.dropout";
inline constexpr std::string_view kAttention = "gradmesh.attention";
inline constexpr std::string_view kArithmetic = "gradmesh.arithmetic";
inline constexpr std::string_view kMse = "gradmesh.mse";
inline constexpr std::string_view kBinaryCrossentropy = "gradmesh.binary_crossentropy";
inline constexpr std::string_view kSparseCrossentropy = "gradmesh.sparse_categorical_crossentropy";

// These take a table and then ids, and read only the rows that the ids name.
inline bool ReadsRows(std::string_view op) { return op == kLookup || op == kSparseMatmul; }

inline bool IsOurs(std::string_view op) { return op.starts_with("gradmesh."); }

// `op` is "aten.NAME.OVERLOAD".
bool IsAllowedAten(std::string_view op);

}  // namespace gradmesh::ops

#endif  // GRADMESH_COMMON_PROGRAM_OPERATORS_H_
