"""Finds out what pretrained files hold, and writes the tensors that they lack."""

import json
from collections.abc import Mapping, Sequence
from pathlib import Path

import torch
from safetensors import SafetensorError, safe_open

from gradmesh.errors import ExportError
from gradmesh.torch_export.variables import Variable, elements

_IN_A_FOLDER = ("model.safetensors", "model.safetensors.index.json")
_TYPE_NAMES = {
    torch.float64: "F64",
    torch.float32: "F32",
    torch.float16: "F16",
    torch.bfloat16: "BF16",
    torch.int64: "I64",
    torch.int32: "I32",
    torch.bool: "BOOL",
}


def tensors_to_write(
    variables: Sequence[Variable], pretrained: Path | None
) -> dict[str, torch.Tensor]:
    held = _shapes_in(pretrained) if pretrained else {}
    tensors = {
        variable.names[0]: variable.tensor
        for variable in variables
        if not variable.is_constant
        and not any(held.get(name) == list(variable.tensor.shape) for name in variable.names)
    }
    if absent := [repr(name) for name, tensor in tensors.items() if tensor.is_meta]:
        reason = (
            f"{pretrained} lacks them in that shape" if pretrained else "`weights` is not given"
        )
        raise ExportError(f"these are on the meta device, and {reason}: {', '.join(absent)}")
    return tensors


def _shapes_in(path: Path) -> dict[str, list[int]]:
    if path.is_dir():
        found = [path / name for name in _IN_A_FOLDER if (path / name).exists()]
        if not found:
            raise ExportError(f"{path} has neither {' nor '.join(_IN_A_FOLDER)}")
        path = found[0]
    shapes = {}
    try:
        files = [path]
        if path.name.endswith(".index.json"):
            names = set(json.loads(path.read_text())["weight_map"].values())
            files = [path.parent / name for name in sorted(names)]
        for file in files:
            with safe_open(file, "pt") as opened:
                for name in opened.keys():  # noqa: SIM118
                    shapes[name] = opened.get_slice(name).get_shape()
    except (OSError, ValueError, KeyError, TypeError, SafetensorError) as error:
        raise ExportError(f"{path} cannot be read as safetensors weights: {error}") from error
    return shapes


def write_safetensors(path: Path, tensors: Mapping[str, torch.Tensor]) -> None:
    """Holds a copy of one tensor at most, and takes those that share storage or are on a GPU."""
    header: dict[str, object] = {"__metadata__": {"format": "pt"}}
    # Wider types come first, so that every tensor is aligned.
    names = sorted(tensors, key=lambda name: -_stored_type(tensors[name]).itemsize)
    end = 0
    for name in names:
        tensor, dtype = tensors[name], _stored_type(tensors[name])
        offsets = [end, end := end + tensor.numel() * dtype.itemsize]
        header[name] = {"dtype": _TYPE_NAMES[dtype], "shape": tensor.shape, "data_offsets": offsets}
    text = json.dumps(header).encode()
    text += b" " * (-len(text) % 8)
    # The tensors may be mapped from the file that this replaces.
    partial = path.with_suffix(".partial")
    with partial.open("wb") as file:
        file.write(len(text).to_bytes(8, "little") + text)
        for name in names:
            file.write(elements(tensors[name].to(_stored_type(tensors[name]))))
    partial.replace(path)


def _stored_type(tensor: torch.Tensor) -> torch.dtype:
    return tensor.dtype if tensor.dtype in _TYPE_NAMES else torch.float32
