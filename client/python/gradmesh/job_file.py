"""Reads job files, and finds and resolves the paths in a job's sections.

The client needs the paths in order to upload files. The engine interprets all other keys.
"""

import json
import os
import re
from collections.abc import Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any, TypeGuard

import yaml

from gradmesh.errors import BadInputError
from gradmesh.paths import AnyPath, any_path, is_url

_PATH_KEYS = {"data": ("train", "eval"), "model": ("program", "weights", "attachments")}
_VARIABLE = re.compile(r"\$\{(\w+)(?::-([^}]*))?\}")
# The engine has the same limit. YAML aliases would let a short file expand without bound.
_MOST_VALUES = 200_000


@dataclass(frozen=True)
class JobFile:
    """The text of a job, with the absolute path that errors and relative paths refer to."""

    path: AnyPath
    text: str

    @classmethod
    def read(cls, path: str | os.PathLike[str]) -> "JobFile":
        found = any_path(path)
        try:
            return cls(found, found.read_text(encoding="utf-8"))
        except OSError as error:
            cause = os.strerror(error.errno) if error.errno else error
            raise BadInputError(f"cannot read {path}: {cause}") from None
        except UnicodeDecodeError as error:
            line = error.object.count(b"\n", 0, error.start) + 1
            raise BadInputError(f"{path}:{line}: this is not UTF-8 text") from None

    def variables(self) -> dict[str, str]:
        """Returns the environment variables that the text uses, with their paths made absolute."""
        # The coordinator refuses these names, and must not be sent their values.
        secret = {
            "AWS_ACCESS_KEY_ID",
            "AWS_SECRET_ACCESS_KEY",
            "AWS_SESSION_TOKEN",
            "GRADMESH_TOKEN",
        }
        names = [name for name, _ in _VARIABLE.findall(self.text) if name not in secret]
        values = {name: os.environ.get(name) for name in names}
        return {name: _joined(Path.cwd(), value) for name, value in values.items() if value}

    def sections(self) -> dict[str, Any]:
        """Parses the text. Paths are made absolute, so that they no longer depend on the file."""
        try:
            root = yaml.compose(_without_json_tabs(self.text), yaml.BaseLoader)
            if not isinstance(root, yaml.MappingNode):
                raise BadInputError(f"{self.path}: this is not a job, which is a YAML mapping")
            return with_absolute_paths(_Reader(self.path).value(root), self.path.parent)
        except yaml.YAMLError as error:
            raise BadInputError(f"{self.path}: this is not valid YAML: {error}") from None
        except RecursionError:
            raise BadInputError(f"{self.path}: the job is nested too deeply") from None


def with_absolute_paths(sections: Mapping[str, Any], folder: AnyPath) -> dict[str, Any]:
    """Returns a copy of `sections` in which relative paths are resolved against `folder`."""

    def absolute(value: object) -> object:
        if isinstance(value, list | tuple):
            return [absolute(item) for item in value]
        return _resolved(os.fspath(value), folder) if is_path(value) else value

    changed = dict(sections)
    for name, keys in _PATH_KEYS.items():
        if isinstance(section := sections.get(name), Mapping):
            changed[name] = {k: absolute(v) if k in keys else v for k, v in section.items()}
    for name, kind, key, options in _with_files(sections):
        features = changed["data"]["features"]
        feature = {**features[name], kind: {**options, key: absolute(options[key])}}
        changed["data"]["features"] = {**features, name: feature}
    return changed


def paths_in(sections: Mapping[str, Any]) -> Iterator[tuple[str, str]]:
    """Yields (field, path) for each absolute path, where a field is such as "data.train"."""
    for name, keys in _PATH_KEYS.items():
        if isinstance(section := sections.get(name), Mapping):
            for key in keys:
                for path in as_list(section.get(key)):
                    if isinstance(path, str) and path.startswith("/"):
                        yield f"{name}.{key}", path
    for name, _, key, options in _with_files(sections):
        if isinstance(path := options[key], str) and path.startswith("/"):
            is_folder = key == "processor" and not path.endswith(".json")
            yield f"data.features.{name}", f"{path}/preprocessor_config.json" if is_folder else path


def _with_files(sections: Mapping[str, Any]) -> Iterator[tuple[str, str, str, Mapping[str, Any]]]:
    """Yields the name, the kind, the key and the options of each feature that names a file."""

    def entries(value: object) -> Mapping[str, Any]:
        return value if isinstance(value, Mapping) else {}

    for name, feature in entries(entries(sections.get("data")).get("features")).items():
        for kind, options in entries(feature).items():
            for key in ("vocabulary", "processor"):
                if key in entries(options):
                    yield name, kind, key, options


def is_path(value: object) -> TypeGuard[str | os.PathLike[str]]:
    return isinstance(value, str | os.PathLike)


def as_list(value: object) -> list[Any]:
    """Applies the job shorthand in which a single value stands for a list of one."""
    if value is None:
        return []
    return list(value) if isinstance(value, list | tuple) else [value]


def _without_json_tabs(text: str) -> str:
    """Replaces the tabs in JSON, which the engine accepts as indentation but PyYAML rejects."""
    with suppress(ValueError):
        json.loads(text)
        return text.replace("\t", " ")
    return text


def _resolved(written: str, folder: AnyPath) -> str:
    """Expands a leading ${VARIABLE}, and makes the path absolute.

    An empty path, or one whose variable is not set, is left for the engine to report.
    """
    variable = _VARIABLE.match(written)
    if not variable:
        return written and _joined(folder, written)
    rest = written[variable.end() :]
    if value := os.environ.get(variable[1]):
        return _joined(Path.cwd(), value + rest)
    return written if variable[2] is None else _joined(folder, variable[2] + rest)


def _joined(folder: AnyPath, path: str) -> str:
    """Resolves `path` against `folder`. A URL is left for the engine to check."""
    # A Path would drop the slash at the end of a variable's value.
    return path if is_url(path) else os.path.join(folder, path)  # noqa: PTH118


class _Reader:
    """Converts YAML nodes to Python values that mean to the engine what the file means.

    PyYAML's own rules would turn a column named `no` into False, and `007` into 7.
    """

    def __init__(self, path: AnyPath) -> None:
        self._path = path
        self._values = 0

    def value(self, node: yaml.Node) -> Any:
        self._values += 1
        if self._values > _MOST_VALUES:
            raise self._error(node, f"the job has more than {_MOST_VALUES:,} values")
        if isinstance(node, yaml.SequenceNode):
            return [self.value(item) for item in node.value]
        if isinstance(node, yaml.ScalarNode):
            return node.value if node.style else self._unquoted(node.value)
        mapping = {}
        for key, item in node.value:
            if not isinstance(key, yaml.ScalarNode):
                raise self._error(key, "expected a name as key")
            if key.value in mapping:
                raise self._error(key, f"the key {key.value!r} is already given")
            mapping[key.value] = self.value(item)
        return mapping

    @staticmethod
    def _unquoted(text: str) -> Any:
        """Parses an unquoted scalar, unless writing the value as JSON would change its text."""
        if text in ("", "~", "null", "Null", "NULL"):
            return None
        with suppress(ValueError):
            if json.dumps(value := json.loads(text)) == text:
                return value
        return text

    def _error(self, node: yaml.Node, cause: str) -> BadInputError:
        return BadInputError(f"{self._path}:{node.start_mark.line + 1}: {cause}")
