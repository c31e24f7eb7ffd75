#ifndef GRADMESH_COMMON_COMPILER_REWRITES_TOKEN_DEMAND_H_
#define GRADMESH_COMMON_COMPILER_REWRITES_TOKEN_DEMAND_H_

#include <map>
#include <optional>
#include <vector>

#include "common/compiler/rewrites/graph_editor.h"
#include "common/compiler/rewrites/token_layout.h"

namespace gradmesh {

// Says which tokens of a value a run needs. Each level includes those before it.
enum class TokenLevel {
  kNone,
  // These tokens reach a loss with no attention on the way, as those with a label do.
  kCounted,
  // These are the counted tokens and all that they attend to, directly or through other tokens.
  kVisible,
  kAll,
};

// Says how a reader that is not packed itself ignores some tokens of a value.
struct TokenSink {
  enum class Kind {
    kNonzero,  // The reader needs the tokens at which `source` is not zero.
    kZero,     // It needs those at which `source` is zero.
    kSelect,   // `reader` selects one position of each row.
    kIndex,    // `reader` picks tokens by a tensor of rows and one of positions.
  };
  Kind kind;
  int value;
  TokenLayout layout;
  int source = -1;
  // The reader is a node, or else this objective.
  const v1::Node* reader = nullptr;
  int objective = -1;
};

// The result of the analysis for the sequences of one length. A value is packed if its producer is.
struct TokenDemand {
  struct Packed {
    TokenLevel level;
    TokenLayout layout;
    TokenInputs inputs;
  };

  // These nodes run on only the tokens of their level.
  std::map<const v1::Node*, Packed> packed;
  // These attentions take only the visible tokens of their keys and values.
  std::vector<const v1::Node*> attentions;
  // Each of these reads a packed value.
  std::vector<TokenSink> sinks;
};

// Works backward from the results of a run, and finds the nodes that need not compute all tokens.
// Whatever has no rule needs all tokens of its inputs, so padding is left out only where it
// provably has no effect.
TokenDemand FindTokenDemand(const GraphEditor& editor, const Sequences& sequences);

}  // namespace gradmesh

#endif  // GRADMESH_COMMON_COMPILER_REWRITES_TOKEN_DEMAND_H_
