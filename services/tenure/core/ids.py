"""Names of sessions, inputs, messages, calls, executions and runners."""

import re
import secrets

from tenure.core.errors import bad_request

# Safe as it stands in an HTTP header, a text column and a terminal.
NAME = re.compile(r"[A-Za-z0-9_.:-]{1,128}")
SHA256 = re.compile(r"[0-9a-f]{64}")
ABSOLUTE_PATH = re.compile(r"/[^\0]{0,4095}")
# What every protocol takes.
TOOL_NAME = re.compile(r"[A-Za-z0-9_-]{1,64}")


def new_id(kind: str) -> str:
    return f"{kind}_{secrets.token_hex(10)}"


def check_name(field: str, name: str) -> str:
    if not NAME.fullmatch(name):
        raise bad_request(
            f"{field} must be 1 to 128 letters, digits and _ . : - but is {name[:140]!r}"
        )
    return name
