"""Walks the graph of a Keras model, and writes the job's list of layers.

The other parts of the importer look up the model's inputs, outputs and variables in the resulting
`Network`.
"""

import re
from collections import Counter
from dataclasses import dataclass, replace
from itertools import chain, count
from typing import Any

import keras

from gradmesh.errors import ExportError
from gradmesh.keras_import import internals
from gradmesh.keras_import.calls import Call
from gradmesh.keras_import.layers import describe, refuse_activity_penalty
from gradmesh.keras_import.logits import Content, content_of
from gradmesh.keras_import.masks import RECURRENT, gives_mask, review_masks, skips_masked_steps
from gradmesh.keras_import.options import Options, refuse_overrides
from gradmesh.keras_import.review import Review
from gradmesh.keras_import.variables import STATISTICS, variables_of
from gradmesh.v1.layers_pb2 import Layer

_MERGES = ("add", "multiply", "concatenate", "dot")


@dataclass(frozen=True)
class Value:
    """A tensor of the job: a feature, a layer's output or a recurrent state."""

    name: str
    masked: bool = False
    content: Content = Content.UNKNOWN
    # This is true if the masked time steps come from attention, where Keras leaves arbitrary
    # values.
    has_undefined_steps: bool = False


@dataclass(frozen=True)
class _Place:
    """A layer's position among nested models and wrappers."""

    name: str = ""
    # This is the number of TimeDistributed wrappers around the layer.
    time_axes: int = 0


