"""Where a client connects when it is not told: the environment's server, or the local stack."""

import json
import os
from dataclasses import dataclass, field

from tenure import v1 as pb
from tenure.core.errors import TenureError
from tenure.home import endpoint_file
from tenure.rpc import Tls, check_token

TLS_VARIABLES = ("TENURE_TLS_SERVER_NAME", "TENURE_TLS_CA", "TENURE_TLS_CERT", "TENURE_TLS_KEY")


@dataclass(frozen=True)
class Endpoint:
    address: str
    token: str = field(repr=False)
    tls: Tls | None = None
    is_local: bool = False  # It is the local stack's.


def find_endpoint(
    address: str | None, token: str | None, tls: Tls | None, *, of_sync: bool = False
) -> Endpoint:
    of_its_own = os.environ.get("TENURE_SYNC_ADDRESS") if of_sync else None
    address = address or of_its_own or os.environ.get("TENURE_ADDRESS")
    token = token or os.environ.get("TENURE_TOKEN")
    settings = [os.environ.get(name, "") for name in TLS_VARIABLES]
    if tls is None and (any(settings) or os.environ.get("TENURE_TLS", "0") not in ("", "0")):
        tls = Tls(*settings)
    is_local = not address
    if not address:
        try:
            local = json.loads(endpoint_file().read_text())
        except FileNotFoundError:
            message = (
                "the local stack is not running: start it with `tenure up`, or set TENURE_ADDRESS"
            )
            raise TenureError(pb.ERROR_REASON_SERVICE_UNAVAILABLE, message) from None
        address, token = local["syncAddress" if of_sync else "address"], token or local["token"]
        tls = local["tls"] and Tls(**local["tls"])
    missing = f"{address} needs a token in TENURE_TOKEN; `tenure token` makes one"
    return Endpoint(address, check_token(token or "", missing), tls, is_local)
