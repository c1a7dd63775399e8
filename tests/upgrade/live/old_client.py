"""Run by the last release's Python: works on a session, a round for each line that it is given.

It prints the id of each prompt once that prompt has been answered.
"""

import asyncio
import sys

from tenure import v1 as pb
from tenure.client import Client


async def main(address, token, session_id):
    async with Client(address, token) as client:
        while text := await asyncio.to_thread(sys.stdin.readline):
            receipt = await client.prompt(session_id, text.strip())
            while (session := await client.wait(session_id)).status == pb.STATUS_WAITING:
                await client.approve(session_id, session.approvals[0].id)
            assert session.status == pb.STATUS_IDLE, session
            print(receipt.input_id, flush=True)


asyncio.run(main(*sys.argv[1:]))
