"""Times each call, command and tool on a small input and a large one, as medians in ms."""

import asyncio
import itertools
import statistics
import sys
import time

from tenure import v1 as pb
from tenure.store.database import open_database
from tenure.store.exchange import Exchange
from tenure.store.leases import Leases
from tenure.store.sessions import Sessions
from tenure.testing import Call, Reply, ScriptedModel
from tests.benchmarks.common import benchmark, drained, median_ms, multiply
from tests.support.chat import PNG, Chat
from tests.support.deployments import deployments
from tests.support.prose import english

CONFIG = """
    models.windowed = {{ context = 1000000 }}
    [providers.responses]
    protocol = "responses"
    base_url = "{url}"
    [providers.anthropic]
    protocol = "anthropic"
    base_url = "{url}"
    api_key_env = "HOME"
    [agents.default]
    max_steps = 100
"""
LOOK = Reply(english(200), calls=[Call("read", path="notes")])


def compare(title, sizes, small, large):
    print(f"\n| {title} | {sizes[0]} | {sizes[1]} | ratio |\n| --- | ---: | ---: | ---: |")
    for name, ms in small.items():
        print(f"| {name} | {ms:.1f} | {large[name]:.1f} | {large[name] / ms:.1f} |", flush=True)


class Bench:
    def __init__(self, deployment, client, sync, model):
        self.deployment, self.client, self.sync, self.model = deployment, client, sync, model
        self.tenure = deployment.shell(deployment.cluster.home)

    async def session(self, turns, directory=None, **settings):
        """Its context is the last 50 turns, or all of them if it has no window."""
        chat = await Chat.create(
            self.client, self.model, directory or self.deployment.directory, **settings
        )
        for done in range(0, turns, 50):
            if done and settings:
                await self.client.compact(chat.id)
            chat.script(*[LOOK] * (min(turns - done, 50) - 1), "done")
            await chat.run()
            self.model.requests.clear()
        return chat

    async def to_request_ms(self, chat, runs=25):
        times = []
        for _ in range(runs):
            chat.script("ok")
            began = time.monotonic()
            await chat.prompt()
            await asyncio.sleep(0.1)
            await chat.settled()
            times.append(self.model.requests.pop().received_at - began)
        return statistics.median(times) * 1000

    async def resumed(self, *lengths):
        """On the runner that has kept their histories, and on new ones that must read them."""
        settings = {
            "model": "scripted/windowed",
            "compaction": pb.CompactionSettings(keep_tokens=0),
        }
        warm_up, *chats = [await self.session(turns, **settings) for turns in (100, *lengths)]
        kept = {chat: await self.to_request_ms(chat) for chat in chats}
        read = {chat: [] for chat in chats}
        for order in [chats, chats[::-1]] * 5:
            await self.deployment.runner.terminate()
            await self.deployment.runner.start()
            await self.to_request_ms(warm_up, 10)
            for chat in order:
                read[chat].append(await self.to_request_ms(chat, 1))
        return [{"kept": kept[chat], "read": statistics.median(read[chat])} for chat in chats]

    async def on_a_session(self, chat):
        client, models = self.client, itertools.cycle(["scripted/a", "scripted/b"])

        async def hold_and_cancel():
            await client.cancel_input(chat.id, (await chat.prompt(resume=False)).input_id)

        async def fork_and_delete():
            await client.delete_session((await client.fork(chat.id)).id)

        calls = {
            "GetSession": chat.get,
            "ListEvents, all pages": chat.events,
            "ListMessages, all pages": chat.messages,
            "GetContext": chat.context,
            "Watch, to the end": lambda: chat.until(lambda update: update.event.seq == last_seq),
            "ExplainTurn": lambda: client.explain(chat.id),
            "History": lambda: drained(self.sync.history(session_ids=[chat.id])),
            "ForkSession, DeleteSession": fork_and_delete,
            "RevertFiles": lambda: client.revert(chat.id),
            "Shell": lambda: client.shell(chat.id, "true"),
            "SwitchModel": lambda: client.switch_model(chat.id, next(models)),
            "Prompt, CancelInput": hold_and_cancel,
        }
        last_seq = (await chat.get()).last_seq
        return {name: await median_ms(call, 7) for name, call in calls.items()}

    async def commands(self, chat):
        async def timed(*words):
            return await median_ms(lambda: asyncio.to_thread(self.tenure, *words, chat.id), 3)

        names = ["show", "log", "trace", "explain", "sync export"]
        return {f"`tenure {name}`": await timed(*name.split()) for name in names}

    async def database(self):
        client, directory = self.client, self.deployment.directory
        chat = await self.session(0)
        times = {"Prompt, to the request": await self.to_request_ms(chat)}
        times |= await self.on_a_session(await self.session(15))
        async with open_database(self.deployment.cluster.database_url) as database:
            leases, exchange = Leases(database, 30_000), Exchange(database)
            now, _ = await exchange.changed("default", None)
            calls = {
                "CreateSession": lambda: client.create_session(directory),
                "ListSessions, a page": lambda: anext(client.sessions()),
                "scan: ended leases": leases.reap,
                "scan: sessions to place": leases.candidates,
                "scan: subagents": lambda: Sessions(database).with_family_news("here", 1),
                "scan: changes to sync": lambda: exchange.changed("default", now),
            }
            return times | {name: await median_ms(call, 101) for name, call in calls.items()}

    async def step_ms(self, chat, call):
        """From a model's call to its next request."""
        chat.script(*[Reply(calls=[call(number)]) for number in range(8)], "done")
        await chat.run()
        times = [request.received_at for request in chat.requests[-9:]]
        self.model.requests.clear()
        assert not any(ended.result.error for ended in await chat.events("tool_ended"))
        return statistics.median(b - a for a, b in itertools.pairwise(times)) * 1000

    async def tools(self, size):
        (directory := self.deployment.directory / f"size-{size}").mkdir()
        for number in range(size):
            (directory / f"{number % 50}").mkdir(exist_ok=True)
            (directory / f"{number % 50}/{number}.py").write_text(english(4000, seed=number % 100))
        (directory / "notes").write_text(english(500))
        (directory / "large").write_text(english(size * 1000) + "\nmark 0\n")
        (directory / "a.png").write_bytes(PNG + bytes(size * 100))
        calls = {
            "`read`, the end of a file": lambda _: Call("read", path="large", offset=2, limit=5),
            "`read`, an image": lambda _: Call("read", path="a.png"),
            "`edit`": lambda n: Call("edit", path="large", old=f"mark {n}", new=f"mark {n + 1}"),
            "`bash`, which changes nothing": lambda _: Call("bash", command="true"),
            "`bash`, which changes a file": lambda _: Call("bash", command="echo >> notes"),
            "`glob`": lambda _: Call("glob", pattern="7.py"),
            "`grep`": lambda _: Call("grep", pattern=r"need\w+le"),
            "`task`": lambda _: Call("task", agent="default", prompt="go"),
        }
        times = {
            name: await self.step_ms(await self.session(0, directory), call)
            for name, call in calls.items()
        }
        long = await self.session(size // 10, model="scripted/windowed")
        return times | {
            "`recall`": await self.step_ms(long, lambda _: Call("recall", query="needle"))
        }

    async def protocols(self, turns):
        chat, times = await self.session(turns), {}
        for name in ("scripted", "responses", "anthropic"):
            await self.client.switch_model(chat.id, f"{name}/model")
            times[
                f"{name.replace('scripted', 'chat')}: Prompt, to the request"
            ] = await self.to_request_ms(chat)
        return times


async def main(postgres, folder):
    wanted = sys.argv[1:] or ["resume", "session", "tools", "database"]
    with ScriptedModel(lambda _: "ok") as model:
        config = model.config() + CONFIG.format(url=model.url)
        with deployments(postgres, folder, config, "here", compactors=1) as [here]:
            (here.directory / "notes").write_text(english(500))
            async with here.client() as client, here.sync() as sync:
                bench = Bench(here, client, sync, model)
                if "resume" in wanted:
                    times = await bench.resumed(100, 10_000)
                    compare("Prompt, to the request; 50 turns are live", (100, 10_000), *times)
                if "session" in wanted:
                    times = []
                    for turns in (100, 1000):
                        chat = await bench.session(turns)
                        times.append(await bench.commands(chat) | await bench.on_a_session(chat))
                        times[-1] |= await bench.protocols(turns)
                    compare("turns, all live", (100, 1000), *times)
                if "tools" in wanted:
                    times = [await bench.tools(size) for size in (1000, 10_000)]
                    compare("files; kB in one; tenths of turns", (1000, 10_000), *times)
                if "database" in wanted:
                    for _ in range(100):
                        await client.create_session(here.directory)
                    small = await bench.database()
                    multiply(
                        here.cluster.database_url, await (await bench.session(15)).get(), 100_000
                    )
                    [(events,)] = here.cluster.sql("select count(*) from session_event")
                    compare("events", ("few", events), small, await bench.database())


if __name__ == "__main__":
    benchmark(main)
