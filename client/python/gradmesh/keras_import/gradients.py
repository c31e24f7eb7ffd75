"""Finds the layers that no gradient reaches, whose variables Keras's optimizers pass over."""

from collections.abc import Iterable

from gradmesh.keras_import.operations import COMPARISONS
from gradmesh.keras_import.options import Options

_STOPPING_KINDS = {"discretization", "category_encoding"}
_STOPPING_FUNCTIONS = ("stop_gradient", "to_ids", *COMPARISONS)


def layers_with_gradients(layers: list[Options], outputs: Iterable[str]) -> set[str]:
    """Returns the names of the job's layers whose variables get a gradient from some loss."""
    # A name such as "lstm.h" stands for a state of the layer "lstm".
    reached = {name.partition(".")[0] for name in outputs}
    by_name = {layer["name"]: layer for layer in layers}
    owners = set()
    for layer in reversed(layers):
        owner = by_name[layer.get("reuse", layer["name"])]
        [options] = [value for value in owner.values() if isinstance(value, dict)]
        if layer["name"] not in reached and "activity_regularizer" not in options:
            continue
        owners.add(owner["name"])
        if _STOPPING_KINDS & owner.keys() or options.get("function") in _STOPPING_FUNCTIONS:
            continue
        read = [*layer["inputs"], *layer.get("initial_state", [])]
        reached.update(name.partition(".")[0] for name in read)
    return owners
