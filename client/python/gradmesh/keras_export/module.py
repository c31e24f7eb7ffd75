"""Wraps a Keras model and its losses as an `nn.Module`, which `export_torch` can trace.

A Keras layer is itself a module, but lists each variable under many names, and also the state of
its seed generators. So the wrapper holds the variables once, and lends them to the model for each
call. The model's own variables are never written.
"""

import traceback
import warnings
from collections.abc import Callable, Iterator, Mapping
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import keras
import torch
from keras.src.backend.torch.layer import TorchLayer
from torch import Tensor, nn

from gradmesh.errors import ExportError
from gradmesh.keras_export import internals
from gradmesh.keras_export.draws import replace_draws
from gradmesh.keras_export.examples import Column
from gradmesh.keras_export.inputs import cause_of
from gradmesh.keras_export.layers import PlainCalls, substitute_layers
from gradmesh.keras_export.names import Names
from gradmesh.keras_export.patching import Patches
from gradmesh.keras_export.sizes import SizeTensors, accept_symbolic_sizes, pinned
from gradmesh.keras_import.internals import POLICY_ATTRIBUTE, all_layers
from gradmesh.torch_export.source_files import is_users

# A step takes the features by name and whether it is for training, and returns tensors.
type Step = Callable[[Mapping[str, Tensor], bool], Any]

# An error that comes from a layer has a note that starts with this text.
_LAYER_NOTE = "in the layer "
_NORMS = (keras.regularizers.L1, keras.regularizers.L2, keras.regularizers.L1L2)


def norm_factors(regularizer: object) -> tuple[float, float] | None:
    """Returns the factors (l1, l2) of one of Keras's plain regularizers, and None for any other."""
    if type(regularizer) not in _NORMS:
        return None
    return float(getattr(regularizer, "l1", 0)), float(getattr(regularizer, "l2", 0))


def place_of(error: BaseException | None) -> str:
    """Names the innermost layer and line of the user's that `error` came from, after a comma."""
    notes = [note for note in getattr(error, "__notes__", []) if note.startswith(_LAYER_NOTE)]
    lines = [
        f"at {frame.filename}:{frame.lineno}"
        for frame in traceback.extract_tb(error.__traceback__ if error else None)
        if frame.line
        and is_users(frame.filename)
        and Path(frame.filename).parent != Path(__file__).parent
    ]
    return "".join(f", {each}" for each in (*notes[:1], *lines[-1:]))


class _Scope(nn.Module):
    """Stands for a Keras layer in the trace, so that the layer's nodes get its name."""

    def forward(self, call: Callable[[], Any]) -> Any:
        return call()


@dataclass
class Runner:
    """Calls a model in the way that an export needs. Its methods work only inside `adapted`."""

    model: keras.Model
    names: Names
    # These are the variables that any eager run so far has read and assigned, by id.
    read: dict[int, keras.Variable] = field(default_factory=dict)
    assigned: dict[int, keras.Variable] = field(default_factory=dict)
    scopes: dict[str, _Scope] = field(default_factory=dict)

    @contextmanager
    def adapted(self) -> Iterator[None]:
        """Changes Keras and the model for an export, and undoes that on exit."""
        with Patches() as patches:
            if keras.config.is_traceback_filtering_enabled():
                patches.callback(keras.config.enable_traceback_filtering)
                keras.config.disable_traceback_filtering()
            replace_draws(patches)
            accept_symbolic_sizes(patches)
            substitute_layers(patches, self.assigned)
            self._wrap_layer_calls(patches)
            # The job's `precision` decides what is computed in 16 bits.
            for layer in all_layers(self.model):
                patches.set(layer, POLICY_ATTRIBUTE, keras.DTypePolicy("float32"))
            yield

    def run(self, step: Step, columns: Mapping[str, Column], rows: int, training: bool) -> Any:
        """Runs a step eagerly, on the model's own variables and device, or raises ExportError."""
        features = {n: keras.ops.convert_to_tensor(c.batch(rows)) for n, c in columns.items()}
        try:
            with torch.random.fork_rng(), torch.no_grad(), self.scope({}, training) as scope:
                result = step(features, training)
        # The user's code may raise anything.
        except Exception as error:
            shapes = ", ".join(f"{name} {list(x.shape)}" for name, x in features.items())
            raise ExportError(
                f"the model fails on a batch of {shapes}{place_of(error)}: {cause_of(error)}"
            ) from error
        self.read |= scope.read
        self.assigned |= scope.assigned
        return result

    @contextmanager
    def scope(self, values: dict[int, Any], training: bool) -> Iterator[internals.RecordingScope]:
        scope = internals.RecordingScope(values, training)
        try:
            with scope, warnings.catch_warnings():
                # Keras warned of lost masks when the model was built.
                warnings.filterwarnings("ignore", ".*does not support masking")
                yield scope
        finally:
            internals.forget_added_losses(all_layers(self.model))

    def _wrap_layer_calls(self, patches: Patches) -> None:
        forward = TorchLayer.forward
        names = {id(layer): name for name, layer in self.names.layers.items()}
        self.scopes |= {name: _Scope() for name in names.values()}
        is_mixed = _has_mixed_precision(self.model)
        exact = {
            id(layer)
            for layer in all_layers(self.model)
            if is_mixed and not _has_mixed_precision(layer)
        }
        # Keras would sum an activity penalty over the batch, and then divide it by the batch size.
        penalties = {}
        for layer in all_layers(self.model):
            if factors := norm_factors(layer.activity_regularizer):
                penalties[id(layer)] = factors
                patches.set(layer, "activity_regularizer", None)

        def call(layer: keras.Layer, *args: Any, **kwargs: Any) -> Any:
            name, is_traced = names.get(id(layer)), torch.compiler.is_exporting()
            precision: AbstractContextManager[Any] = nullcontext()
            if is_traced and id(layer) in exact:
                precision = torch.autocast("cpu", enabled=False)
            try:
                with precision:
                    if name and is_traced:
                        outputs = self.scopes[name](lambda: forward(layer, *args, **kwargs))
                    else:
                        outputs = forward(layer, *args, **kwargs)
            except Exception as error:
                if name:
                    error.add_note(f'{_LAYER_NOTE}"{name}" ({type(layer).__name__})')
                raise
            if id(layer) in penalties:
                for output in filter(torch.is_tensor, keras.tree.flatten(outputs)):
                    layer.add_loss(_activity_penalty(output, *penalties[id(layer)]))
            return outputs

        patches.set(TorchLayer, "forward", call)


