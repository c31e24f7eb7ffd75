#ifndef GRADMESH_COMMON_COMPILER_REWRITES_TOKEN_SEARCH_H_
#define GRADMESH_COMMON_COMPILER_REWRITES_TOKEN_SEARCH_H_

#include <set>

#include "common/compiler/rewrites/graph_editor.h"
#include "common/compiler/rewrites/token_demand.h"
#include "common/compiler/rewrites/token_layout.h"

namespace gradmesh {

// The values through which packed nodes know a micro-batch's tokens. A token's number is
// row * T + position.
struct TokenSearch {
  // Adds the nodes that find the tokens, at the start of the graph. The masks that they read move
  // there too.
  static TokenSearch Add(GraphEditor& editor, const Sequences& sequences,
                         const TokenDemand& demand);

  // Returns the sizes that a value of these factors has as [before, B, between, T, after].
  Arg Sizes(const TokenFactors& factors) const { return Sizes(factors, rows, length); }
  static Arg Sizes(const TokenFactors& factors, const Arg& rows, const Arg& length);

  // These two are the numbers B and T.
  Arg rows = 0;
  Arg length = 0;
  // These two list the numbers of the tokens of a level, in ascending order.
  int counted = -1;
  int visible = -1;
  // This lists where the counted tokens are among the visible ones.
  int counted_in_visible = -1;
  // The graph has these nodes of the source already.
  std::set<const v1::Node*> moved;
};

}  // namespace gradmesh

#endif  // GRADMESH_COMMON_COMPILER_REWRITES_TOKEN_SEARCH_H_
