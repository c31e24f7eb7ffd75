"""Recognizes `image` and `audio` features, and the files that they read."""

import os
import re
from collections.abc import Mapping
from typing import Any

_KINDS = ("image", "audio")
_NAME = re.compile(r"\.(jpe?g|jpe|jfif|png|webp|wave?|flac)$", re.IGNORECASE)
_START = re.compile(rb"\xff\xd8\xff|\x89PNG|(RIFF|RF64)....(WEBP|WAVE)|fLaC", re.DOTALL)
_TABLE = re.compile(r"\.(csv|tsv|jsonl|ndjson|parquet|npz|arrow|gz|zst)$", re.IGNORECASE)


def media_kind(feature: object) -> str | None:
    """Returns "image" or "audio" for a feature of that kind, in any shorthand."""
    keys = feature if isinstance(feature, Mapping) else [feature]
    return next((kind for kind in _KINDS if kind in keys), None)


def media_columns(features: Mapping[str, Any]) -> dict[str, str]:
    """Maps each column that an image or audio feature reads to that kind."""
    return {
        str(feature.get("column", name) if isinstance(feature, Mapping) else name): kind
        for name, feature in features.items()
        if (kind := media_kind(feature))
    }


def has_media_name(path: str | os.PathLike[str]) -> bool:
    return bool(_NAME.search(os.fspath(path)))


def has_table_name(path: str | os.PathLike[str]) -> bool:
    return bool(_TABLE.search(os.fspath(path)))


def is_media_file(path: str) -> bool:
    """Returns whether `path` is a file here that is named or begins like an image or a sound."""
    if not os.path.isfile(path):  # noqa: PTH113
        return False
    try:
        with open(path, "rb") as file:  # noqa: PTH123
            return has_media_name(path) or bool(_START.match(file.read(12)))
    except OSError:
        return False
