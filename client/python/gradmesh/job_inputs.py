"""Decides which of a job's input files `Client.submit` has to upload."""

import glob
import json
import os
import re
from collections.abc import Callable, Iterator, Mapping
from itertools import chain
from pathlib import Path
from typing import Any

from gradmesh.errors import BadInputError, ClusterError
from gradmesh.executable import find_program
from gradmesh.job_file import paths_in
from gradmesh.media import has_media_name, has_table_name, is_media_file, media_columns
from gradmesh.paths import is_url
from gradmesh.staging.files import files_named_in
from gradmesh.staging.rows_file import texts_in
from gradmesh.upload_packs import Pack, packed
from gradmesh.v1.coordinator_pb2 import ClusterInfo
from gradmesh.weights import INDEX, WHOLE

# The engine looks for a trained model's other files beside a file with one of these names.
_MODELS_WEIGHTS = re.compile(r"model(-\d{5,}-of-\d{5,})?\.safetensors|" + re.escape(INDEX))


def readable_folders(cluster: ClusterInfo) -> list[Path]:
    """Returns the folders that the cluster can read at the same paths as this host."""
    if cluster.reads_anywhere and _sees_storage(cluster):
        return [Path("/")]
    return [Path(folder) for folder in (*cluster.roots, cluster.storage) if folder.startswith("/")]


def local_inputs(
    sections: Mapping[str, Any], is_wanted: Callable[[Path], bool], resumes: bool = False
) -> dict[str, Path | Pack]:
    """Expands the job's paths that `is_wanted` accepts into the local files that they stand for.

    The result maps the path at which the job will look for each file to the file on this host.
    Paths that do not exist here are omitted, since they may exist on the cluster. So is an
    incomplete base model of a job that resumes, for which the checkpoint stands in. The data of a
    job with images or sounds is packed, with the files that its tables name.
    """
    data = sections.get("data")
    features = data.get("features") if isinstance(data, Mapping) else None
    columns = media_columns(features) if isinstance(features, Mapping) else {}
    alone: list[Path] = []
    rows: dict[str, list[Path]] = {}
    for field, path in paths_in(sections):
        if not is_wanted(_normal(path)) or (resumes and _is_lost_base(field, Path(path))):
            continue
        files = _files_of(field, Path(path), bool(columns))
        if columns and files and field in ("data.train", "data.eval"):
            rows[path] = files
            # The coordinator does not look into packs, so one file shows it that the path is there.
            files = files[:1]
        alone += files
    named = [Path(path) for path in _named_files(sections["data"], columns, rows)] if rows else []
    in_packs = [*chain(*rows.values()), *(path for path in named if is_wanted(_normal(path)))]
    # The cluster cannot see this host's symbolic links, so it resolves ".." lexically. The keys do
    # the same, while the values are read through the links.
    uploads = {os.path.normpath(file): file for file in alone}
    others = {os.path.normpath(file): file for file in in_packs}
    return {**uploads, **packed({key: others[key] for key in others.keys() - uploads.keys()})}


def _normal(path: str | Path) -> Path:
    return Path(os.path.normpath(path))


def _named_files(
    data: Mapping[str, Any], columns: Mapping[str, str], rows: Mapping[str, list[Path]]
) -> list[str]:
    """Returns the images and sounds that the tables among the job's data files name.

    `rows` has the files of each path in `data.train` and `data.eval` that is to be uploaded.
    """
    named: set[str] = set()
    tables = []
    for path, files in rows.items():
        if path.endswith(".arrow"):
            named |= set(filter(is_media_file, texts_in(files[0], columns)))
        elif any(map(has_table_name, files)) or not any(map(has_media_name, files)):
            tables.append(path)
    if not tables:
        return sorted(named)
    options = {k: v for k, v in data.items() if k not in ("eval", "eval_fraction", "eval_key")}
    try:
        find_program(None)
    except ClusterError as error:
        # A folder brings its images along, and Parquet usually holds their bytes.
        for path in tables:
            if not any(has_media_name(file) or file.suffix == ".parquet" for file in rows[path]):
                raise ClusterError(
                    f"the gradmesh program is needed to find the files that {path} names, but "
                    f"{error}. A table in memory, such as a DataFrame, needs no program"
                ) from None
        return sorted(named)
    return sorted(named.union(files_named_in(options | {"train": tables}, columns)))


