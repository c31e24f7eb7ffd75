"""Serializes a Job's sections as a generated job file, and hides that file in error messages."""

import json
import os
import re
from collections.abc import Mapping
from typing import Any

import numpy as np

from gradmesh.errors import BadInputError
from gradmesh.job_file import is_path
from gradmesh.paths import AnyPath


def job_text(sections: Mapping[str, Any]) -> str:
    """Returns the sections as JSON, which the engine parses as YAML."""
    # Escaping non-ASCII characters could produce surrogate pairs, which YAML does not have.
    return json.dumps({k: _plain(v, k) for k, v in sections.items()}, ensure_ascii=False)


def without_job_file(message: str, path: AnyPath) -> str:
    """Removes the "PATH:LINE: " prefixes that refer to the generated job file."""
    return re.sub(re.escape(str(path)) + r"(:\d+)?: ", "", message)


def _plain(value: Any, field: str) -> Any:
    if isinstance(value, np.ndarray | np.generic):
        value = value.tolist()
    if isinstance(value, Mapping):
        return {str(key): _plain(item, f"{field}.{key}") for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_plain(item, f"{field}[{index}]") for index, item in enumerate(value)]
    if is_path(value):
        return os.fspath(value)
    if value is None or isinstance(value, int | float):
        return value
    raise BadInputError(
        f"{field}: expected text, a number, a list or a mapping, but found {type(value).__name__}"
    )
