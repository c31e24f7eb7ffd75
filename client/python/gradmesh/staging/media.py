"""Stages the cells and the processors of `image` and `audio` features, for `StagedData`.

Files are never decoded here. A cell becomes an absolute path or the bytes of a file.
"""

import io
import json
import os
import reprlib
import struct
import sys
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np

from gradmesh.errors import BadInputError
from gradmesh.job_file import is_path
from gradmesh.media import has_media_name, media_kind
from gradmesh.staging.cells import BadCellError, is_missing
from gradmesh.staging.folder import ATTACHMENTS, StagingFolder
from gradmesh.staging.source import Block

_BYTES = (bytes, bytearray, memoryview)
# PNG stores these modes of Pillow as they are.
_PNG_MODES = ("1", "L", "LA", "I;16", "P", "RGB", "RGBA")


def is_file_cell(cell: object) -> bool:
    """Returns whether a cell looks like an image or a sound, and not like numbers or text."""
    if isinstance(cell, Mapping):
        return "bytes" in cell or "path" in cell
    return isinstance(cell, _BYTES) or _is_pillow(cell) or (is_path(cell) and has_media_name(cell))


def file_column(block: Block, name: str, kind: str) -> list[str | bytes | None]:
    """Returns a table's column as paths and files. A bad cell's row is marked as bad in `block`."""
    files: list[str | bytes | None] = [None] * len(block.lines)
    for row, cell in enumerate(block.columns[name]):
        try:
            files[row] = _file_of(cell, kind)
        except BadCellError as error:
            block.reject(row, name, error)
    return files


def with_saved_processor(name: str, feature: Any, folder: StagingFolder) -> Any:
    """Returns the feature, with a processor that is an object replaced by the path of its file."""
    kind = media_kind(feature)
    options = feature.get(kind) if kind and isinstance(feature, Mapping) else None
    if not kind or not isinstance(options, Mapping) or is_path(options.get("processor", "")):
        return feature
    settings = _settings_of(options["processor"], kind)
    if settings is None:
        raise BadInputError(
            f"data.features.{name}: a processor is a path, an image processor or a feature "
            "extractor of transformers, or a model or a data config of timm, but found "
            f"{type(options['processor']).__name__}"
        )
    file = "data_config.json" if "input_size" in settings else "preprocessor_config.json"
    text = json.dumps(settings, indent=2, sort_keys=True, default=str) + "\n"
    _, entry, _ = folder.add(ATTACHMENTS, lambda draft: (draft / file).write_text(text))
    return {**feature, kind: {**options, "processor": str(entry / file)}}


def _settings_of(processor: Any, kind: str) -> dict[str, Any] | None:
    # A processor such as Whisper's or CLIP's holds a tokenizer beside the part that is wanted.
    part = "image_processor" if kind == "image" else "feature_extractor"
    processor = getattr(processor, part, processor)
    processor = getattr(processor, "pretrained_cfg", processor)
    if hasattr(processor, "to_json_string"):
        return dict(json.loads(processor.to_json_string()))
    if not isinstance(processor, Mapping):
        return None
    # timm's config may have the path of the weights on this host.
    return {key: value for key, value in processor.items() if key not in ("file", "state_dict")}


def _file_of(cell: Any, kind: str) -> str | bytes:
    if isinstance(cell, Mapping):
        if kind == "audio" and "array" in cell and "sampling_rate" in cell:
            return _wav(cell["array"], cell["sampling_rate"])
        if is_file_cell(cell):
            return _file_of(cell.get("bytes") or cell.get("path"), kind)
    elif isinstance(cell, _BYTES):
        return bytes(cell)
    elif is_path(cell) and cell != "":
        return _absolute(os.fspath(cell))
    elif kind == "image" and (_is_pillow(cell) or isinstance(cell, np.ndarray)):
        return _png(cell)
    found = "no value" if is_missing(cell) else reprlib.repr(cell)
    other = "a PIL image" if kind == "image" else '{"array": ..., "sampling_rate": ...}'
    raise BadCellError(f"found {found}, but expected a path, the bytes of a file, or {other}")


def _absolute(path: str) -> str:
    path = path if "://" in path else str(Path(path).absolute())
    try:
        path.encode()
    except UnicodeError:
        raise BadCellError(f"the path {path!r} is not UTF-8") from None
    return path


def _is_pillow(cell: object) -> bool:
    """Tests the type without importing Pillow, which is optional."""
    module = sys.modules.get("PIL.Image")
    return module is not None and isinstance(cell, module.Image)


def _png(image: Any) -> bytes:
    """Returns a PIL image, or an array of bytes [height, width, channels], as a lossless file."""
    try:
        from PIL import Image, ImageOps
    except ImportError:
        raise BadInputError("an image given as an array needs Pillow: pip install pillow") from None

    if isinstance(image, np.ndarray):
        image = image[..., 0] if image.shape[2:] == (1,) else image
        if image.dtype != np.uint8 or image.ndim < 2 or image.shape[2:] not in ((), (3,), (4,)):
            raise BadCellError(
                f"found an array of {image.dtype} with the shape {list(image.shape)}, but an image "
                "is one of uint8 with the shape [height, width] or [height, width, 3 or 4]"
            )
        image = Image.fromarray(image)
    elif image.mode in ("I", "F"):
        raise BadCellError(f"the image has the mode {image.mode}; convert it to 8 or 16 bits")
    file = io.BytesIO()
    try:
        upright = ImageOps.exif_transpose(image)
        stored = upright if upright.mode in _PNG_MODES else upright.convert("RGB")
        stored.save(file, "PNG", compress_level=1, icc_profile=None)
    except (OSError, ValueError, SyntaxError, SystemError) as error:
        raise BadCellError(f"Pillow cannot read this image: {error}") from None
    return file.getvalue()


def _wav(samples: Any, rate: Any) -> bytes:
    """Returns samples from -1 to 1 as a WAV file of 32-bit floats."""
    array = np.asarray(samples)
    if array.ndim != 1 or array.dtype.kind != "f":
        raise BadCellError("the array of a sound must have one dimension, and hold floats")
    if not isinstance(rate, int | np.integer) or not 0 < rate < 1 << 24:
        raise BadCellError(f"found the sampling rate {rate!r}, but expected a whole number")
    data = array.astype("<f4").tobytes()
    layout = struct.pack("<4sIHHIIHH", b"fmt ", 16, 3, 1, rate, 4 * int(rate), 4, 32)
    chunks = b"WAVE" + layout + struct.pack("<4sI", b"data", len(data)) + data
    return struct.pack("<4sI", b"RIFF", len(chunks)) + chunks