def _sees_storage(cluster: ClusterInfo) -> bool:
    """Returns whether this host mounts the cluster's storage at the same path."""
    if is_url(cluster.storage):
        return False
    try:
        return Path(cluster.storage, "storage.id").read_text().strip() == cluster.storage_id
    except (OSError, UnicodeDecodeError):
        return False


def _files_of(field: str, path: Path, has_media: bool = False) -> list[Path]:
    """Lists the files for one path, with a pattern's matches and a checkpoint's shards."""
    if field == "model.weights" and os.path.isdir(path):  # noqa: PTH112
        return _weights_in(path) + _encoding_in(path)
    if field == "model.weights" and _MODELS_WEIGHTS.fullmatch(path.name) and _is_file(path):
        shards = _shards(path) if path.name == INDEX else ()
        return [path, *shards, *_encoding_in(path.parent)]
    if _is_file(path):
        is_index = field == "model.weights" and path.name.endswith(".json")
        return [path, *_shards(path)] if is_index else [path]
    if field.startswith("data."):
        if os.path.isdir(path):  # noqa: PTH112
            return list(_data_files(path, has_media))
        matches = [] if os.path.lexists(path) else sorted(glob.glob(str(path)))  # noqa: PTH207
        return [file for match in matches for file in _data_files(Path(match), has_media)]
    return []


def _data_files(path: Path, has_media: bool) -> Iterator[Path]:
    """Yields a file, or those in a folder and its subfolders, except for names like _SUCCESS.

    In a job with images or sounds, names like a camera's _DSC0001.JPG count.
    """
    if _is_file(path):
        yield path
    elif os.path.isdir(path):  # noqa: PTH112
        try:
            entries = sorted(path.iterdir())
        except OSError as error:
            raise BadInputError(f"cannot list {path}: {error.strerror}") from None
        for entry in entries:
            hidden = "." if has_media and has_media_name(entry) else (".", "_")
            if not entry.name.startswith(hidden):
                yield from _data_files(entry, has_media)
    else:
        raise BadInputError(
            f"cannot read {path}: it is not a file or a folder that you can open, and may be a "
            "broken link"
        )


def _is_lost_base(field: str, path: Path) -> bool:
    """Returns whether a path is that of weights of which some files have been deleted."""
    try:
        return field == "model.weights" and not all(map(_is_file, _files_of(field, path)))
    except BadInputError:
        return True


def _is_file(path: str | Path) -> bool:
    # Path.is_file would raise for a folder that only the cluster's user may enter.
    return os.path.isfile(path)  # noqa: PTH113


def _weights_in(folder: Path) -> list[Path]:
    if _is_file(whole := folder / WHOLE):
        return [whole]
    if _is_file(index := folder / INDEX):
        return [index, *_shards(index)]
    raise BadInputError(
        f"model.weights: {folder} has neither {whole.name} nor {index.name}; pickled weights are "
        "never read, so save them as safetensors"
    )


def _encoding_in(folder: Path) -> list[Path]:
    """Returns the files with a trained gradmesh model's vocabularies and feature statistics."""
    files = [folder / "model.json", folder / "vocabularies.json"]
    return [*files, folder / "program.gmp"] if all(map(_is_file, files)) else []


def _shards(index: Path) -> Iterator[Path]:
    """Yields the files that a safetensors index names."""
    try:
        names = json.loads(index.read_bytes())["weight_map"].items()
    except OSError as error:
        raise BadInputError(f"model.weights: cannot read {index}: {error.strerror}") from None
    except (ValueError, LookupError, TypeError, AttributeError, RecursionError):
        raise BadInputError(
            f'model.weights: {index}: an index of weights is a JSON object with a "weight_map"'
        ) from None
    for tensor, name in names:
        # An untrusted index must not be able to make the client upload arbitrary files.
        if not isinstance(name, str) or not name or "/" in name or "\0" in name:
            raise BadInputError(
                f"model.weights: {index}: {tensor!r} must name a file beside the index"
            )
        yield index.parent / name
