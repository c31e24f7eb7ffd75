"""Proves that nodes are linear in some of their inputs, as most backward passes are in a gradient.

A linear function may be applied to each rank's term of a sum. What no rule covers is not linear.
"""

from collections.abc import Collection, Sequence

from gradmesh.torch_export.conversion.graph import Node, Value, leaves

# These operators are linear in their first argument.
_OF_FIRST = frozenset(
    """_log_softmax_backward_data _softmax_backward_data _to_copy adaptive_avg_pool1d
    adaptive_avg_pool2d avg_pool1d avg_pool2d chunk clone cumsum detach diag_embed diagonal div
    expand flip gather gelu_backward index index_select mean movedim narrow neg permute repeat
    repeat_interleave reshape roll select sigmoid_backward silu_backward slice split
    split_with_sizes squeeze sum t tanh_backward threshold_backward tile transpose tril triu unbind
    unfold unsqueeze""".split()  # noqa: SIM905
)
# These are linear in any one of their factors, if they add no bias.
_PRODUCTS = frozenset(
    """bmm conv1d conv2d conv3d conv_transpose1d conv_transpose2d conv_transpose3d dot einsum linear
    matmul mm mul mv outer tensordot""".split()  # noqa: SIM905
)
# These add up, or choose among, those of the arguments in _TERMS that they have.
_SUMS = frozenset(
    """add cat constant_pad_nd index_add index_put masked_fill pad rsub scatter scatter_add
    select_scatter slice_scatter stack sub where""".split()  # noqa: SIM905
)
_TERMS = ("self", "other", "tensors", "src", "source", "value", "values")
_KEEPING_ZEROS = ("_to_copy", "detach", "expand", "reshape", "select", "slice")


def is_linear(sources: Sequence[Value], nodes: Sequence[Node], outputs: Sequence[Value]) -> bool:
    """Returns whether `outputs` are linear in `sources`. Each of `nodes` must depend on those."""
    dependent = set(sources)
    for node in nodes:
        if not is_linear_in(node, dependent):
            return False
        dependent.update(node.results)
    return dependent.issuperset(outputs)


def is_linear_in(node: Node, dependent: Collection[Value]) -> bool:
    """Returns whether the node is linear in those of its inputs that are in `dependent`."""
    arguments = node.arguments

    def count(*items: object) -> int:
        return sum(isinstance(x, Value) and x in dependent for x in leaves(items))

    total = count(*arguments.values())
    if arguments.get("rounding_mode") or arguments.get("reduce") not in (None, "add"):
        return False
    if not all(x.dtype.is_floating_point or x.dtype.is_complex for x in node.results):
        return False
    if node.name in _OF_FIRST:
        return total == count(next(iter(arguments.values()))) == 1
    if node.name in _PRODUCTS:
        return total == 1 and arguments.get("bias") is None
    terms = [x for x in leaves(map(arguments.get, _TERMS)) if x is not None]
    is_sum = node.name in _SUMS and total == count(terms)
    return is_sum and all(count(term) or is_zero(term) for term in terms)


def is_zero(item: object) -> bool:
    """Returns whether an argument is the number zero, or a tensor that was made of zeros."""
    if not isinstance(item, Value):
        return item == 0
    if item.node and item.node.name in _KEEPING_ZEROS:
        return is_zero(item.node.arguments["self"])
    return bool(item.node and item.node.name == "full" and item.node.arguments["fill_value"] == 0)
