"""Decides how each loss of a Keras model is computed, and computes those that are traced.

The first of these forms that gives Keras's numbers is taken:

1. The job's own loss on the model's output, as in `keras_import`.
2. A traced loss for each row or position, which the job masks, weighs and averages.
3. A traced scalar. The exporter turns it into the second form if it is a mean over the rows.
4. One trace of the model's `compute_loss` for all losses, with the weights among its inputs.
"""

import enum
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import keras
import torch
from keras import ops
from keras.src.backend import get_keras_mask
from torch import Tensor

from gradmesh.keras_export import internals
from gradmesh.keras_export.examples import Column, Examples
from gradmesh.keras_export.inputs import Inputs
from gradmesh.keras_export.labels import check_class_weights, class_weights, label_column
from gradmesh.keras_export.module import Runner, norm_factors
from gradmesh.keras_export.names import unused
from gradmesh.keras_export.outputs import EXAMPLE_ROWS, CompiledLoss, Output, Outputs
from gradmesh.keras_export.training import overrides
from gradmesh.keras_import.losses import describe_loss
from gradmesh.keras_import.options import Options, plain
from gradmesh.keras_import.review import Review
from gradmesh.keras_import.sections import merge
from gradmesh.v1.job_pb2 import LossSpec

type Features = Mapping[str, Tensor]

# A traced loss takes these keys of the user's `losses`. One for each row takes any other key too.
_TRACED_KEYS = {"output", "label", "metrics", "class_weight", "class_weight_by_position"}


class Form(enum.Enum):
    JOB = enum.auto()
    ROWS = enum.auto()
    SCALAR = enum.auto()


@dataclass(frozen=True)
class _Term:
    output: Output
    loss: keras.Loss
    form: Form
    # This is the term's item in the job's `losses`.
    entry: Options


