"""Converts the traces of a module to one graph, and writes that as a Program.

convert, operators, layers: Translate each traced call to nodes of `graph`.
aliases: Functionalizes in-place writes.
draws, progressions, ctc: Translate random operators, flattened indices and CTC losses.
contents: Converts the sizes and conditions that depend on the contents of tensors.
branch_merge, gates: Merge the sides of each branch, and let a rank skip the one that is not taken.
backward_graph, backward_checks, linearity: Nest each custom backward pass in a node, and check it.
losses, labels: Remove a loss's final mean, and find its `ignore_index`.
rows, row_rules: Track the batch dimension, and mark the operators that mix rows.
program: Writes the graph as a Program.
"""
