"""Finds the Unix user who would get a call to a coordinator on this host.

Without TLS, nothing else tells the coordinator from another user's program at its address.
"""

import os
import re
import sys
from collections.abc import Iterator
from ipaddress import IPv4Address, IPv6Address, ip_address
from pathlib import Path

from gradmesh.errors import AccessError
from gradmesh.settings import Settings

_VARIABLE = "GRADMESH_COORDINATOR_USER"
_LOOPBACK = re.compile(r"(127(?:\.\d{1,3}){3}|localhost|\[::1\]):(\d+)")
_TABLES = (Path("/proc/net/tcp"), Path("/proc/net/tcp6"))
_LISTENING = "0A"


def may_call(settings: Settings) -> bool:
    """Returns False if the address is on this host, has no TLS, and nothing listens there.

    A call must then wait, since any user could take the address before the call connects.

    Raises:
        AccessError: The address belongs to a user other than this one, root, or the one in
            GRADMESH_COORDINATOR_USER.
    """
    expected = os.environ.get(_VARIABLE)
    if settings.ca is not None or expected == "any":
        return True
    if settings.address.startswith("unix:"):
        try:
            owners = {Path(settings.address.removeprefix("unix:")).stat().st_uid}
        except OSError:
            return False
    elif (local := _LOOPBACK.fullmatch(settings.address)) and _TABLES[0].exists():
        sockets = set(_sockets_at(local[1], int(local[2])))
        if not any(state == _LISTENING for state, _ in sockets):
            return False
        owners = {owner for _, owner in sockets}
    else:
        return True
    for owner in owners - {os.geteuid(), 0}:
        if str(owner) != expected:
            raise AccessError(
                f"the program at {settings.address} belongs to another Unix user, with the uid "
                f"{owner}. If that is your coordinator, give its CA in the argument ca, or if it "
                f"has no TLS, set {_VARIABLE}={owner}"
            )
    return True


def _sockets_at(host: str, port: int) -> Iterator[tuple[str, int]]:
    """Yields the state and the owner of each listener at an address, and of its connections."""
    hosts = {"127.0.0.1", "::1"} if host == "localhost" else {host.strip("[]")}
    ending = f":{port:04X}"
    for table in filter(Path.exists, _TABLES):
        for line in table.read_text().splitlines()[1:]:
            _, local, _, state, _, _, _, owner, _, inode, *_ = line.split()
            # A socket that no process has open has no inode.
            if not local.endswith(ending) or inode == "0":
                continue
            address = _parsed(local.removesuffix(ending))
            if address.is_unspecified or str(address) in hosts:
                yield state, int(owner)


def _parsed(field: str) -> IPv4Address | IPv6Address:
    """Reads an address that the kernel has written as 32-bit words in this host's byte order."""
    words = (int(word, 16).to_bytes(4, sys.byteorder) for word in re.findall(".{8}", field))
    address = ip_address(b"".join(words))
    return (address.ipv4_mapped or address) if isinstance(address, IPv6Address) else address
