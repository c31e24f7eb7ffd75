"""Exports a compiled Keras model with `export_torch`, and writes the rest of its job."""

import re
from collections.abc import Iterable, Mapping
from dataclasses import replace
from typing import Any

import keras
import torch

from gradmesh.errors import ExportError
from gradmesh.job import Job
from gradmesh.job_file import as_list
from gradmesh.keras_export import internals
from gradmesh.keras_export.data import inputs_of_dataset, with_dense_columns, with_tables
from gradmesh.keras_export.examples import Examples
from gradmesh.keras_export.inputs import Inputs, inputs_of_graph, inputs_of_subclass
from gradmesh.keras_export.loading import EXTERNAL
from gradmesh.keras_export.metrics import add_metrics
from gradmesh.keras_export.module import KerasModule, Runner, place_of
from gradmesh.keras_export.names import Names
from gradmesh.keras_export.objective import Objective
from gradmesh.keras_export.outputs import EXAMPLE_ROWS, find_outputs, match_losses
from gradmesh.keras_export.training import describe_training
from gradmesh.keras_import.internals import graph_of
from gradmesh.keras_import.losses import label_feature
from gradmesh.keras_import.network import Network
from gradmesh.keras_import.options import Options
from gradmesh.keras_import.review import Review
from gradmesh.keras_import.sections import merge
from gradmesh.torch_export import ExportedModel, export_torch
from gradmesh.torch_export.registry import values_in
from gradmesh.v1.job_pb2 import JobSpec
from gradmesh.v1.program_pb2 import Program


def export_job(model: keras.Model, example: Any, sections: Mapping[str, Any]) -> Job:
    """Does the work of `from_keras` for a model that must be traced, with the same errors."""
    review = Review()
    sections = dict(sections)
    given = sections.pop("losses", [])
    if not isinstance(data := sections.get("data") or {}, Mapping):
        raise TypeError(
            f'data must be a mapping such as {{"train": table}}, but found {type(data).__name__}'
        )
    data = sections["data"] = with_dense_columns(data)
    network = None if graph_of(model) is None else Network(model, Review())
    examples = Examples(inputs_of_dataset(data, network) if example is None else example, data)
    inputs = _find_inputs(model, network, examples, given, review)
    runner = Runner(model, Names(model))
    derived = describe_training(model, runner.names, review)
    _raise_refusals(review)

    with runner.adapted():
        outputs = find_outputs(runner, inputs, network)
        compiled, trained = match_losses(model, outputs, given, review)
        sections = with_tables(sections, network, list(inputs.columns), trained, review)
        examples = Examples(example, sections["data"])
        objective = Objective(runner, inputs, outputs, examples, compiled, review)
        add_metrics(model, outputs, objective, review)
        _review_state(runner, review)
        _raise_refusals(review)
        exported = _export(runner, objective)
    _drop_repeated_conditions(exported.program)
    _finish_variables(exported.program, objective, review)
    review.conclude()

    derived |= {"name": model.name, "data": {"features": _features(objective)}}
    # The job keeps the weights of this moment, as one of `keras_import` does.
    weights = {name: tensor.to("cpu", copy=True) for name, tensor in exported.weights.items()}
    return Job(
        model=replace(exported, weights=weights),
        losses=objective.entries,
        **merge(derived, sections, JobSpec.DESCRIPTOR),
    )


def _raise_refusals(review: Review) -> None:
    if review.refusals:
        review.conclude()


def _find_inputs(
    model: keras.Model, network: Network | None, examples: Examples, losses: Any, review: Review
) -> Inputs:
    if network is not None:
        return inputs_of_graph(network, examples, review)
    items = [item for item in as_list(losses) if isinstance(item, Mapping)]
    others = [item.get(key) for item in items for key in ("label", "sample_weight", "mask")]
    return inputs_of_subclass(model, examples, {*filter(None, others), *internals.loss_keys(model)})


def _review_state(runner: Runner, review: Review) -> None:
    """Names the variables that the model reads but does not own, and checks those it assigns."""
    model = runner.model
    of_metrics = {id(variable) for variable in model.metrics_variables}
    for identity, variable in (runner.read | runner.assigned).items():
        if identity not in of_metrics:
            runner.names.add_variable(EXTERNAL + variable.name, variable)
    trained = {id(variable) for variable in model.trainable_weights}
    for name, variable in runner.names.variables.items():
        if id(variable) in trained and id(variable) in runner.assigned:
            review.about(f'variable "{name}"').refuse(
                "it is both trained and assigned in call, and gradmesh can do only one of the two"
            )


def _export(runner: Runner, objective: Objective) -> ExportedModel:
    module = KerasModule(runner, objective, objective.columns)
    batch = {n: torch.from_numpy(c.batch(EXAMPLE_ROWS)) for n, c in objective.columns.items()}
    try:
        return export_torch(module, batch)
    except ExportError as error:
        # The exporter names the innermost line outside PyTorch, which is usually one of Keras's.
        cause = re.sub(r"^the module cannot be traced( at \S+:\d+)?: ", "", str(error))
        place = place_of(error.__cause__)
        raise ExportError(f"gradmesh cannot export this model{place}: {cause}") from error


def _drop_repeated_conditions(program: Program) -> None:
    """Drops conditions that the inputs' shapes state too, so that an error names those shapes."""
    stated = {
        f"{value.feature}.shape[{axis}] == {dimension.size}"
        for value in program.graph.values
        for axis, dimension in enumerate(value.shape)
        if value.feature and not dimension.symbol
    }
    kept = [each for each in program.conditions if each.expression not in stated]
    del program.conditions[:]
    program.conditions.extend(kept)


def _finish_variables(program: Program, objective: Objective, review: Review) -> None:
    """Sets the penalties, and freezes the variables that get no gradient, which Keras skips."""
    differentiated = _variables_before(program, [entry["output"] for entry in objective.entries])
    for variable in program.variables:
        if variable.name.startswith(KerasModule.METRIC):
            review.refuse("an output or a loss depends on the state of a metric")
        elif variable.name in objective.penalties:
            variable.l1, variable.l2 = objective.penalties[variable.name]
        elif variable.name not in differentiated:
            variable.trainable = False


def _variables_before(program: Program, outputs: Iterable[str]) -> set[str]:
    """Returns the variables that reach these outputs other than through a `stop_gradient`."""
    graph = program.graph
    reached = {graph.outputs[name] for name in outputs}
    for node in reversed(graph.nodes):
        if not reached.isdisjoint(node.results) and not node.op.startswith("aten.detach."):
            reached.update(values_in(node.arguments))
    return {graph.values[value].variable for value in reached}


def _features(objective: Objective) -> Options:
    features = {name: column.feature for name, column in objective.columns.items()}
    for entry in objective.entries:
        if "loss" in entry:
            features.setdefault(entry["label"], label_feature(entry))
        for key in entry.keys() & {"sample_weight", "mask"}:
            features.setdefault(entry[key], {"number": {}})
    return features
