"""Converts the losses and metrics of a compiled model to a job's `losses` section."""

import keras

from gradmesh.keras_import import internals
from gradmesh.keras_import.logits import needs_logits
from gradmesh.keras_import.metrics import describe_metric
from gradmesh.keras_import.network import Network, Value
from gradmesh.keras_import.options import (
    Options,
    defaults_of,
    name_of,
    plain,
    refuse_overrides,
    translate,
)
from gradmesh.keras_import.review import Review
from gradmesh.v1.job_pb2 import Loss, LossSpec

SPARSE = "sparse_categorical_crossentropy"
_KINDS = {
    keras.losses.mean_squared_error: "mse",
    keras.losses.mean_absolute_error: "mae",
    keras.losses.huber: "huber",
    keras.losses.binary_crossentropy: "binary_crossentropy",
    keras.losses.categorical_crossentropy: "categorical_crossentropy",
    keras.losses.sparse_categorical_crossentropy: SPARSE,
}


def describe_losses(model: keras.Model, network: Network, review: Review) -> list[Options]:
    """Returns an entry of `losses` for each output, in the order of the outputs."""
    outputs = internals.output_structure(network.graph)
    try:
        terms = internals.compiled_losses(model, outputs)
    except (KeyError, TypeError, ValueError) as error:
        review.refuse(f"Keras cannot match its losses to its outputs: {error}")
        return []

    losses: dict[int, Options] = {}
    for label, output in _labels(network).items():
        name = network.value_of(output).name
        own = [(loss, weight) for tensor, loss, weight in terms if tensor is output]
        if len(own) != 1 or id(output) in losses:
            review.about(f'output "{name}"').refuse(
                "it needs a loss of its own, and only one; train a model that leaves out "
                "the outputs with none"
            )
            continue
        [(loss, weight)] = own
        if described := describe_loss(loss, review.about(f'the loss of "{name}"')):
            weighted = {} if weight is None else {"weight": plain(weight)}
            losses[id(output)] = {"output": name, "label": label} | described | weighted
    _add_metrics(model, network, losses, review)
    # This comes after the metrics, which are checked against the `from_logits` that the user gave.
    for output in network.graph.outputs:
        if loss := losses.get(id(output)):
            _set_from_logits(loss, network.value_of(output), review)
    return list(losses.values())


def label_feature(loss: Options) -> Options:
    return {"id" if SPARSE in loss["loss"] else "number": {}}


def compiled_metrics(
    model: keras.Model, network: Network, losses: list[Options]
) -> list[tuple[keras.KerasTensor, keras.Metric, bool]]:
    """Returns (output, metric, is_weighted) for each metric."""
    sparse = {loss["output"] for loss in losses if SPARSE in loss["loss"]}

    def label_of(output: keras.KerasTensor) -> keras.KerasTensor:
        is_sparse = network.value_of(output).name in sparse
        return keras.KerasTensor((*output.shape[:-1], 1)) if is_sparse else output

    return internals.compiled_metrics(model, internals.output_structure(network.graph), label_of)


def _labels(network: Network) -> dict[str, keras.KerasTensor]:
    """Names a label feature for each output, and returns the outputs by those names."""
    outputs = network.graph.outputs
    structure = internals.output_structure(network.graph)
    keys = {id(x): key for key, x in structure.items()} if isinstance(structure, dict) else {}
    labels: dict[str, keras.KerasTensor] = {}
    for output in outputs:
        name = keys.get(id(output), "y" if len(outputs) == 1 else network.value_of(output).name)
        while name in network.inputs or name in labels:
            name += "_label"
        labels[name] = output
    return labels


def describe_loss(loss: keras.Loss, review: Review) -> Options | None:
    function, given = internals.wrapped_function(loss)
    kind = next((kind for known, kind in _KINDS.items() if known is function), None)
    if kind is None:
        review.refuse(f"{name_of(function or loss)} is not one of the supported losses")
        return None
    refuse_overrides(loss, review)
    shared: Options = {"reduction": loss.reduction}
    shared |= {name: given.pop(name, None) for name in ("from_logits", "ignore_class")}
    message = Loss.DESCRIPTOR.fields_by_name[kind].message_type
    options = translate(given, message, defaults_of(function), review)
    return {"loss": {kind: options}} | translate(shared, LossSpec.DESCRIPTOR, {}, review)


def _set_from_logits(loss: Options, output: Value, review: Review) -> None:
    """Sets `from_logits` on a cross-entropy, so that the engine does not infer it differently."""
    [kind] = loss["loss"]
    if not kind.endswith("crossentropy") or loss.get("from_logits"):
        return
    loss["from_logits"] = needs_logits(kind, output.content)
    if loss["from_logits"]:
        review.about(f'output "{output.name}"').note(
            "it holds raw scores, so the job reads them as logits; give the loss from_logits=True "
            "to have Keras do the same, which would otherwise read them as probabilities"
        )


def _add_metrics(
    model: keras.Model, network: Network, losses: dict[int, Options], review: Review
) -> None:
    try:
        metrics = compiled_metrics(model, network, list(losses.values()))
    except (KeyError, TypeError, ValueError) as error:
        review.refuse(f"Keras cannot match its metrics to its outputs: {error}")
        return
    for output, metric, weighted in metrics:
        value = network.value_of(output)
        own = review.about(f'the metric "{metric.name}" of "{value.name}"')
        if loss := losses.get(id(output)):
            described = describe_metric(metric, loss, value.masked, own, weighted)
            loss.setdefault("metrics", []).append(described)
