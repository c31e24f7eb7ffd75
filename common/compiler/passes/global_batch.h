#ifndef GRADMESH_COMMON_COMPILER_PASSES_GLOBAL_BATCH_H_
#define GRADMESH_COMMON_COMPILER_PASSES_GLOBAL_BATCH_H_

#include "gradmesh/v1/program.pb.h"

// Makes each node that mixes rows (Node.mixes_rows) compute what it would on one rank that has the
// whole batch. Such a node becomes "global": every rank runs it on all rows of the global batch.
// All other nodes that depend on the data are "local", and see the rows of one micro-batch of one
// rank.
//
// An "exchange" turns a local value into a global one. lowered.gather_batch gathers its rows, and
// lowered.reduce_batch combines partial sums or extremes. lowered.take_rows leads back.
//
// The gradient of a global value is partial, like that of a variable: the true one is the sum over
// all ranks and micro-batches. So the backward pass of a gather is a reduce-scatter, that of a sum
// is an all-reduce, and a variable may serve global and local nodes alike.
namespace gradmesh {

// Values keep their positions, and each node gets the position of the node that it comes from as
// its `origin`. The objectives of the result read only values that count once when they are summed
// over ranks and micro-batches.
v1::Program ApplyGlobalBatch(const v1::Program& program);

// Returns whether the node is an exchange. Its first argument is the local value.
bool IsExchange(const v1::Node& node);

}  // namespace gradmesh

#endif  // GRADMESH_COMMON_COMPILER_PASSES_GLOBAL_BATCH_H_
