"""Where a client connects when it is not told: the environment's server, or the local stack."""

import json
import os
from dataclasses import dataclass, field

from tenure import v1 as pb
from tenure.core.errors import TenureError
from tenure.home import endpoint_file


@dataclass(frozen=True)
class Endpoint:
    address: str
    token: str = field(repr=False)


def find_endpoint(address: str | None = None, token: str | None = None) -> Endpoint:
    address = address or os.environ.get("TENURE_ADDRESS")
    token = token or os.environ.get("TENURE_TOKEN")
    if not address:
        try:
            local = Endpoint(**json.loads(endpoint_file().read_text()))
        except FileNotFoundError:
            message = (
                "the local stack is not running: start it with `tenure up`, or set TENURE_ADDRESS"
            )
            raise TenureError(pb.ERROR_REASON_SERVICE_UNAVAILABLE, message) from None
        address, token = local.address, token or local.token
    token = (token or "").strip()
    if not (token and token.isascii() and token.isprintable()):
        message = f"{address} needs a token in TENURE_TOKEN; `tenure token` makes one"
        raise TenureError(pb.ERROR_REASON_TOKEN_INVALID, message)
    return Endpoint(address, token)