class Objective:
    """The losses of a model. A call is a `Step` that returns all outputs of the Program.

    Attributes:
        columns: The inputs of the Program.
        entries: The job's `losses`, without metrics.
        entry_of: The item of `entries` that holds each output's loss, by the output's name.
        penalties: The factors (l1, l2) that the optimizer must apply, by the variable's name.
    """

    def __init__(
        self,
        runner: Runner,
        inputs: Inputs,
        outputs: Outputs,
        examples: Examples,
        compiled: list[CompiledLoss],
        review: Review,
    ) -> None:
        self._runner, self._model = runner, runner.model
        self._inputs, self._outputs, self._examples = inputs, outputs, examples
        self._names = [output.name for output in outputs.all]
        self._review = review
        self.columns = dict(inputs.columns)
        self.entries: list[Options] = []
        self.entry_of: dict[str, Options] = {}
        self.penalties: dict[str, tuple[float, float]] = {}
        self._terms: list[_Term] = []
        # These outputs have a label that `compute_loss` gets, if that is traced as a whole.
        self._labelled: list[Output] = []
        self._whole = self._added = ""

        is_shared = len({id(symbol) for symbol, _, _ in compiled}) < len(compiled)
        is_separable = not is_shared and not overrides(self._model, "compute_loss")
        terms = [self._term(*each, len(compiled)) for each in compiled] if is_separable else [None]
        if None in terms:
            self._plan_whole(compiled)
        else:
            self._plan_terms([term for term in terms if term])

    def __call__(self, features: Features, training: bool) -> dict[str, Tensor]:
        x = self._inputs.packed(features)
        # The exporter would have a label that goes straight to PyTorch's cross-entropy padded with
        # -100. Losses that are written for Keras expect 0.
        features = {n: y + 0 if y.dtype == torch.int64 else y for n, y in features.items()}
        returned = internals.call_as_fit_does(self._model, x, training)
        results = self._outputs.tensors(returned)
        for name, output in list(results.items()):
            if (mask := get_keras_mask(output)) is not None and name in self.entry_of:
                results[f"{name}_mask"] = mask
        rows = next(iter(features.values())).shape[0]
        for term in self._terms:
            if term.form is not Form.JOB:
                results |= self._traced(term, features, results[term.output.name], training)
        if self._whole:
            y, weights = self._targets(features, results, training)
            total = internals.whole_loss(self._model, x, y, returned, weights, training)
            results[self._whole] = _for_each_row(total.reshape(()), rows)
        elif self._added:
            results[self._added] = _for_each_row(sum(self._added_losses()), rows)
        return results

    def _term(self, symbol: Any, loss: keras.Loss, weight: Any, count: int) -> _Term | None:
        """Returns None if only `compute_loss` as a whole gives Keras's numbers."""
        output = self._outputs.of(symbol)
        if output is None or overrides(loss, "__call__"):
            return None
        review = self._review.about(f'the loss of "{output.name}"')
        if loss.reduction in (None, "none"):
            review.refuse("reduction=None is not supported")
        if output.mask_shape and "mask" in output.given:
            review.refuse("its output has a mask in Keras, so it cannot have another in the job")
        weighted = {} if weight is None else {"weight": plain(weight)}
        if (entry := self._in_job(output, loss)) is not None:
            entry = merge(entry | weighted, output.given, LossSpec.DESCRIPTOR)
            return _Term(output, loss, Form.JOB, entry)

        check_class_weights(output, self._examples)
        self._add_label(output, loss)
        name = unused("loss" if count == 1 else f"{output.name}_loss", self._names)
        self._names.append(name)
        own = {key: item for key, item in output.given.items() if key not in _TRACED_KEYS}
        entry = {"output": name} | weighted | own
        form, has_classes = self._traced_form(output, loss), output.given.get("class_weight")
        if form is Form.ROWS and not (has_classes and loss.reduction == "mean_with_sample_weight"):
            return _Term(output, loss, form, {"reduction": loss.reduction} | entry)
        # Keras multiplies a scalar by each weight, which a mean of the rows' own losses would not.
        if form is Form.SCALAR and not has_classes and own.keys() <= {"weight"}:
            return _Term(output, loss, form, entry)
        return None

    def _in_job(self, output: Output, loss: keras.Loss) -> Options | None:
        """Returns the entry with which the job computes this loss itself, if it can."""
        entry: Options = {"output": output.name, "label": output.label}
        if "loss" in output.given:
            return entry
        scratch, shape = Review(), tuple(output.symbol.shape)
        described = describe_loss(loss, scratch)
        if not described or scratch.refusals or shape[:1] != (EXAMPLE_ROWS,):
            return None
        # Keras takes the mean of a vector of outputs before it weighs or sums the losses.
        is_weighted = output.given.keys() & {"sample_weight", "class_weight"}
        if len(shape) == 1 and (is_weighted or loss.reduction == "sum"):
            return None
        if output.mask_shape not in (None, shape[:-1]):
            return None
        if any(kind.endswith("crossentropy") for kind in described["loss"]):
            described.setdefault("from_logits", False)
        return entry | described

    def _add_label(self, output: Output, loss: keras.Loss | None) -> None:
        def step(features: Features, training: bool) -> None:
            if loss is not None:
                loss(features[output.label], self._predict(output, features))

        def try_out(column: Column) -> None:
            self._runner.run(step, self.columns | {output.label: column}, EXAMPLE_ROWS, False)

        if output.label not in self.columns:
            self.columns[output.label] = label_column(output, self._inputs, self._examples, try_out)

    def _predict(self, output: Output, features: Features) -> Any:
        returned = internals.call_as_fit_does(self._model, self._inputs.packed(features), False)
        return self._outputs.tensors(returned)[output.name]

    def _traced_form(self, output: Output, loss: keras.Loss) -> Form | None:
        """Finds the form from the shapes of the loss's values and mask, at two batch sizes."""

        def step(features: Features, training: bool) -> tuple[Tensor, Tensor | None]:
            return _unreduced(loss, features[output.label], self._predict(output, features))

        counts = (EXAMPLE_ROWS, EXAMPLE_ROWS + 2)
        runs = [self._runner.run(step, self.columns, rows, False) for rows in counts]
        values, mask = runs[0]
        has_rows = all(x.shape[:1] == (rows,) for (x, _), rows in zip(runs, counts, strict=True))
        if has_rows and (mask is None or mask.shape == values.shape):
            return Form.ROWS
        # The mean of a scalar over the unmasked positions is that scalar.
        ignores_mask = mask is None or (values.ndim == 0 and loss.reduction != "sum")
        return Form.SCALAR if ignores_mask else None

    def _plan_terms(self, terms: list[_Term]) -> None:
        self._terms = terms
        self.entries = [term.entry for term in terms]
        self.entry_of = {term.output.name: term.entry for term in terms}
        trained = {id(variable) for variable in self._model.trainable_weights}
        for name, variable in self._runner.names.variables.items():
            if id(variable) in trained and (factors := norm_factors(variable.regularizer)):
                self.penalties[name] = factors

        def adds_losses(features: Features, training: bool) -> bool:
            self(features, training)
            return bool(self._added_losses())

        modes = (True, False)
        if True in [self._runner.run(adds_losses, self.columns, EXAMPLE_ROWS, m) for m in modes]:
            self._added = unused("added_loss", self._names)
            self.entries.append({"output": self._added})
        if not self.entries and not self._review.refusals:
            self._review.refuse("it must be compiled with a loss, or call add_loss")

    def _plan_whole(self, compiled: list[CompiledLoss]) -> None:
        self._whole = unused("loss", self._names)
        self.entries = [{"output": self._whole}]
        losses = {id(x): None for symbols, _, _ in compiled for x in keras.tree.flatten(symbols)}
        losses |= {id(symbol): loss for symbol, loss, _ in compiled}
        first = self._outputs.all[0]
        known = {*self._examples.names, *(o.given.get("label") for o in self._outputs.all)}
        # A `compute_loss` may take one label for several outputs.
        if "y" in known and first.label not in known and "y" not in self._inputs.columns:
            first.label = "y"
        for output in self._outputs.all:
            if extra := output.given.keys() - _TRACED_KEYS - {"sample_weight"}:
                raise ValueError(
                    f'the loss of "{output.name}" is traced as a whole, so it takes no {min(extra)}'
                )
            if output.label not in known and id(output.symbol) not in losses:
                continue
            self._labelled.append(output)
            self.entry_of[output.name] = self.entries[0]
            check_class_weights(output, self._examples)
            self._add_label(output, losses.get(id(output.symbol)))
            if name := output.given.get("sample_weight"):
                column = self._examples.column(name) or Column.synthetic((), "float32")
                self.columns[name] = Column(column.rows.astype("float32"), column.shape)
        for training in (True, False):
            self._runner.run(self, self.columns, EXAMPLE_ROWS, training)

    def _traced(
        self, term: _Term, features: Features, output: Tensor, training: bool
    ) -> dict[str, Tensor]:
        name, label = term.entry["output"], features[term.output.label]
        values, mask = _unreduced(term.loss, label, output)
        if term.form is Form.SCALAR:
            if values.ndim:
                values = values.sum() if term.loss.reduction == "sum" else values.mean()
            return {name: _for_each_row(values, label.shape[0])}
        if training and (weights := term.output.given.get("class_weight")):
            factors = class_weights(weights, label, output)
            values = values * factors.reshape(*factors.shape, *[1] * (values.ndim - factors.ndim))
        return {name: values} | ({} if mask is None else {f"{name}_mask": mask})

    def _added_losses(self) -> list[Tensor]:
        """Returns the losses of `add_loss`, and the penalties that the optimizer does not apply."""
        losses = internals.added_losses(self._model)
        losses += [
            variable.regularizer(ops.convert_to_tensor(variable))
            for variable in self._model.trainable_weights
            if variable.regularizer is not None and not norm_factors(variable.regularizer)
        ]
        tensors = [ops.convert_to_tensor(loss, "float32") for loss in losses]
        return [x.sum() if x.ndim else x for x in tensors]

    def _targets(self, features: Features, results: Features, training: bool) -> tuple[Any, Any]:
        """Returns the arguments `y` and `sample_weight` of `compute_loss`."""
        labels, weights = [], []
        for output in self._labelled:
            labels.append(features[output.label])
            name = output.given.get("sample_weight")
            # Keras multiplies the mask into the weights in place.
            weight = features[name].clone() if name else None
            if training and (by_class := output.given.get("class_weight")):
                factors = class_weights(by_class, labels[-1], results[output.name])
                weight = factors if weight is None else weight * factors
            weights.append(weight)

        def packed(items: list[Any]) -> Any:
            if all(item is None for item in items):
                return None
            if len(items) == len(keras.tree.flatten(self._outputs.structure)):
                return keras.tree.pack_sequence_as(self._outputs.structure, items)
            return items[0] if len(items) == 1 else items

        return packed(labels), packed(weights)


def _unreduced(loss: keras.Loss, label: Tensor, output: Tensor) -> tuple[Tensor, Tensor | None]:
    """Returns the values and the mask that `Loss.__call__` would reduce."""
    values = loss.call(*(ops.convert_to_tensor(x, loss.dtype) for x in (label, output)))
    masks = [mask.bool() for mask in map(get_keras_mask, (output, values)) if mask is not None]
    values = ops.convert_to_tensor(values, "float32")
    if not masks:
        return values, None
    if values.ndim == masks[0].ndim + 1 and values.shape[-1] == 1:
        values = values.squeeze(-1)
    return values, masks[0] if len(masks) == 1 else masks[0] & masks[1]


def _for_each_row(total: Tensor | float, rows: int) -> Tensor:
    """Adds a mean of zeros over the rows to a scalar.

    A job needs a loss for each row. The exporter removes the mean, and so gives each row its own
    part of the scalar if it has one, and else the whole scalar, as for a penalty of the weights.
    """
    zeros: Tensor = ops.zeros((rows,), "float32")
    return zeros.mean() + total