class Network:
    """A Keras model as a flat list of job layers, with nested models inlined.

    Unsupported layers are reported to `review`, and the walk continues. Only a model without a
    graph raises ExportError.
    """

    def __init__(self, model: keras.Model, review: Review) -> None:
        graph = internals.graph_of(model) if isinstance(model, keras.Model) else None
        if graph is None:
            raise ExportError(
                f"found a {type(model).__name__} that has no graph of layers; use a functional "
                "model, or a Sequential that starts with a keras.Input"
            )
        self.graph = graph
        self.layers: list[Options] = []
        self.inputs = _name_inputs(graph)
        # Maps each input that an embedding reads to the row count of its smallest embedding table.
        self.id_inputs: dict[str, int] = {}
        self.variables: dict[str, keras.Variable] = {}
        # These are the names of frozen variables in layers that are otherwise trainable.
        self.frozen: list[str] = []
        self.keras_layers: list[tuple[keras.Layer, str, Review]] = []
        # These are the outputs of all layers.
        self.tensors: list[keras.KerasTensor] = []

        self._review = review
        self._trained = {id(variable) for variable in model.trainable_weights}
        self._owners: dict[int, tuple[str, Options]] = {}
        self._taken = set(self.inputs)
        self._readers: Counter[str] = Counter()
        self._attended: list[tuple[str, Review]] = []

        refuse_overrides(model, review)
        refuse_activity_penalty(model, review)
        features = {id(tensor): Value(name) for name, tensor in self.inputs.items()}
        outputs = self._add_graph(graph, [features[id(x)] for x in graph.inputs], _Place())
        self._outputs = dict(zip(map(id, graph.outputs), outputs, strict=True))
        self._readers.update(value.name for value in outputs)
        self._doubt_erased_masks()
        named = {id(variable) for variable in self.variables.values()}
        self.unowned_variables = [
            variable.path for variable in model.weights if id(variable) not in named
        ]

    def value_of(self, output: keras.KerasTensor) -> Value:
        return self._outputs[id(output)]

    def _add_graph(self, graph: keras.Model, inputs: list[Value], place: _Place) -> list[Value]:
        values = dict(zip(map(id, graph.inputs), inputs, strict=True))
        calls = _calls_needed(graph)
        names = [
            _valid_name(
                f"{place.name}_{call.operation.name}" if place.name else call.operation.name
            )
            for call in calls
        ]
        for call, name in zip(calls, self._unique_names(names), strict=True):
            given = {id(tensor): values[id(tensor)] for tensor in call.tensors_read}
            results = self._add(call, given, replace(place, name=name))
            values.update(zip(map(id, call.outputs), results, strict=True))
        return [values[id(tensor)] for tensor in graph.outputs]

    def _unique_names(self, names: list[str]) -> list[str]:
        """Makes the names unique, by numbering only those that are already taken."""
        free = set(names) - self._taken
        self._taken |= free
        claimed = []
        for name in names:
            numbered = (f"{name}_{number}" for number in count(2))
            unique = name if name in free else next(n for n in numbered if n not in self._taken)
            free.discard(name)
            self._taken.add(unique)
            claimed.append(unique)
        return claimed

    def _add(self, call: Call, values: dict[int, Value], place: _Place) -> list[Value]:
        operation = call.operation
        noun = "layer" if isinstance(operation, keras.Layer) else "operation"
        review = self._review.about(f'{noun} "{place.name}" ({type(operation).__name__})')
        results = None
        if isinstance(operation, keras.layers.TimeDistributed | keras.Model):
            refuse_overrides(operation, review)
            refuse_activity_penalty(operation, review)
            call.options(None, review)
            results = self._add_inside(call, values, place, review)
        elif described := describe(operation, review):
            results = self._add_layer(call, *described, values, place, review)
        # A refused layer gets placeholder outputs, so that the walk can find further problems.
        return results or [Value(place.name)] * len(call.outputs)

    def _add_inside(
        self, call: Call, values: dict[int, Value], place: _Place, review: Review
    ) -> list[Value] | None:
        """Inlines a nested model, or the layer in a TimeDistributed."""
        if isinstance(call.operation, keras.layers.TimeDistributed):
            # Keras ignores the activity regularizer of the wrapped layer.
            refuse_activity_penalty(call.operation.layer, review)
            inner = Call(call.operation.layer, {"inputs": call.first_argument}, call.outputs)
            return self._add(inner, values, replace(place, time_axes=place.time_axes + 1))
        graph = internals.graph_of(call.operation)
        if graph is None:
            review.refuse("a nested model must be functional or Sequential")
            return None
        given = call.first_argument
        if isinstance(given, dict):
            given = [given.get(name) for name in _input_keys(graph)]
        given = keras.tree.flatten(given)
        if len(given) != len(graph.inputs) or any(id(x) not in values for x in given):
            review.refuse("each input of a nested model must be given a tensor")
            return None
        if not place.time_axes and [x.ndim for x in given] != [x.ndim for x in graph.inputs]:
            review.refuse("it is given tensors of another rank than its inputs have")
        return self._add_graph(graph, [values[id(x)] for x in given], place)

    def _add_layer(
        self,
        call: Call,
        kind: str,
        options: Options,
        values: dict[int, Value],
        place: _Place,
        review: Review,
    ) -> list[Value] | None:
        options = options | call.options(Layer.DESCRIPTOR.fields_by_name[kind].message_type, review)
        if any(id(x) not in values for x in call.inputs + call.initial_state):
            return None
        inputs = [values[id(x)] for x in call.inputs]
        masked = [value.masked for value in inputs]
        review_masks(call, kind, options, masked, place.time_axes > 0, review)
        _review_shapes(call, kind, options, place, review)

        names = [value.name for value in inputs]
        layer: Options = {"name": place.name, "inputs": names}
        if call.initial_state:
            layer["initial_state"] = [values[id(x)].name for x in call.initial_state]
        body = {kind: options}
        for _ in range(place.time_axes):
            body = {"time_distributed": body}
        self.layers.append(layer | self._own_or_reuse(call.operation, body, place.name, review))
        if isinstance(call.operation, keras.Layer):
            self.keras_layers.append((call.operation, kind, review))
        self.tensors += call.outputs
        self._readers.update(set(names))
        if kind == "multi_head_attention":
            self._attended += [(value.name, review) for value in inputs if value.masked]

        output = _output_of(call, kind, options, inputs, place.name, review)
        if kind == "embedding":
            output = self._after_embedding(call, names[0], output, review)
        states = [Value(f"{place.name}.{state}") for state in _state_names(kind, options)]
        return [output, *states] if 1 + len(states) == len(call.outputs) else None

    def _own_or_reuse(self, layer: Any, body: Options, name: str, review: Review) -> Options:
        """Registers a layer's variables at its first use. A later use becomes a `reuse` layer."""
        variables = variables_of(layer)
        if not variables:
            return body
        if id(layer) in self._owners:
            owner, first_body = self._owners[id(layer)]
            if body != first_body:
                review.refuse(f'it shares "{owner}", so it must be called in the same way')
            return {"reuse": owner}
        self._owners[id(layer)] = (name, body)

        names = {id(variable): other for other, variable in self.variables.items()}
        for own, variable in variables.items():
            if id(variable) in names:
                review.refuse(f'its {own} is also "{names[id(variable)]}"; share whole layers')
            self.variables[f"{name}/{own}"] = variable
        learnable = [own for own in variables if own not in STATISTICS]
        frozen = [own for own in learnable if id(variables[own]) not in self._trained]
        # A frozen BatchNormalization also uses its moving statistics, so its own flag decides.
        normalizes = isinstance(layer, keras.layers.BatchNormalization)
        if not layer.trainable if normalizes else frozen == learnable:
            if frozen != learnable:
                review.refuse("it is frozen, but some of its variables are trainable")
            return body | {"trainable": False}
        self.frozen += [f"{name}/{own}" for own in frozen]
        return body

    def _after_embedding(self, call: Call, source: str, output: Value, review: Review) -> Value:
        if source not in self.inputs:
            review.refuse("an embedding must read an input of the model directly")
            return output
        rows = call.operation.input_dim
        self.id_inputs[source] = min(rows, self.id_inputs.get(source, rows))
        if self.inputs[source].shape[1:] != (1,) or output.masked:
            return output
        # Keras keeps the axis of Input((1,)) in the embedding's output, and a job drops it, so a
        # reshape adds it back.
        [name] = self._unique_names([f"{output.name}_reshaped"])
        reshape = {"target_shape": [1, call.operation.output_dim]}
        self.layers.append({"name": name, "inputs": [output.name], "reshape": reshape})
        return replace(output, name=name)

    def _doubt_erased_masks(self) -> None:
        """Flags masked inputs of attention that have other readers, as Keras erases their mask."""
        for name, review in self._attended:
            if self._readers[name] > 1:
                review.doubt(
                    f'Keras erases the mask of its input "{name}", so later layers and losses '
                    "count the padding; give it an input that nothing else reads, such as the "
                    "output of a LayerNormalization"
                )


