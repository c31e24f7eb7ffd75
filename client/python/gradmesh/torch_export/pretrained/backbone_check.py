"""Detects a backbone that would start from random weights because its names did not match.

A new head or adapter is expected to be missing from a checkpoint. A missing backbone is nearly
always a mistake, so `weights` refuses it.
"""

import math
from collections import defaultdict
from collections.abc import Collection, Iterable, Mapping

from gradmesh.errors import ExportError
from gradmesh.torch_export.registry import values_in
from gradmesh.v1.program_pb2 import Program

type Shapes = Mapping[str, tuple[int, ...]]

# BERT's pretraining heads and its pooler have 9 tensors together.
_MOST_TENSORS_OF_HEADS = 10


def check_backbone_is_loaded(
    program: Program, loaded: Collection[str], unloaded: Shapes, unused: Shapes, source: str
) -> None:
    """Raises ExportError if unused checkpoint tensors look like the module's unloaded backbone.

    `loaded` names the variables that the checkpoint `source` provides, `unloaded` has the other
    variables, and `unused` has the checkpoint's tensors that no variable takes. The engine applies
    the same rule to a job's `model.weights`, but cannot see which values came from the module.
    """
    if not unloaded or not unused:
        return
    pairs = _pair_by_shape(unloaded, unused)
    if loaded and len(pairs) <= max(len(loaded), _MOST_TENSORS_OF_HEADS):
        # A variable upstream of a loaded layer is not part of a head. It may be part of an adapter,
        # but few of an adapter's shapes match unused tensors.
        before = variables_before(program, loaded)
        inner = {name: shape for name, shape in unloaded.items() if name in before}
        pairs = _pair_by_shape(inner, unused)
        if 2 * sum(math.prod(inner[name]) for name in pairs) <= sum(map(math.prod, inner.values())):
            return
    name = max(pairs or unloaded, key=lambda each: math.prod(unloaded[each]))
    key = pairs.get(name, next(iter(unused)))
    raise ExportError(
        f"the backbone of the module would start without the weights in {source}: that checkpoint "
        f"lacks {name!r}, while no variable takes its {key!r}. Load it into the module yourself, "
        "and leave out `weights`"
    )


def variables_before(program: Program, later: Iterable[str]) -> set[str]:
    """Returns the variables upstream of the operators that use the variables in `later`.

    Only the first use of each counts. Otherwise a tied output layer would make a whole new head
    upstream of the embedding table.
    """
    values, waiting = program.graph.values, set(later)
    steps = [(values_in(node.arguments), node.results) for node in program.graph.nodes]
    leading = set()
    for inputs, _ in steps:
        if first_uses := waiting & {values[each].variable for each in inputs}:
            waiting -= first_uses
            leading |= {each for each in inputs if not values[each].variable}
    for inputs, results in reversed(steps):
        if not leading.isdisjoint(results):
            leading.update(inputs)
    return {values[each].variable for each in leading}


def _pair_by_shape(variables: Shapes, unused: Shapes) -> dict[str, str]:
    """Pairs variables with unused tensors of the same shape, and uses each tensor once."""
    by_shape = defaultdict(list)
    for key, shape in unused.items():
        by_shape[shape].append(key)
    return {name: by_shape[shape].pop(0) for name, shape in variables.items() if by_shape[shape]}
