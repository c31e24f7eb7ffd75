"""Serializes the exporter's Graph as a Program, and reports all that a Program cannot hold."""

from collections.abc import Mapping, Sequence

import sympy
import torch

from gradmesh.errors import ExportError
from gradmesh.torch_export.conversion.graph import Node, Value
from gradmesh.torch_export.registry import argument_names
from gradmesh.torch_export.sizes import ROWS, Size, as_operation, spell
from gradmesh.torch_export.variables import Variable, elements
from gradmesh.v1 import program_pb2 as pb
from gradmesh.v1.rules_pb2 import NoOptions

_VERSION = 3
_LARGEST_PROGRAM_BYTES = 16_000_000
TYPES = {
    torch.float32: pb.FLOAT32,
    torch.float64: pb.FLOAT64,
    torch.float16: pb.FLOAT16,
    torch.bfloat16: pb.BFLOAT16,
    torch.int64: pb.INT64,
    torch.int32: pb.INT32,
    torch.bool: pb.BOOL,
    torch.uint8: pb.UINT8,
    torch.int8: pb.INT8,
    torch.int16: pb.INT16,
    torch.complex64: pb.COMPLEX64,
    torch.complex128: pb.COMPLEX128,
}


def write_program(
    variables: Sequence[Variable],
    features: Sequence[Value],
    nodes: Sequence[Node],
    outputs: Mapping[str, Value],
    updates: Mapping[Value, Value],
    checks: Sequence[Value],
) -> pb.Program:
    """Raises one ExportError that names all that a Program cannot hold."""
    used = {value for node in nodes for value in node.inputs}
    used |= {*outputs.values(), *updates.values()}
    variables = [each for each in variables if each.value in used or not each.is_constant]
    writer = _Writer(features)
    for variable in variables:
        writer.add_variable(variable)
    for feature in features:
        writer.add_value(feature)
    refused = set()
    for node in nodes:
        try:
            writer.add_node(node)
        except ExportError as refusal:
            refused.add(f"{refusal} (in {repr(node.scope) if node.scope else 'the top module'})")
    if refused:
        raise ExportError("these operators are not allowed: " + ", ".join(sorted(refused)))
    program = writer.program
    program.graph.outputs.update({name: writer.ids[value] for name, value in outputs.items()})
    for source, result in updates.items():
        program.graph.updates.add(variable=writer.ids[source], result=writer.ids[result])
    program.graph.checks.extend(writer.ids[each] for each in checks)
    if program.ByteSize() > _LARGEST_PROGRAM_BYTES:
        largest = max(program.variables, key=lambda each: len(each.contents))
        raise ExportError(
            f"the Program would have over {_LARGEST_PROGRAM_BYTES} bytes, {len(largest.contents)} "
            f"of them for the constant {largest.name!r}; register that as a persistent buffer"
        )
    return program


