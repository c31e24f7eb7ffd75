"""Reads pretrained safetensors checkpoints, and writes an exported model's weights."""

import json
from collections.abc import Mapping
from pathlib import Path

import torch

from gradmesh.errors import ExportError
from gradmesh.paths import AnyPath
from gradmesh.torch_export.variables import elements
from gradmesh.weights import INDEX, WHOLE, SavedWeights

_TYPE_NAMES = {
    torch.float64: "F64",
    torch.float32: "F32",
    torch.float16: "F16",
    torch.bfloat16: "BF16",
    torch.int64: "I64",
    torch.int32: "I32",
    torch.bool: "BOOL",
    torch.uint8: "U8",
    torch.int8: "I8",
    torch.int16: "I16",
}


class WeightFiles:
    """A checkpoint: a safetensors file, the index of a sharded one, or a folder with either.

    The constructor reads only the headers, and raises ExportError if it cannot.
    """

    def __init__(self, path: AnyPath) -> None:
        self.path = path
        try:
            self._saved = SavedWeights(path)
            folder = self._saved.file.parent
            # These two files mark a model that gradmesh has trained, whose vocabularies the engine
            # knows.
            self.is_trained_model = self._saved.file.name in (WHOLE, INDEX) and all(
                (folder / name).exists() for name in ("model.json", "vocabularies.json")
            )
            self.is_transformers_model = (folder / "config.json").exists()
        except (OSError, ValueError) as error:
            raise ExportError(f"{path} cannot be read as safetensors weights: {error}") from error
        self.shapes = self._saved.shapes

    def read(self, key: str) -> torch.Tensor:
        tensor: torch.Tensor = self._saved.read(key, "torch")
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
