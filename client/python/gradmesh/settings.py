"""Resolves the coordinator's address and the credentials that `Client` connects with."""

import os
import re
import tomllib
from dataclasses import dataclass, field
from pathlib import Path

from gradmesh.errors import BadInputError

type PathLike = str | os.PathLike[str]

_DEFAULT_ADDRESS = "127.0.0.1:7470"
_KEYS = ("coordinator", "ca", "token-file")


@dataclass(frozen=True)
class Settings:
    address: str
    # The CA's certificate is in PEM format. None turns TLS off.
    ca: bytes | None = field(repr=False)
    token: str | None = field(repr=False)


def find_settings(
    address: str | None = None,
    ca: PathLike | None = None,
    token: str | None = None,
    config: PathLike | None = None,
) -> Settings:
    """Takes each setting from its argument, else from the environment, else from client.toml."""
    file = _read_config(config or os.environ.get("GRADMESH_CONFIG") or _default_config())
    address = address or os.environ.get("GRADMESH_COORDINATOR") or file.get("coordinator")
    ca = ca or os.environ.get("GRADMESH_CA") or file.get("ca")
    token = token or os.environ.get("GRADMESH_TOKEN")
    if token:
        token = _checked(token, "the token")
    elif path := file.get("token-file"):
        token = _checked(_read(path, "token").decode(errors="replace"), f"the token in {path}")
    if token and not ca:
        raise BadInputError(
            "a token is sent only over TLS; name the cluster's ca.pem in the argument ca, in "
            "GRADMESH_CA or in client.toml"
        )
    return Settings(address or _DEFAULT_ADDRESS, _read_ca(ca) if ca else None, token or None)


def _default_config() -> Path | None:
    path = Path(
        os.environ.get("XDG_CONFIG_HOME") or Path.home() / ".config", "gradmesh/client.toml"
    )
    return path if path.exists() else None


def _read_config(path: PathLike | None) -> dict[str, str]:
    """Parses client.toml. Paths in it are resolved against its folder."""
    if path is None:
        return {}
    try:
        entries = tomllib.loads(_read(path, "config file").decode())
    except (tomllib.TOMLDecodeError, UnicodeDecodeError) as error:
        raise BadInputError(f"{path}: this is not valid TOML: {error}") from None
    for key, value in entries.items():
        if key not in _KEYS:
            raise BadInputError(f"{path}: unknown key {key!r}; the keys are {', '.join(_KEYS)}")
        if not isinstance(value, str):
            raise BadInputError(f"{path}: {key} must be text in quotes")
    return {
        key: value if key == "coordinator" else str(Path(path).parent / value)
        for key, value in entries.items()
        if value
    }


def _checked(token: str, what: str) -> str:
    # gRPC would reject other characters too, but would leak the token in its error message.
    if not re.fullmatch(r"[!-~]+", token := token.strip()):
        raise BadInputError(f"{what} must be one word of printable ASCII")
    return token


def _read_ca(path: PathLike) -> bytes:
    # Given an empty file, gRPC would trust the public authorities instead.
    if b"-----BEGIN CERTIFICATE-----" not in (pem := _read(path, "CA")):
        raise BadInputError(f"{path}: this is not a certificate in PEM format")
    return pem


def _read(path: PathLike, what: str) -> bytes:
    try:
        return Path(path).read_bytes()
    except OSError as error:
        raise BadInputError(f"cannot read the {what} {path}: {error.strerror}") from None
