"""Runs a Keras model on its example, and names its outputs and their labels."""

import re
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

import keras
from keras.src.backend import get_keras_mask

from gradmesh.errors import ExportError
from gradmesh.keras_export import internals
from gradmesh.keras_export.inputs import Inputs
from gradmesh.keras_export.module import Runner
from gradmesh.keras_export.names import unused
from gradmesh.keras_export.training import overrides
from gradmesh.keras_import.internals import compiled_losses, has_loss, producer_of
from gradmesh.keras_import.network import Network
from gradmesh.keras_import.options import Options
from gradmesh.keras_import.review import Review
from gradmesh.keras_import.sections import merge_losses

EXAMPLE_ROWS = 3

# A loss comes with the symbol of its output, or a structure of several, and with its weight.
type CompiledLoss = tuple[Any, keras.Loss, Any]


@dataclass(eq=False)
class Output:
    """One tensor that the model returns."""

    name: str
    label: str
    # Keras finds the output's label under this key of a dictionary.
    key: str
    # The symbol has the example's shape, and stands for the output in Keras's own matching.
    symbol: keras.KerasTensor
    mask_shape: tuple[int, ...] | None
    # This is the item of the user's `losses` that belongs to the output.
    given: Options = field(default_factory=dict)


@dataclass(frozen=True)
class Outputs:
    """The outputs in the order of `keras.tree.flatten`, and their symbols in their structure."""

    all: list[Output]
    structure: Any

    def of(self, symbol: Any) -> Output | None:
        return next((output for output in self.all if output.symbol is symbol), None)

    def tensors(self, returned: Any) -> dict[str, Any]:
        """Names the tensors in a result of the model."""
        flat = [x for x in keras.tree.flatten(returned) if x is not None]
        return {output.name: x for output, x in zip(self.all, flat, strict=True)}


def find_outputs(runner: Runner, inputs: Inputs, network: Network | None) -> Outputs:
    """`network` is given for a model with a graph, whose names are then as in `keras_import`."""

    def predict(features: Mapping[str, Any], training: bool) -> Any:
        return internals.call_as_fit_does(runner.model, inputs.packed(features), training)

    results = [runner.run(predict, inputs.columns, EXAMPLE_ROWS, mode) for mode in (True, False)]
    leaves, others = (
        [(path, x) for path, x in keras.tree.flatten_with_path(result) if x is not None]
        for result in results
    )
    if [path for path, _ in leaves] != [path for path, _ in others] or not all(
        keras.ops.is_tensor(x) for _, x in leaves
    ):
        raise ExportError("the model must return tensors, and the same ones in both modes")

    found: dict[int, Output] = {}
    for index, ((path, x), (_, in_evaluation)) in enumerate(zip(leaves, others, strict=True)):
        key = "_".join(map(str, path))
        if network is not None:
            name = network.value_of(network.graph.outputs[index]).name
        else:
            name = f"output_{key}" if path and isinstance(path[0], int) else key or "output"
        if path and isinstance(path[0], str):
            label = key
        else:
            label = "y" if len(leaves) == 1 else name if network is not None else f"y{index}"
            key = (
                name
                if network is None
                else producer_of(network.graph.outputs[index]).operation.name
            )
        while label in inputs.columns or label in (each.label for each in found.values()):
            label += "_label"
        # A job would take an output named NAME_mask for the mask of NAME.
        name = unused(re.sub(r"_mask$", "_mask_", name), [each.name for each in found.values()])
        masks = [mask for mask in map(get_keras_mask, (x, in_evaluation)) if mask is not None]
        symbol = keras.KerasTensor(tuple(x.shape))
        found[index] = Output(name, label, key, symbol, tuple(masks[0].shape) if masks else None)
    symbols = (output.symbol for output in found.values())
    flat = [None if x is None else next(symbols) for x in keras.tree.flatten(results[0])]
    return Outputs(list(found.values()), keras.tree.pack_sequence_as(results[0], flat))


def match_losses(
    model: keras.Model, outputs: Outputs, given: Any, review: Review
) -> tuple[list[CompiledLoss], list[Output]]:
    """Returns the compiled losses and the outputs that they read, which get the user's `losses`."""
    compiled = []
    try:
        compiled = compiled_losses(model, outputs.structure) if has_loss(model) else []
    except (KeyError, TypeError, ValueError) as error:
        review.refuse(f"Keras cannot match its losses to its outputs: {error}")
        review.conclude()
    read = {id(x) for symbols, _, _ in compiled for x in keras.tree.flatten(symbols)}
    reads_all = not compiled and overrides(model, "compute_loss")
    trained = [output for output in outputs.all if reads_all or id(output.symbol) in read]
    items = merge_losses([{"output": output.name} for output in trained], given)
    for output, item in zip(trained, items, strict=True):
        output.given, output.label = item, item.get("label", output.label)
    return compiled, trained
