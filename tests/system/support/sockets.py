"""Lists the network sockets on which processes listen, in whichever namespace they are."""

import re
from contextlib import suppress
from ipaddress import ip_address
from pathlib import Path

# In the kernel's tables, these states mean a TCP socket that listens and a UDP one with no peer.
OPEN_TO_ANYONE = {"tcp": "0A", "tcp6": "0A", "udp": "07", "udp6": "07"}


def listeners(pids):
    """Returns a (program, address) for each socket on which one of the processes listens."""
    found = set()
    for folder in (Path(f"/proc/{pid}") for pid in pids):
        program = (folder / "comm").read_text().strip()
        files = set()
        for link in (folder / "fd").iterdir():
            with suppress(FileNotFoundError):
                files.add(link.readlink().name)
        for name, wanted in OPEN_TO_ANYONE.items():
            table = folder / "net" / name
            lines = table.read_text().splitlines()[1:] if table.exists() else []
            for _, local, _, state, *rest in map(str.split, lines):
                if state == wanted and f"socket:[{rest[5]}]" in files:
                    found.add((program, address_of(local)))
    return found


def address_of(field):
    words = re.findall("." * 8, field.partition(":")[0])
    address = ip_address(b"".join(bytes.fromhex(word)[::-1] for word in words))
    return getattr(address, "ipv4_mapped", None) or address
