"""Free ports on loopback."""

import random
import socket
from contextlib import suppress
from pathlib import Path

# Below those that the system gives to outgoing connections. One of those could be taken while
# its service restarts, even by a client that is trying to reach it.
PORTS = range(10_000, 32_768)


def free_addresses(count: int) -> list[str]:
    addresses: list[str] = []
    for port in random.SystemRandom().sample(PORTS, 1000):
        with suppress(OSError), socket.create_server(("127.0.0.1", port)):
            addresses.append(f"127.0.0.1:{port}")
        if len(addresses) == count:
            return addresses
    raise OSError("there is no free port on 127.0.0.1")


def lasting_address(record: Path) -> str:
    """The same as last time, if that is still free, so that peers' configs go on working."""
    with suppress(OSError, ValueError):
        host, port = record.read_text().split(":")
        with socket.create_server((host, int(port))):
            return f"{host}:{port}"
    record.write_text(address := free_addresses(1)[0])
    return address