def _has_mixed_precision(layer: keras.Layer) -> bool:
    return any(part.compute_dtype != part.variable_dtype for part in all_layers(layer))


def _activity_penalty(x: Tensor, l1: float, l2: float) -> Tensor:
    terms = l1 * x.abs() + l2 * x.square()
    return (terms.flatten(1).sum(1) if x.ndim > 1 else terms).mean()


class KerasModule(nn.Module):
    """Runs a step of a Keras model. Its parameters and buffers share the model's memory.

    The variables of metrics are constants here, under names that start with `METRIC`. A Program
    keeps a constant only if an output depends on it.
    """

    METRIC = "metric:"

    def __init__(self, runner: Runner, step: Step, columns: Mapping[str, Column]) -> None:
        super().__init__()
        self._runner, self._step = runner, step
        self._shapes = {name: column.shape for name, column in columns.items()}
        self._modules |= runner.scopes
        trained = {id(variable) for variable in runner.model.trainable_weights}
        self._ids = {name: id(variable) for name, variable in runner.names.variables.items()}
        for name, variable in runner.names.variables.items():
            value = variable.value.detach()
            if id(variable) in runner.assigned or not value.is_floating_point():
                self._buffers[name] = value
            else:
                self._parameters[name] = nn.Parameter(value, id(variable) in trained)
        for index, variable in enumerate(runner.model.metrics_variables):
            name = f"{self.METRIC}{index}"
            self._ids[name] = id(variable)
            self.register_buffer(name, variable.value.detach(), persistent=False)

    def forward(self, **features: Tensor) -> Any:
        held: dict[str, Any] = self._parameters | self._buffers
        values = {identity: held[name] for name, identity in self._ids.items()}
        with ExitStack() as stack:
            stack.enter_context(keras.device(next(iter(features.values())).device.type))
            if torch.compiler.is_exporting():
                features = {
                    name: _with_fixed_sizes(x, self._shapes[name]) for name, x in features.items()
                }
                stack.enter_context(PlainCalls())
                stack.enter_context(SizeTensors())
            scope = stack.enter_context(self._runner.scope(values, self.training))
            outputs = self._step(features, self.training)
        # The values are cloned first, since one may be a view of a buffer that is written earlier.
        writes = [
            (held[name], scope.state_mapping[identity].detach().clone())
            for name, identity in self._ids.items()
            if identity in scope.assigned and not name.startswith(self.METRIC)
        ]
        for old, new in writes:
            old.copy_(new)
        return outputs


def _with_fixed_sizes(x: Tensor, shape: tuple[int | None, ...]) -> Tensor:
    """Makes the sizes that cannot vary plain integers, as code written for Keras expects."""
    for axis, size in enumerate(shape, 1):
        x = x if size is None else pinned(x, axis, size)
    return x
