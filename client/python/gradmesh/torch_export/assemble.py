"""Joins what a module computes in training and in evaluation into one Program."""

from collections.abc import Mapping

import torch
from torch import nn

from gradmesh.errors import ExportError
from gradmesh.torch_export.convert import convert
from gradmesh.torch_export.graph import Graph, Rows, Value
from gradmesh.torch_export.hugging_face import without_caches
from gradmesh.torch_export.losses import without_final_means
from gradmesh.torch_export.preparation import in_mode, with_stand_ins
from gradmesh.torch_export.program import write_program
from gradmesh.torch_export.rows import track_rows
from gradmesh.torch_export.sizes import ONE, ROWS, Shape, name_sizes
from gradmesh.torch_export.trace import trace
from gradmesh.torch_export.variables import Variables
from gradmesh.v1.program_pb2 import Program


def assemble(
    module: nn.Module, inputs: Mapping[str, torch.Tensor], variables: Variables
) -> Program:
    traces = []
    for training in (True, False):
        with in_mode(module, training), with_stand_ins(module), without_caches(module):
            traces.append(trace(module, inputs))
    sizes = name_sizes([each.inputs for each in traces])

    graph = Graph()
    features, arguments = [], []
    for name, tensor in zip(inputs, traces[0].inputs, strict=True):
        features.append(_feature(name, tensor.dtype, sizes[0].shape(tensor)))
        arguments.append(graph.cast(features[-1], tensor.dtype))

    def add(mode: int) -> tuple[dict[str, Value], dict[Value, Value]]:
        sources = variables.sources(traces[mode], arguments)
        outputs, written = convert(graph, traces[mode], sizes[mode], sources)
        return without_final_means(graph, outputs), written

    in_training, written = add(0)
    graph.begin_evaluation()
    outputs = _by_mode(graph, in_training, add(1)[0])
    updates = _updates(graph, written, variables)
    nodes = graph.needed_for([*outputs.values(), *updates.values()])
    track_rows(nodes, outputs.values())
    return write_program(variables.all, features, nodes, outputs, updates)


def _feature(name: str, dtype: torch.dtype, shape: Shape) -> Value:
    if any(size.has(ROWS) for size in shape[1:]):
        raise ExportError(f"the module ties a later dimension of {name!r} to the number of rows")
    # A job's features are of these two types.
    dtype = torch.float32 if dtype.is_floating_point else torch.int64
    return Value(dtype, shape, feature=name, rows=Rows(0, ONE))


def _by_mode(
    graph: Graph, training: Mapping[str, Value], evaluation: Mapping[str, Value]
) -> dict[str, Value]:
    graph.scope = ""
    outputs = {}
    for name, value in {**evaluation, **training}.items():
        # Losses that have a mask in one mode only all count in the other.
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
    updates = {}
    for variable in variables.all:
        if (result := written.get(variable.value)) is None:
            continue
        is_refused = result.node is not None and result.node.refusal
        if not is_refused and (variable.is_constant or variable.value.has_gradient):
            graph.scope = result.node.scope if result.node else ""
            what = f"a write to {variable.names[0]!r}, which is no persistent buffer"
            result = graph.refuse(what, result.type, result)
        if result.node is None:
            result = graph.add("aten.clone.default", result.type, self=result)
        updates[variable.value] = graph.detach(result)
    return updates
