"""Downloads the examples' data sets into $GRADMESH_DATA, or else examples/data."""

import argparse
import hashlib
import os
import sys
import urllib.request
from dataclasses import dataclass
from http.client import HTTPException
from pathlib import Path

GITHUB = "https://raw.githubusercontent.com"
TIMEOUT_SECONDS = 60


@dataclass(frozen=True)
class Part:
    """One file of a data set, made of a range of the lines of a download."""

    name: str
    lines: slice
    sha256: str
    # The suffix is appended to the data set's URL, if the data set has several downloads.
    suffix: str = ""

    def matches(self, content: bytes) -> bool:
        return hashlib.sha256(content).hexdigest() == self.sha256


@dataclass(frozen=True)
class DataSet:
    url: str
    parts: list[Part]


DATA_SETS = {
    "movietweetings": DataSet(
        f"{GITHUB}/RodolfoViana/MovieTweetings/004a80f1b271e900eea5a5e4b8b7ac6111db8095"
        "/snapshots/100K/ratings.dat",
        [
            Part(
                "ratings.dat",
                slice(None),
                "c0dd868c2632d10002ebc928ddc5345f33adeaa59eca52c2941c26a2c5e36fd6",
            )
        ],
    ),
    "a9a": DataSet(
        f"{GITHUB}/SofianeTanji/snacks/352cf02bacc00b5926fe6e25acb3d01620060479/a9a",
        [
            Part(
                "train.libsvm",
                slice(32_561),
                "f5d5ffd8d865ff41328e7ee043e4b020816914ff6843ff15b98905ddbedce906",
            ),
            Part(
                "test.libsvm",
                slice(32_561, None),
                "1f448a153f0320399a7e40836eb207655b0bde0f21fc941cc472193daa9f5de9",
            ),
        ],
    ),
    "banking77": DataSet(
        f"{GITHUB}/PolyAI-LDN/task-specific-datasets/57ec275d8078af65b7731c2a98be812d844a6d6b"
        "/banking_data",
        [
            Part(
                "train.csv",
                slice(None),
                "b06e26ac675513959a63135f11b94ea7786ed02da65db93a5650d8838cbc664b",
                suffix="/train.csv",
            ),
            Part(
                "test.csv",
                slice(None),
                "d12d6e3bc4c3103966ae786dc435913c0c563dfa328f5a3646d0e62cfeeb474d",
                suffix="/test.csv",
            ),
        ],
    ),
    "cmudict": DataSet(
        f"{GITHUB}/cmusphinx/cmudict/0f8072f814306c5ee4fbf992ed853601b12c01f9/cmudict.dict",
        [
            Part(
                "cmudict.dict",
                slice(None),
                "81917843c7f44ce2b094ac63873c2c7a4cf802040792c455ba3ca406891c3d22",
            )
        ],
    ),
}


def fetch(data_set: DataSet, folder: Path) -> None:
    """Downloads unless all parts are there and intact. Writes nothing that fails its checksum."""
    paths = [(part, folder / part.name) for part in data_set.parts]
    if all(path.exists() and part.matches(path.read_bytes()) for part, path in paths):
        return
    lines = {}
    for suffix in {part.suffix for part in data_set.parts}:
        with urllib.request.urlopen(data_set.url + suffix, timeout=TIMEOUT_SECONDS) as response:
            lines[suffix] = response.read().splitlines(keepends=True)
    contents = {path: b"".join(lines[part.suffix][part.lines]) for part, path in paths}
    for part, path in paths:
        if not part.matches(contents[path]):
            raise ValueError(f"{part.name} does not have the SHA-256 checksum {part.sha256}")
    folder.mkdir(parents=True, exist_ok=True)
    for path, content in contents.items():
        partial = path.with_name(f".{path.name}.{os.getpid()}")
        partial.write_bytes(content)
        partial.replace(path)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="+", choices=DATA_SETS)
    root = Path(os.environ.get("GRADMESH_DATA") or Path(__file__).resolve().parent / "data")
    for name in parser.parse_args().names:
        try:
            fetch(DATA_SETS[name], root / name)
        except (OSError, HTTPException, ValueError) as error:
            sys.exit(f"cannot get {name} from {DATA_SETS[name].url}: {error}")
        print(f"{name} is in {root / name}")


if __name__ == "__main__":
    main()
