"""Compares a Program's results with the module's, within rounding, for the export's checks."""

import torch
from torch import Tensor

from gradmesh.torch_export.comparison.evaluator import Results

# The tolerance is relative to a tensor's largest element. It is loose because the module may use
# fused kernels where the Program does not.
_TOLERANCE = 1e-3
# Larger magnitudes stand for infinity, as in masked attention scores, and do not set the scale.
_LARGEST_SCALE = 1e30


def find_difference(program: Results, module: Results) -> str | None:
    """Describes the first output or buffer that differs, or returns None if all agree."""
    for name, want in module.outputs.items():
        if (got := program.outputs.get(name)) is None:
            return f"only the module has the output {name!r}"
        scale = scale_of(got)
        if got.ndim > want.ndim == 0:
            # The exporter removed this loss's final mean, so it is taken here as a job would.
            mask = program.outputs.get(f"{name}_mask", torch.ones_like(got)).bool()
            got = got.where(mask, 0).sum() / mask.sum()
        # With a size of 1, the module's squeeze() removes more dimensions than the Program's.
        if got.squeeze().shape != want.squeeze().shape:
            return f"the output {name!r} has the shape {list(got.shape)}, not {list(want.shape)}"
        if found := describe_mismatch(got.squeeze(), want.squeeze(), _TOLERANCE, scale):
            return f"the output {name!r} has {found}"
    for name, got in program.updates.items():
        want = module.updates.get(name, got)
        if found := describe_mismatch(got, want, _TOLERANCE, scale_of(got)):
            return f"the buffer {name!r} gets {found}"
    return None


def scale_of(x: Tensor) -> float:
    """Returns the largest magnitude in `x` that does not stand for infinity."""
    if x.is_meta or not x.is_floating_point() or x.numel() == 0:
        return 0
    return float(x.abs().where(x.abs() < _LARGEST_SCALE, 0).max())


def describe_mismatch(got: Tensor, want: Tensor, tolerance: float, scale: float) -> str | None:
    """Describes the first element that differs, or returns None. Meta tensors never differ."""
    if got.is_meta:
        return None
    if got.is_complex():
        got, want = (torch.view_as_real(x.to(got.dtype).resolve_conj()) for x in (got, want))
        scale = scale_of(got)
    want = want.to(got.dtype)
    is_close = got == want
    if got.is_floating_point():
        # The floor allows for results that would be zero without rounding.
        floor = 10 * torch.finfo(torch.float32).eps
        is_close = got.isclose(want, tolerance, tolerance * scale + floor, equal_nan=True)
    if is_close.all():
        return None
    return f"{got[~is_close][0].item():.6g} where the module has {want[~is_close][0].item():.6g}"
