"""Finds the inputs that are labels of the module's own loss, and that loss's `ignore_index`.

The engine pads such an input with the ignored value, so that padding adds nothing to the loss.
"""

from collections import defaultdict
from collections.abc import Collection, Iterable, Iterator

import torch

from gradmesh.torch_export.conversion.graph import Node, Value, leaves

# These operators only rearrange the elements of the arguments that _ELEMENTS names.
_MOVES = frozenset(
    """_to_copy cat chunk constant_pad_nd expand flip movedim narrow pad permute repeat reshape roll
    select select_scatter slice slice_scatter split split_with_sizes squeeze stack t transpose
    unbind unsqueeze""".split()  # noqa: SIM905
)
# These operators also pass elements on, but a module uses them to replace or drop ignored labels.
_REPLACES = frozenset({"index", "masked_fill", "masked_select", "where"})
_ELEMENTS = ("self", "tensors", "src", "other")
_INDICES = ("ids", "index", "indices")


def mark_ignored_labels(nodes: Iterable[Node]) -> None:
    """Sets `ignored_label` of the features that the engine can safely pad with that value."""
    ignored: defaultdict[Value, set[int]] = defaultdict(set)
    indexed: defaultdict[Value, list[int]] = defaultdict(list)
    for node in nodes:
        if isinstance(label := node.arguments.get("ignore_index"), int):
            for feature in _features_in([node.arguments["target"]], _MOVES | _REPLACES):
                ignored[feature].add(label)
        indices = [node.arguments.get(name) for name in _INDICES]
        indices += [node.arguments["self"]] if node.name == "one_hot" else []
        for feature in _features_in(indices, _MOVES):
            rows = node.arguments["table"].shape[0] if node.name == "lookup" else None
            indexed[feature].append(int(rows) if rows is not None and rows.is_Integer else 1)
    for feature, (label, *others) in ignored.items():
        # An input that also serves as indices, as in a language model, must be padded with a valid
        # index.
        is_valid_index = all(0 <= label < rows for rows in indexed[feature])
        if feature.dtype == torch.int64 and not others and is_valid_index:
            feature.ignored_label = label


def _features_in(items: Iterable[object], through: Collection[str]) -> Iterator[Value]:
    """Yields the inputs that reach `items` through only the operators in `through`."""
    pending, seen = list(leaves(items)), set()
    while pending:
        value = pending.pop()
        if not isinstance(value, Value) or value in seen:
            continue
        seen.add(value)
        if value.feature:
            yield value
        elif value.node and value.node.name in through:
            pending += leaves(value.node.arguments.get(name) for name in _ELEMENTS)
