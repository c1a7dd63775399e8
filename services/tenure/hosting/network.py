"""Where a service may listen and dial, and under which protection."""

import ipaddress
import socket
from contextlib import suppress

import grpc

from tenure import v1 as pb
from tenure.core.errors import TenureError
from tenure.home import home
from tenure.hosting.config import Config, DialledTls, TlsConfig
from tenure.rpc import Tls, read_pem

EVERYWHERE = ("0.0.0.0", "[::]")


def is_loopback(address: str) -> bool:
    host = _host_of(address)
    with suppress(ValueError):
        return host == "localhost" or ipaddress.ip_address(host.strip("[]")).is_loopback
    return False


def bind(server: grpc.aio.Server, address: str, config: Config) -> str:
    """Return the address, with the port that was chosen if it had none."""
    if not (is_loopback(address) or config.tls or config.mesh):
        raise _bad(
            f"cannot listen on {address}: off loopback, config.toml needs [tls], "
            "or `mesh = true` if a mesh encrypts the traffic"
        )
    return bind_with(server, address, config.tls)


def bind_with(server: grpc.aio.Server, address: str, tls: TlsConfig | None) -> str:
    host = _host_of(address)
    try:
        if tls:
            pair = read_pem(_at_home(tls.key_file)), read_pem(_at_home(tls.cert_file))
            authority = read_pem(_at_home(tls.ca_file)) if tls.mutual else None
            credentials = grpc.ssl_server_credentials([pair], authority, tls.mutual)
            return f"{host}:{server.add_secure_port(address, credentials)}"
        return f"{host}:{server.add_insecure_port(address)}"
    except RuntimeError:
        keys = ", or is the key not the certificate's" if tls else ""
        raise _bad(f"cannot listen on {address}; is it in use{keys}?") from None


def reachable(address: str, advertised_host: str) -> str:
    """Where other processes find a listener."""
    if ":" in advertised_host.rpartition("]")[2]:
        raise _bad(f"--advertise {advertised_host}: give a host with no port, or [an IPv6 one]")
    host, _, port = address.rpartition(":")
    return f"{advertised_host or (socket.getfqdn() if host in EVERYWHERE else host)}:{port}"


def dialling(tls: DialledTls | None) -> Tls | None:
    if tls is None:
        return None
    files = (tls.ca_file, tls.cert_file, tls.key_file)
    return Tls(tls.server_name, *(name and _at_home(name) for name in files))


def _host_of(address: str) -> str:
    host, _, port = address.rpartition(":")
    if not (host and port.isdecimal() and int(port) < 2**16):
        raise _bad(f"cannot listen on {address}: give a host and a port, like 127.0.0.1:7441")
    return host


def _at_home(name: str) -> str:
    return str(home() / name)


def _bad(message: str) -> TenureError:
    return TenureError(pb.ERROR_REASON_BAD_CONFIG, message)
