"""Reads pretrained safetensors checkpoints, and writes an exported model's weights."""

import json
from collections.abc import Mapping
from pathlib import Path

import torch
from safetensors import SafetensorError, safe_open

from gradmesh.errors import ExportError
from gradmesh.torch_export.variables import elements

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


class WeightFiles:
    """A checkpoint: a safetensors file, the index of a sharded one, or a folder with either.

    The constructor reads only the headers, and raises ExportError if it cannot.
    """

    def __init__(self, path: Path) -> None:
        self.path = path
        self.shapes: dict[str, tuple[int, ...]] = {}
        self._files: dict[str, Path] = {}
        if path.is_dir():
            found = [path / name for name in _IN_A_FOLDER if (path / name).exists()]
            if not found:
                raise ExportError(f"{path} has neither {' nor '.join(_IN_A_FOLDER)}")
            path = found[0]
        # These two files mark a model that gradmesh has trained, whose vocabularies the engine
        # knows.
        self.is_trained_model = path.name == "model.safetensors" and all(
            path.with_name(name).exists() for name in ("model.json", "vocabularies.json")
        )
        self.is_transformers_model = path.with_name("config.json").exists()
        try:
            files = [path]
            if path.name.endswith(".index.json"):
                names = set(json.loads(path.read_text())["weight_map"].values())
                files = [path.parent / name for name in sorted(names)]
            for file in files:
                with safe_open(file, "pt") as opened:
                    for key in opened.keys():  # noqa: SIM118
                        self.shapes[key] = tuple(opened.get_slice(key).get_shape())
                        self._files[key] = file
        except (OSError, ValueError, KeyError, TypeError, SafetensorError) as error:
            raise ExportError(f"{path} cannot be read as safetensors weights: {error}") from error

    def read(self, key: str) -> torch.Tensor:
        with safe_open(self._files[key], "pt") as opened:
            tensor: torch.Tensor = opened.get_tensor(key)
            return tensor


def write_safetensors(path: Path, tensors: Mapping[str, torch.Tensor]) -> None:
    """Writes a safetensors file, and copies at most one tensor at a time.

    Unlike with safetensors' own writer, the tensors may share storage.
    """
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
    # The file is replaced by a rename, since the tensors may be memory-mapped from the old one.
    partial = path.with_suffix(".partial")
    with partial.open("wb") as file:
        file.write(len(text).to_bytes(8, "little") + text)
        for name in names:
            file.write(elements(tensors[name].to(_stored_type(tensors[name]))))
    partial.replace(path)


def _stored_type(tensor: torch.Tensor) -> torch.dtype:
    return tensor.dtype if tensor.dtype in _TYPE_NAMES else torch.float32
