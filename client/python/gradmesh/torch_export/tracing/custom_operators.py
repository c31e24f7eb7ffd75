"""Declares those of our operators that a trace calls directly, as `torch.ops.gradmesh.NAME`."""

from collections.abc import Callable
from typing import Any

import torch

from gradmesh.torch_export.registry import DEFINITIONS

_LIBRARY = torch.library.Library("gradmesh", "FRAGMENT")  # type: ignore[no-untyped-call]


def declare(name: str, returns: str, shapes: Callable[..., Any]) -> None:
    """Declares an operator of the registry, with the arguments that it has there."""
    arguments = ", ".join(DEFINITIONS[f"gradmesh.{name}"].arguments)
    define(f"{name}({arguments}) -> {returns}", shapes)


def define(schema: str, shapes: Callable[..., Any]) -> None:
    """A trace needs no kernel, only `shapes`, which returns tensors like the results."""
    _LIBRARY.define(schema)  # type: ignore[no-untyped-call]
    name = schema.partition("(")[0]
    torch.library.register_fake(f"gradmesh::{name}", shapes, lib=_LIBRARY)
