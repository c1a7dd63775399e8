"""The `tenure` command, with a timer on its event loop that notes each stall in a file.

A line has a stall's end, its length, and the processor time that the loop's thread used in it. On a
busy machine the length includes waiting for a core, and the last figure does not.
"""

import asyncio
import os
import time

import uvloop

from tenure.cli.main import main

TICK_S = 0.005
NOTED_S = 0.01


async def note_stalls(file):
    while True:
        began, used = time.monotonic(), time.thread_time()
        await asyncio.sleep(TICK_S)
        if (stall_s := time.monotonic() - began - TICK_S) > NOTED_S:
            print(time.monotonic(), stall_s, time.thread_time() - used, file=file)


def run_probed(service, run=uvloop.run):
    async def probed():
        with open(os.environ["STALLS_FILE"], "w", buffering=1) as file:
            timer = asyncio.create_task(note_stalls(file))
            await service
            timer.cancel()

    run(probed())


if __name__ == "__main__":
    uvloop.run = run_probed
    main()