class _Writer:
    def __init__(self, features: Sequence[Value]) -> None:
        self.program = pb.Program(version=_VERSION)
        self.ids: dict[Value | Size, int] = {}
        self._graph = self.program.graph
        self._scope = ""
        self._forms: dict[Size, Size] = {}
        # Sizes come from inputs before labels, since inference has no labels.
        self._places: dict[Size, tuple[Value, int]] = {}
        for feature in sorted(features, key=lambda each: "label" in each.feature):
            for dimension, size in enumerate(feature.shape):
                if len(size.free_symbols) == 1:
                    self._places.setdefault(size, (feature, dimension))

    def add_variable(self, variable: Variable) -> None:
        (name, *aliases), value = variable.names, variable.value
        if value.dtype not in TYPES:
            raise ExportError(f"{name!r} is {value.dtype}, which a Program cannot hold")
        if value.dtype.is_complex and not variable.is_constant:
            raise ExportError(
                f"{name!r} is complex; store torch.view_as_real() of it, and call "
                "torch.view_as_complex() in forward"
            )
        message = self.program.variables.add(name=name, aliases=aliases, type=TYPES[value.dtype])
        message.shape.extend(variable.tensor.shape)
        message.trainable = value.has_gradient
        if variable.is_constant:
            if variable.tensor.is_meta:
                raise ExportError(f"{name!r} is on the meta device, and no weights can hold it")
            message.contents = elements(variable.tensor.to(value.dtype)).tobytes()
        self.add_value(value)

    def add_value(self, value: Value) -> int:
        self.ids[value] = len(self._graph.values)
        form = pb.Value.SCALAR if value.is_number else pb.Value.TENSOR
        message = self._graph.values.add(form=form, type=_data_type(value.dtype))
        message.shape.extend(map(self._dimension, value.shape))
        if value.rows:
            message.row_dimension = value.rows.dimension
            message.has_interleaved_rows = bool(value.rows.rounds != 1)
        if value.feature:
            message.feature = value.feature
        if value.ignored_label is not None:
            message.ignored_label = value.ignored_label
        if value.variable:
            message.variable = value.variable
        return self.ids[value]

    def add_node(self, node: Node) -> None:
        self._scope = node.scope
        # The nodes after a refused one are written too, to find all refusals.
        self.ids.update(dict.fromkeys(node.results, 0))
        if node.refusal:
            raise ExportError(node.refusal)
        try:
            arguments = list(map(self._argument, _in_order(node)))
            results = list(map(self.add_value, node.results))
        except ExportError as refusal:
            if all(map(self._is_writable, node.inputs)):
                raise ExportError(f"{node.op} with {refusal}") from refusal
            return
        self._graph.nodes.add(
            op=node.op,
            arguments=arguments,
            results=results,
            scope=node.scope,
            mixes_rows=node.mixes_rows,
            keeps_precision=node.keeps_precision,
            backward=node.arguments["backward"].message if "backward" in node.arguments else None,
        )

    def _is_writable(self, value: Value) -> bool:
        """Returns False for a value whose own node has been reported already."""
        return value.dtype in TYPES

    def _dimension(self, size: Size) -> pb.Dimension:
        if size.is_Integer:
            return pb.Dimension(size=int(size))
        # The engine compares sizes as text, so B*(T - 1) and B*T - B must be written alike.
        size = self._forms.setdefault(sympy.expand(size, deep=False), size)
        for_one_row = size.xreplace({ROWS: sympy.Integer(1)})
        known = max(0, int(for_one_row)) if for_one_row.is_Integer else 0
        return pb.Dimension(size=known, symbol=spell(size))

    def _argument(self, item: object) -> pb.Argument:
        match item:
            case None:
                return pb.Argument()
            case Value():
                return pb.Argument(value=self.ids[item])
            case bool():
                return pb.Argument(flag=item)
            case int() | sympy.Integer():
                return pb.Argument(integer=int(item))
            case float() | sympy.Float():
                return pb.Argument(real=float(item))
            case complex():
                number = pb.Argument.Complex(real=item.real, imaginary=item.imag)
                return pb.Argument(complex_number=number)
            case sympy.Expr():
                return pb.Argument(value=self._computed(item))
            case str():
                return pb.Argument(text=item)
            case torch.dtype():
                return pb.Argument(type=_data_type(item))
            case torch.device():
                return pb.Argument(device=NoOptions())
            case list() | tuple():
                return pb.Argument(list=pb.Argument.List(items=map(self._argument, item)))
        raise ExportError(f"the argument {item!r}")

    def _computed(self, size: Size) -> int:
        """Sizes come from the features, so that they keep no activation alive or whole."""
        if size not in self.ids:
            if size in self._places:
                op, operands = "aten.sym_size.int", list[object](self._places[size])
            else:
                op, operands = "gradmesh.arithmetic", list(as_operation(size))
            arguments = list(map(self._argument, operands))
            self.ids[size] = len(self._graph.values)
            kind = pb.INT64 if size.is_integer else pb.FLOAT64
            self._graph.values.add(form=pb.Value.SCALAR, type=kind)
            results = [self.ids[size]]
            self._graph.nodes.add(op=op, arguments=arguments, results=results, scope=self._scope)
        return self.ids[size]


def _in_order(node: Node) -> list[object]:
    """The arguments of an ATen node are in order already. Ours take the order of the registry."""
    if node.op.startswith("aten."):
        return list(node.arguments.values())
    names = argument_names(node.op)
    # The exporter's nodes may have these two arguments more than the operator has.
    if set(names) != node.arguments.keys() - {"place", "backward"}:
        raise TypeError(f"{node.op} takes {names}, but was given {list(node.arguments)}")
    return [node.arguments[name] for name in names]


def _data_type(dtype: torch.dtype) -> pb.DataType:
    if dtype not in TYPES:
        raise ExportError(f"the type {dtype}")
    return TYPES[dtype]
