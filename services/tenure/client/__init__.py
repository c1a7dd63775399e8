"""The async Python client.

async with Client() as tenure:
    session = await tenure.create_session(".")
    async for update in tenure.run(session.id, "fix the failing test"):
        print(update.delta.text, end="")
"""

from tenure.client.client import Client
from tenure.client.sync import SyncClient
from tenure.client.tools import Tool, tool
from tenure.core.errors import TenureError
from tenure.rpc import Tls

__all__ = ["Client", "SyncClient", "TenureError", "Tls", "Tool", "tool"]
