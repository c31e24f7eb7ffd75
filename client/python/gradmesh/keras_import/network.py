"""Walks the graph of a Keras model, and writes the job's list of layers.

The other parts of the importer look up the model's inputs, outputs and variables in the resulting
`Network`.
"""

import re
from collections import Counter
from dataclasses import dataclass, replace
from itertools import count
from typing import Any

import keras

from gradmesh.errors import ExportError
from gradmesh.keras_import import internals
from gradmesh.keras_import.calls import Call
from gradmesh.keras_import.gradients import layers_with_gradients
from gradmesh.keras_import.inputs import input_keys, name_inputs
from gradmesh.keras_import.layers import acts_as_layer, describe, refuse_activity_penalty
from gradmesh.keras_import.logits import Content, content_of
from gradmesh.keras_import.masks import (
    CELLS,
    RECURRENT,
    gives_mask,
    review_masks,
    skips_masked_steps,
)
from gradmesh.keras_import.operations import describe_operation
from gradmesh.keras_import.options import Options, refuse_overrides
from gradmesh.keras_import.review import Review
from gradmesh.keras_import.shapes import review_shapes
from gradmesh.keras_import.variables import STATISTICS, variables_of, weights_in_use
from gradmesh.v1.layers_pb2 import Layer

_MOVES = ("slice", "flatten", "reshape", "permute")


@dataclass(frozen=True)
class Value:
    """A tensor of the job: a feature, a layer's output or a recurrent state."""

    name: str
    masked: bool = False
    content: Content = Content.UNKNOWN
    # This is true if the masked time steps come from attention, where Keras leaves arbitrary
    # values.
    has_undefined_steps: bool = False
    # This names the input or the discretization whose values the tensor holds, at most moved.
    origin: str | None = None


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
        self.inputs = name_inputs(graph)
        # These inputs become `id` features.
        self.id_inputs: set[str] = set()
        # Maps each input that an embedding or an encoding reads to the number of its valid ids.
        self.id_counts: dict[str, int] = {}
        # Maps each input that a Masking layer reads to that layer's `mask_value`.
        self.mask_values: dict[str, float] = {}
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
        features = {id(tensor): Value(name, origin=name) for name, tensor in self.inputs.items()}
        outputs = self._add_graph(graph, [features[id(x)] for x in graph.inputs], _Place())
        self._outputs = dict(zip(map(id, graph.outputs), outputs, strict=True))
        self._readers.update(value.name for value in outputs)
        self._doubt_erased_masks()
        self._freeze_unreached(outputs)
        named = {id(variable) for variable in self.variables.values()}
        self.unowned_variables = [
            variable.path for variable in weights_in_use(model) if id(variable) not in named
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
        elif not acts_as_layer(call):
            if described := describe_operation(call, review):
                on_tensors = Call(operation, {"inputs": call.tensors_read}, call.outputs)
                results = self._add_layer(on_tensors, *described, values, place, review)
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
            given = [given.get(name) for name in input_keys(graph)]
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
        inputs = [self._input_for(kind, values[id(x)], place.name) for x in call.inputs]
        masked = [value.masked for value in inputs]
        review_masks(call, kind, options, masked, place.time_axes > 0, review)
        review_shapes(call, kind, options, place.time_axes > 0, review)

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
        self._note_origin(kind, options, inputs[0])
        if kind == "embedding":
            output = self._after_embedding(call, inputs[0], output, review)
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

    def _input_for(self, kind: str, value: Value, reader: str) -> Value:
        """Returns the value in the shape and the type in which Keras gives it to a layer.

        A job gives a column of single numbers the shape [B, 1], and one of single ids [B],
        whichever of the two the model's input has.
        """
        if value.name not in self.inputs:
            if kind == "embedding":
                return self._append(value, f"{reader}_ids", operation={"function": "to_ids"})
            return value
        shape = tuple(self.inputs[value.name].shape[1:])
        if shape == () and kind not in ("embedding", "flatten", "reshape"):
            value = self._append(value, f"{reader}_column", reshape={"target_shape": [1]})
            return self._append(value, f"{reader}_input", slice={"index": ":, 0"})
        if shape == (1,) and kind in ("slice", "operation"):
            return self._append(value, f"{reader}_input", reshape={"target_shape": [1]})
        return value

    def _append(self, value: Value, name: str, **body: Options) -> Value:
        """Adds a layer that the Keras model does not have, and returns its output."""
        [name] = self._unique_names([name])
        self.layers.append({"name": name, "inputs": [value.name], **body})
        return replace(value, name=name)

    def _note_origin(self, kind: str, options: Options, value: Value) -> None:
        """Records which values of an input are special to a layer, for the comparison's data."""
        if value.origin is None or value.origin not in self.inputs:
            return
        if ids := options.get("input_dim") or options.get("num_tokens"):
            self.id_counts[value.origin] = min(ids, self.id_counts.get(value.origin, ids))
        if kind == "masking":
            self.mask_values[value.origin] = options.get("mask_value", 0)

    def _after_embedding(self, call: Call, ids: Value, output: Value, review: Review) -> Value:
        if ids.origin is None:
            review.refuse(
                "an embedding must read an input of the model, a slice of one or a Discretization"
            )
        elif ids.name != ids.origin:
            # An input of floats may hold other numbers beside the ids that a slice takes from it.
            if ids.origin in self.inputs and "int" in self.inputs[ids.origin].dtype:
                self.id_inputs.add(ids.origin)
        else:
            self.id_inputs.add(ids.name)
            # Keras keeps the axis of Input((1,)) in the embedding's output, and a job drops it, so
            # a reshape adds it back.
            if self.inputs[ids.name].shape[1:] == (1,) and not output.masked:
                reshape = {"target_shape": [1, call.operation.output_dim]}
                return self._append(output, f"{output.name}_reshaped", reshape=reshape)
        return output

    def _freeze_unreached(self, outputs: list[Value]) -> None:
        """Freezes the variables that get no gradient, so that weight decay leaves them alone."""
        reached = layers_with_gradients(self.layers, (value.name for value in outputs))
        self.frozen += [
            name
            for name, variable in self.variables.items()
            if name.partition("/")[0] not in reached
            and id(variable) in self._trained
            and variable.regularizer is None
        ]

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
    undefined = masked and (undefined or kind == "multi_head_attention")
    moves = kind in _MOVES or options.get("function") == "to_ids"
    origin = name if kind == "discretization" else inputs[0].origin if moves else None
    return Value(name, masked, content, undefined, origin)


def _calls_needed(graph: keras.Model) -> list[Call]:
    """Returns the calls that the outputs depend on, except for those that only compute masks."""
    needed = {id(tensor) for tensor in graph.outputs}
    calls = []
    for node in reversed(internals.calls_of(graph)):
        if needed.intersection(map(id, node.outputs)):
            calls.append(Call.of_node(node))
            needed.update(map(id, calls[-1].tensors_read))
    return calls[::-1]


def _state_names(kind: str, options: Options) -> list[str]:
    if kind == "bidirectional":
        cell = next((cell for cell in CELLS if cell in options), "gru")
        states = _state_names(cell, options.get(cell, {}))
        return [f"{side}_{state}" for side in ("forward", "backward") for state in states]
    if kind in RECURRENT and options.get("return_state"):
        return ["h", "c"] if kind == "lstm" else ["h"]
    return []


def _valid_name(name: str) -> str:
    return re.sub(r"[./]", "_", name)
