"""Speeds up torch.export, by caching its symbolic work and skipping what a Program never uses."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch._export.verifier import Verifier
from torch.export import _trace
from torch.fx.experimental import proxy_tensor

from gradmesh.torch_export.patching import patched
from gradmesh.torch_export.tracing.shape_cache import cached_shape_inference
from gradmesh.torch_export.tracing.size_cache import cached_size_arithmetic


@contextmanager
def without_unused_passes() -> Iterator[None]:
    """Wraps a call of torch.export.

    The exporter collects the guards and checks the operators itself, and never runs the graph.
    """
    with (
        patched(_trace, produce_guards_and_solve_constraints=_nothing),
        patched(_trace, _get_range_constraints=lambda *args, **kwargs: {}),
        patched(proxy_tensor, _extract_tensor_metadata=_nothing),
        patched(torch.fx.GraphModule, recompile=_nothing),
        patched(Verifier, check=_nothing),
    ):
        yield


@contextmanager
def cached_symbolic_work(example: Any) -> Iterator[None]:
    """Wraps the call of the module inside torch.export. `example` is one of its fake inputs."""
    mode: Any = proxy_tensor.get_proxy_mode()
    with (
        patched(mode.tracer, record_stack_traces=False),
        cached_size_arithmetic(example.shape[0]),
        cached_shape_inference(example.fake_mode),
        # The exporter finds by itself where a size that depends on contents comes from.
        example.fake_mode.shape_env.ignore_fresh_unbacked_symbols(),
    ):
        yield


def _nothing(*args: object, **kwargs: object) -> None:
    return None
