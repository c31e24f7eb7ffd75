"""Traces a module with torch.export, on fake tensors with symbolic sizes.

trace: Calls torch.export, with all the hooks below installed.
trace_checks: Catches what torch.export would silently drop.
paths, branch_points: Choose the traces that show both sides of each test of a tensor's contents.
assumptions: Records the guards on sizes.
python_numbers, open_sizes: Keep sizes symbolic in Python's functions, in slices and in reshapes.
size_arguments: Keeps sizes symbolic in the few functions of PyTorch that take plain integers.
decompositions, own_decompositions, normalization, result_shapes: Decompose unlisted operators.
substitutes, float64, draw_tracing, module_casts: Rewrite calls that cannot be traced as they are.
recurrent, packed, packed_lengths, bags, custom_operators: Trace recurrent layers and bags.
experts, expert_loops: Trace mixtures of experts.
autograd_functions: Traces backward passes that are written in Python.
fast_tracing, size_cache, shape_cache: Cache the symbolic work.
callers: Tells a hook who has called it.
"""
