"""Reads the operator registry, which the exporter shares with the compiler and the ranks.

The registry is proto/operators.txtpb in the repository, and the build copies it into this package.
"""

from collections.abc import Iterable
from importlib import resources

from google.protobuf import text_format

from gradmesh.v1.operators_pb2 import Operator, OperatorRegistry
from gradmesh.v1.program_pb2 import Argument

_TEXT = (resources.files("gradmesh") / "v1/operators.txtpb").read_text()
# The keys are names such as "aten.add" and "gradmesh.linear".
DEFINITIONS = {each.name: each for each in text_format.Parse(_TEXT, OperatorRegistry()).op}


def definition_of(op: str) -> Operator:
    """Takes a node's operator, such as "aten.add.Tensor". An unknown one's result is empty."""
    return DEFINITIONS.get(".".join(op.split(".")[:2])) or Operator()


def argument_names(op: str) -> list[str]:
    """Returns the names of the arguments of one of our operators, in the order of a Program."""
    return [declared.split()[-1] for declared in DEFINITIONS[op].arguments]


def values_in(arguments: Iterable[Argument]) -> list[int]:
    """Returns the values among a Program node's arguments in order, including those in lists."""
    values = []
    for argument in arguments:
        values += [argument.value] if argument.HasField("value") else values_in(argument.list.items)
    return values
