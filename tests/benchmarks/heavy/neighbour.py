"""The small session, with its client and its model, in a process that the heavy work cannot slow.

It prints its model's address and waits for a line with a runner's address and a token. Then it runs
short sessions until its input ends, and prints each gap as the time of its end and its length.
"""

import asyncio
import sys
import time
from pathlib import Path

from tenure import v1 as pb
from tenure.client import Client
from tenure.testing import Call, Gate, Reply, ScriptedModel

STEPS = 20
ANSWER_S = 0.02


class Clock(Gate):
    """A gap runs from the end of an answer to the next request, which may be a new session's."""

    since = time.monotonic()

    async def pass_through(self):
        self.since = time.monotonic()


async def main(directory):
    clock = Clock()

    def answer(request):
        print(request.received_at, request.received_at - clock.since, flush=True)
        model.requests.clear()
        step = len(request.texts("tool"))
        calls = [Call("read", path=f"note{step}")] if step < STEPS else []
        return Reply("A step.", ANSWER_S, clock, calls=calls)

    for step in range(STEPS):
        (directory / f"note{step}").write_text(f"Note {step}.\n" * 200)
    with ScriptedModel(answer) as model:
        print(model.url, flush=True)
        address, token = (await asyncio.to_thread(sys.stdin.readline)).split()
        ended = asyncio.ensure_future(asyncio.to_thread(sys.stdin.read))
        async with Client(address, token) as client:
            while not ended.done():
                session = await client.create_session(directory, model="neighbour/model")
                await client.prompt(session.id, "go")
                session = await client.wait(session.id)
                assert session.status == pb.STATUS_IDLE, session


if __name__ == "__main__":
    asyncio.run(main(Path(sys.argv[1])))
