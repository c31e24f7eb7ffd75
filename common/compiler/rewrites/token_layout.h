// Follows the tokens of a batch through a graph. A token is one position of one row.
#ifndef GRADMESH_COMMON_COMPILER_REWRITES_TOKEN_LAYOUT_H_
#define GRADMESH_COMMON_COMPILER_REWRITES_TOKEN_LAYOUT_H_

#include <cstdint>
#include <map>
#include <optional>
#include <vector>

#include <utility>
#include "common/compiler/ir/shape.h"
#include "gradmesh/v1/program.pb.h"

namespace gradmesh {

// Says where a tensor has its rows, and where their positions. The two may share a dimension with
// each other and with a fixed number of other entries, as in [B*T, width] or [T, B*heads, size].
struct TokenLayout {
  // `inner` counts the entries of the dimension that lie between two neighbors along the axis.
  struct Axis {
    int dimension = 0;
    int64_t inner = 1;
    bool operator==(const Axis&) const = default;
  };
  bool operator==(const TokenLayout&) const = default;

  Axis rows;
  Axis positions;
};

// A tensor's elements, in order, form an array of [before, B, between, T, after]. With
// `positions_first`, B and T change places.
struct TokenFactors {
  int64_t before = 1;
  int64_t between = 1;
  int64_t after = 1;
  bool positions_first = false;
};

// The inputs from which a node computes each token of its results.
struct TokenInputs {
  // A token of the results reads only the same token of these inputs. The node reads its other
  // inputs whole, and they are the same for all tokens.
  std::map<int, TokenLayout> layouts;
  // These entries of `layouts` lack the rows or the positions, and are broadcast along them. Their
  // layout is that in the rank of the result.
  std::vector<int> broadcast;
};

// Answers questions about the sequences of one length in a graph, which must outlive it.
class Sequences {
 public:
  Sequences(const v1::Graph& graph, Dim length) : graph_(graph), length_(std::move(length)) {}

  const Dim& length() const { return length_; }

  // Returns the layout of a value that has the dimension B and, at `dimension`, T.
  std::optional<TokenLayout> Along(int value, int dimension) const;
  // Returns the layout of a value of [B, T, ...], [T, B, ...] or [B*T, ...].
  std::optional<TokenLayout> Leading(int value) const;

  TokenFactors FactorsOf(int value, const TokenLayout& layout) const;
  // Returns the size of a dimension, without the factors B and T.
  int64_t FixedSize(int value, const TokenLayout& layout, int dimension) const;

  // Returns nothing unless the node treats each token by itself, and all tokens alike. The node
  // then also works on any selection of tokens, laid out as one row.
  std::optional<TokenInputs> InputsOf(const v1::Node& node, const TokenLayout& results) const;

 private:
  std::vector<int64_t> NominalSizes(int value) const;
  bool Fits(int value, const TokenLayout& layout) const;
  std::optional<TokenInputs> OfElementwise(const v1::Node& node, const TokenLayout& results) const;
  std::optional<TokenLayout> BeforeReshape(const v1::Node& node, const TokenLayout& results) const;
  // `sources` maps each dimension of the results to that of the inputs, or to -1. The inputs
  // without rows are the node's weights.
  std::optional<TokenInputs> Through(const std::vector<int>& sources, const v1::Node& node,
                                     const TokenLayout& results) const;

  const v1::Graph& graph_;
  const Dim length_;
};

}  // namespace gradmesh

#endif  // GRADMESH_COMMON_COMPILER_REWRITES_TOKEN_LAYOUT_H_
