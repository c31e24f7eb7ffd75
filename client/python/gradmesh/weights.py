"""Finds and reads safetensors weights, whole or in shards, on a disk or in a bucket.

Reading needs the package safetensors, which the extras for PyTorch and Keras bring.
"""

import importlib
import json
from pathlib import Path
from typing import Any, Literal

from gradmesh.paths import AnyPath
from gradmesh.s3 import S3Path

WHOLE = "model.safetensors"
INDEX = "model.safetensors.index.json"

# These are the format's own limit on a header, and the size of the number that precedes it.
_LONGEST_HEADER = 100_000_000
_LENGTH_BYTES = 8

type Framework = Literal["torch", "numpy"]


class SavedWeights:
    """A safetensors file, the index of a sharded one, or a folder with either.

    The constructor reads only the headers. It raises OSError if a file cannot be read, and
    ValueError if one is malformed.

    Attributes:
        file: The safetensors file, or the index.
        shapes: The shape of each tensor, by name.
    """

    def __init__(self, path: AnyPath) -> None:
        from safetensors import SafetensorError

        self.file = _file_in(path) if path.is_dir() else path
        self.shapes: dict[str, tuple[int, ...]] = {}
        self._parts: dict[str, _LocalFile | _Object] = {}
        try:
            for file in _shards_of(self.file) if self.file.name.endswith(".json") else [self.file]:
                part = _Object(file) if isinstance(file, S3Path) else _LocalFile(file)
                self.shapes |= part.shapes
                self._parts |= dict.fromkeys(part.shapes, part)
        except (ValueError, LookupError, TypeError, AttributeError, SafetensorError) as error:
            raise ValueError(f"{self.file} is not a safetensors file or index: {error}") from error

    def read(self, name: str, framework: Framework) -> Any:
        return self._parts[name].read(name, framework)

    def read_all(self, framework: Framework) -> dict[str, Any]:
        return {name: self.read(name, framework) for name in self.shapes}


def _file_in(folder: AnyPath) -> AnyPath:
    for name in (WHOLE, INDEX):
        if (folder / name).exists():
            return folder / name
    raise FileNotFoundError(f"{folder} has neither {WHOLE} nor {INDEX}")


def _shards_of(index: AnyPath) -> list[AnyPath]:
    names = set(json.loads(index.read_bytes())["weight_map"].values())
    return [index.parent / name for name in sorted(names)]


class _LocalFile:
    def __init__(self, path: Path) -> None:
        self._path = path
        with self._open("numpy") as file:
            names = file.keys()
            self.shapes = {name: tuple(file.get_slice(name).get_shape()) for name in names}

    def read(self, name: str, framework: Framework) -> Any:
        with self._open(framework) as file:
            return file.get_tensor(name)

    def _open(self, framework: Framework) -> Any:
        from safetensors import safe_open

        return safe_open(self._path, framework)


class _Object:
    """A safetensors file in a bucket. Only its header and the wanted tensors are fetched."""

    def __init__(self, path: S3Path) -> None:
        self._file = path.open()
        length = int.from_bytes(self._file.read_at(_LENGTH_BYTES, 0), "little")
        if length > _LONGEST_HEADER:
            raise ValueError("its header is too large")
        self._start = _LENGTH_BYTES + length
        self._entries = json.loads(self._file.read_at(length, _LENGTH_BYTES))
        self._entries.pop("__metadata__", None)
        self.shapes = {name: tuple(entry["shape"]) for name, entry in self._entries.items()}

    def read(self, name: str, framework: Framework) -> Any:
        # The library parses only whole files, so it gets one that has only this tensor.
        begin, end = self._entries[name]["data_offsets"]
        header = json.dumps({name: self._entries[name] | {"data_offsets": [0, end - begin]}})
        start = len(header).to_bytes(_LENGTH_BYTES, "little") + header.encode()
        load = importlib.import_module(f"safetensors.{framework}").load
        return load(start + self._file.read_at(end - begin, self._start + begin))[name]
