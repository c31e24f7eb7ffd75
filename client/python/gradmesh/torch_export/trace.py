"""Runs torch.export, and reduces its graph to what computes the outputs."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager

import torch
from torch._dynamo.exc import UserError, UserErrorType
from torch.export import Dim, ExportedProgram

from gradmesh.errors import ExportError

_GUARDS = {
    torch.ops.aten._assert_scalar.default,
    torch.ops.aten._assert_tensor_metadata.default,
    torch.ops.aten.sym_constrain_range.default,
    torch.ops.aten.sym_constrain_range_for_size.default,
}


def trace(module: torch.nn.Module, example_inputs: Mapping[str, torch.Tensor]) -> ExportedProgram:
    inputs = _traceable(example_inputs)
    # Unlike Dim.AUTO, a named dimension makes tracing fail if the module needs a certain size.
    rows = Dim("rows")
    shapes = {name: [rows] + [Dim.AUTO] * (tensor.dim() - 1) for name, tensor in inputs.items()}
    try:
        with _training(module), torch.enable_grad():
            exported = torch.export.export(module, (), inputs, dynamic_shapes=shapes)
    except UserError as error:
        if error.error_type != UserErrorType.CONSTRAINT_VIOLATION:
            raise
        raise ExportError(f"the module must work for any number of rows: {error}") from error
    for part in exported.graph_module.modules():
        if isinstance(part, torch.fx.GraphModule):
            _drop_guards(part.graph)
    return exported


def _traceable(example_inputs: Mapping[str, torch.Tensor]) -> dict[str, torch.Tensor]:
    """Copies the inputs: tracing takes one tensor under two names for one input."""
    for name, tensor in example_inputs.items():
        if not isinstance(tensor, torch.Tensor) or tensor.dim() == 0 or tensor.numel() == 0:
            raise ExportError(f"the example input {name!r} must be a tensor with one or more rows")
    rows = {name: len(tensor) for name, tensor in example_inputs.items()}
    if len(set(rows.values())) != 1:
        raise ExportError(f"the example inputs must agree on a number of rows, but have {rows}")
    # Tracing takes a size of 1 for a constant, so a single row is doubled.
    return {
        name: torch.cat([tensor.detach()] * (2 if len(tensor) == 1 else 1))
        for name, tensor in example_inputs.items()
    }


@contextmanager
def _training(module: torch.nn.Module) -> Iterator[None]:
    modes = {part: part.training for part in module.modules()}
    module.train()
    try:
        yield
    finally:
        for part, mode in modes.items():
            part.training = mode


def _drop_guards(graph: torch.fx.Graph) -> None:
    for node in list(graph.nodes):
        if node.target in _GUARDS:
            graph.erase_node(node)
    graph.eliminate_dead_code()
