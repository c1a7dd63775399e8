"""Tenure as a benchmark's driver: the public client, and services with default settings."""

import asyncio
import gc
import json
import os
import subprocess
import sys
from contextlib import ExitStack, contextmanager
from importlib.metadata import version
from pathlib import Path

import uvloop

from tenure.client import Client

TENURE = [sys.executable, "-m", "tenure"]


@contextmanager
def service(*arguments):
    with subprocess.Popen([*TENURE, "serve", *arguments], stdout=subprocess.PIPE) as process:
        try:
            yield json.loads(process.stdout.readline())["address"]
        finally:
            process.terminate()


async def drive(job, address, token):
    async def run_session(session_id, prompt):
        await client.create_session(job["work_dir"], session_id=session_id)
        return sum([len(update.delta.text) async for update in client.run(session_id, prompt)])

    async with Client(address, token) as client:
        await run_session("warmup", job["warmup"])
        gc.collect()
        gc.freeze()
        print("READY", f"tenure=={version('tenure')}", flush=True)
        if await asyncio.to_thread(sys.stdin.readline):
            runs = [run_session(f"s{i}", prompt) for i, prompt in enumerate(job["prompts"])]
            print("DONE", sum(await asyncio.gather(*runs)), flush=True)
            await asyncio.to_thread(sys.stdin.read)


def main():
    job = json.loads(Path(sys.argv[-1]).read_text())
    os.environ.update(TENURE_HOME=job["state_dir"], TENURE_DATABASE_URL=job["database_url"])
    config = f'model = "bench/bench"\n[providers.bench]\nbase_url = "{job["model_url"]}"\n'
    Path(job["state_dir"], "config.toml").write_text(config)
    token = subprocess.check_output([*TENURE, "token"], text=True).strip()
    with ExitStack() as stack:
        ownership = stack.enter_context(service("ownership", "--ownership=127.0.0.1:0"))
        options = ["--listen=127.0.0.1:0", f"--ownership={ownership}", f"--root={job['work_dir']}"]
        runner = stack.enter_context(service("runner", *options))
        uvloop.run(drive(job, runner, token))


if __name__ == "__main__":
    main()