def _output_of(
    call: Call, kind: str, options: Options, inputs: list[Value], name: str, review: Review
) -> Value:
    masked = gives_mask(call, kind, options, [value.masked for value in inputs])
    undefined = any(value.has_undefined_steps for value in inputs) and not skips_masked_steps(kind)
    if undefined and not masked:
        review.doubt(
            "it reads the masked steps of an attention's output, which hold arbitrary values in "
            "Keras; use a layer that skips them, such as GlobalAveragePooling1D"
        )
    content = content_of(kind, options, (value.content for value in inputs))
    return Value(name, masked, content, masked and (undefined or kind == "multi_head_attention"))


def _calls_needed(graph: keras.Model) -> list[Call]:
    """Returns the calls that the outputs depend on, except for those that only compute masks."""
    needed = {id(tensor) for tensor in graph.outputs}
    calls = []
    for node in reversed(internals.calls_of(graph)):
        if needed.intersection(map(id, node.outputs)):
            calls.append(Call.of_node(node))
            needed.update(map(id, calls[-1].tensors_read))
    return calls[::-1]


def _review_shapes(call: Call, kind: str, options: Options, place: _Place, review: Review) -> None:
    ranks = {tensor.ndim for tensor in call.inputs}
    if place.time_axes and (
        kind in (*_MERGES, "batch_normalization") or len(call.outputs) > 1 or call.initial_state
    ):
        review.refuse("it is not supported inside TimeDistributed")
    if not isinstance(call.operation, keras.Layer) and len(ranks) > 1:
        review.refuse("its inputs must have the same number of dimensions")
    if kind == "multi_head_attention" and ranks != {3} and not place.time_axes:
        review.refuse("its inputs must have the shape [rows, steps, features]")
    if options.get("activation") == "softmax" and call.outputs[0].shape[-1] == 1:
        review.refuse("a softmax over one unit is always 1, so nothing can be learnt; use sigmoid")
    if kind.startswith("average_pooling") and _repeats_edge(call, options):
        review.refuse(
            "on PyTorch, Keras repeats the edge as uneven padding, and gradmesh leaves it out; "
            'use padding="valid", or another back end'
        )


def _repeats_edge(call: Call, options: Options) -> bool:
    """Returns whether Keras's average pooling pads by repeating the edge, with any effect."""
    if options.get("padding") != "same" or keras.backend.backend() != "torch":
        return False
    windows, strides = call.operation.pool_size, call.operation.strides
    sizes = call.inputs[0].shape[-1 - len(windows) : -1]
    paddings = [
        (window, max(0, window - 1 - (length - 1) % stride))
        for size, window, stride in zip(sizes, windows, strides, strict=True)
        for length in ([size] if size else range(stride))
    ]
    is_uneven = any(padding % 2 for _, padding in paddings)
    return is_uneven and any(window > 2 and padding for window, padding in paddings)


def _state_names(kind: str, options: Options) -> list[str]:
    if kind == "bidirectional":
        cell = "lstm" if "lstm" in options else "gru"
        states = _state_names(cell, options.get(cell, {}))
        return [f"{side}_{state}" for side in ("forward", "backward") for state in states]
    if kind in RECURRENT and options.get("return_state"):
        return ["h", "c"] if kind == "lstm" else ["h"]
    return []


def _input_keys(graph: keras.Model) -> list[str]:
    """Returns the key under which Keras expects each input in a dictionary."""
    structure = internals.input_structure(graph)
    keys = {id(x): key for key, x in structure.items()} if isinstance(structure, dict) else {}
    return [keys.get(id(tensor), tensor.name) for tensor in graph.inputs]


def _name_inputs(graph: keras.Model) -> dict[str, keras.KerasTensor]:
    """Returns the inputs by feature name.

    Keras's automatic names depend on what was built before, so they become `x`, or `x0`, `x1`, ...
    """
    keys = _input_keys(graph)
    inputs = {}
    for index, (key, tensor) in enumerate(zip(keys, graph.inputs, strict=True)):
        if re.fullmatch(r"(input_layer|keras_tensor)(_\d+)?(CLONE)?", key):
            stem = "x" if len(keys) == 1 else f"x{index}"
            names = chain([stem], (f"{stem}_{number}" for number in count(2)))
            inputs[next(name for name in names if name not in keys)] = tensor
        else:
            inputs[key] = tensor
    return inputs


def _valid_name(name: str) -> str:
    return re.sub(r"[./]", "_", name)
