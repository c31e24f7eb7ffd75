"""Drives the export: traces a module in both modes, and merges the traces into one Program."""

from collections.abc import Mapping

import torch
from torch import nn

from gradmesh.errors import ExportError
from gradmesh.torch_export.conditions import find_input_sizes
from gradmesh.torch_export.convert import convert
from gradmesh.torch_export.graph import Graph, Rows, Value
from gradmesh.torch_export.hugging_face import attachments, without_caches
from gradmesh.torch_export.labels import mark_ignored_labels
from gradmesh.torch_export.losses import without_final_means
from gradmesh.torch_export.module_setup import (
    empty_placeholder,
    held_in_evaluation,
    replace_tensors,
    set_mode,
)
from gradmesh.torch_export.parity_check import check_against_module
from gradmesh.torch_export.program import write_program
from gradmesh.torch_export.python_state import left_unchanged
from gradmesh.torch_export.rows import track_rows
from gradmesh.torch_export.sizes import ONE, ROWS, Shape, name_sizes
from gradmesh.torch_export.trace import Trace, trace, traceable
from gradmesh.torch_export.variables import Variables
from gradmesh.v1.program_pb2 import Program


def assemble(
    module: nn.Module, example: Mapping[str, torch.Tensor], variables: Variables
) -> tuple[Program, dict[str, str]]:
    """Returns the Program, checked against the module, and the attachments' texts by name."""
    inputs = traceable(example)
    traces = []
    for training in (True, False):
        with left_unchanged(module):
            traces.append(_trace_in_mode(module, inputs, training))
            # Attachments are read after the trace, since a model's first call may fill in its
            # config, such as a classifier's `problem_type`.
            files = attachments(module)
    sizes = name_sizes([each.inputs for each in traces])
    features = [
        _feature(name, tensor.dtype, sizes[0].shape(tensor))
        for name, tensor in zip(inputs, traces[0].inputs, strict=True)
    ]
    input_sizes = find_input_sizes(features, {n: x.shape for n, x in inputs.items()}, traces)

    graph = Graph()
    returned: list[Value] = []

    def add(mode: int) -> tuple[dict[str, Value], dict[Value, Value]]:
        sources = variables.sources(traces[mode], features)
        outputs, written = convert(graph, traces[mode], sizes[mode], sources)
        returned.extend(outputs.values())
        return without_final_means(graph, outputs), written

    in_training, written = add(0)
    graph.begin_evaluation()
    in_evaluation, written_in_evaluation = add(1)
    outputs = _by_mode(graph, in_training, in_evaluation)
    # Evaluation never updates buffers, so its writes are dropped. Writes to parameters are kept, so
    # that they are refused in either mode.
    written |= {old: new for old, new in written_in_evaluation.items() if old.has_gradient}
    updates = _updates(graph, written, variables)
    nodes = graph.needed_for([*outputs.values(), *updates.values()])
    track_rows(nodes, outputs.values())
    mark_ignored_labels(node for node in graph.needed_for(returned) if not node.refusal)
    program = write_program(variables.all, features, nodes, outputs, updates)
    changed = list(dict.fromkeys(path for each in traces for path in each.changed))
    check_against_module(program, module, variables.all, example, input_sizes, changed)
    return program, files


def _trace_in_mode(module: nn.Module, inputs: Mapping[str, torch.Tensor], training: bool) -> Trace:
    held = held_in_evaluation(module)
    # The placeholders go in first, since a module's own `train` method may write to its weights.
    replace_tensors(module, empty_placeholder)
    set_mode(module, training, held)
    with without_caches(module):
        return trace(module, inputs)


def _feature(name: str, dtype: torch.dtype, shape: Shape) -> Value:
    if any(size.has(ROWS) for size in shape[1:]):
        raise ExportError(
            f"the module needs another dimension of {name!r} to depend on the batch size; only "
            "the first dimension may"
        )
    # A job's features are float32, float64 or int64.
    dtype = dtype if dtype.is_floating_point else torch.int64
    return Value(dtype, shape, feature=name, rows=Rows(0, ONE))


def _by_mode(
    graph: Graph, training: Mapping[str, Value], evaluation: Mapping[str, Value]
) -> dict[str, Value]:
    """Merges the outputs of the two modes. A `by_mode` node selects where they differ."""
    graph.scope = ""
    outputs = {}
    for name, value in {**evaluation, **training}.items():
        # If a loss has a mask in only one mode, the other mode gets a mask of ones.
        is_mask = name.endswith("_mask") and name[:-5] in training.keys() & evaluation.keys()
        absent = graph.full(value.type, 1) if is_mask else value
        first, second = training.get(name, absent), evaluation.get(name, absent)
        if first.type != second.type:
            raise ExportError(
                f"the output {name!r} is {first.dtype} {list(first.shape)} in training, but "
                f"{second.dtype} {list(second.shape)} in evaluation; give the two different names"
            )
        if first is not second:
            first = graph.add("gradmesh.by_mode", value.type, training=first, evaluation=second)
        outputs[name] = first
    return outputs


def _updates(
    graph: Graph, written: Mapping[Value, Value], variables: Variables
) -> dict[Value, Value]:
    """Returns the new value of each buffer that is written. Writes to other tensors are refused."""
    updates = {}
    for variable in variables.all:
        if (result := written.get(variable.value)) is None:
            continue
        is_refused = result.node is not None and result.node.refusal
        if not is_refused and (variable.is_constant or variable.value.has_gradient):
            graph.scope = result.node.scope if result.node else ""
            what = f"a write to {variable.names[0]!r}, which is not a persistent buffer"
            result = graph.refuse(what, result.type, result)
        if result.node is None:
            result = graph.add("aten.clone.default", result.type, self=result)
        updates[variable.value] = graph.detach(result)
    return updates
