"""Compares a Program with the eager module, and measures what the trace cannot tell.

parity_check: Runs `evaluator` and `eager` on inputs from `probes`; `differences` compares.
layer_references, arithmetic: Implement our own operators for the evaluator.
fixed_draws: Gives both sides the same numbers in place of random ones.
rounding: Finds results that are too unstable to compare.
refinement, call_counter, position_tables: Decide which conditions on sizes the engine checks.
padding, padding_views: Measure whether padding changes the results.
"""
