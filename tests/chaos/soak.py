"""One run of the soak."""

import asyncio
import random
from collections import Counter
from contextlib import AsyncExitStack, suppress
from dataclasses import dataclass
from urllib.parse import urlsplit

from tenure.store.schema import routines
from tenure.testing import ScriptedModel
from tests.chaos.faults import Faults
from tests.chaos.users import User, subagent
from tests.support.chat import Chat
from tests.support.cluster import Cluster, Postgres
from tests.support.promises import broken_promises
from tests.support.proxy import Proxy, through
from tests.support.waiting import eventually

LEASE_S = 4
WINDOW = 4000
CALM_S = 120


@dataclass
class Report:
    faults: Counter
    events: dict
    violations: list


async def soak(folder, *, seed, faults, sessions=200, fence=True, cluster_class=Cluster):
    async with AsyncExitStack() as stack:
        postgres = stack.enter_context(Postgres(folder / "postgres"))
        model = stack.enter_context(ScriptedModel(subagent))
        config = f"{model.config()}[ownership]\nlease_ms = {LEASE_S * 1000}\n"
        config += f"[providers.scripted.models.model]\ncontext = {WINDOW}\n"
        model.windows["model"] = WINDOW
        cluster = stack.enter_context(
            cluster_class(folder, postgres.new_database(), config, replicas=2, compactors=1)
        )
        if not fence:
            cluster.sql(append_without_fence())
        links = await _start_runners(stack, cluster, postgres)

        clients = []
        for first in range(3):  # Each turns to another runner first.
            order = cluster.runners[first:] + cluster.runners[:first]
            clients.append(await stack.enter_async_context(cluster.client(*order, patience_s=120)))
        users = []
        for number in range(sessions):
            (directory := folder / str(number)).mkdir()
            chat = await Chat.create(clients[number % 3], model, directory)
            users.append(User(chat, directory, seed * sessions + number + 1))

        calm = asyncio.Event()
        watching = [asyncio.create_task(user.watch()) for user in users]
        working = [asyncio.create_task(user.work(calm, think_s=sessions / 20)) for user in users]
        chaos = Faults(cluster, postgres, links, random.Random(seed), LEASE_S)
        await chaos.inflict(faults)
        calm.set()
        await asyncio.wait(working, timeout=CALM_S if fence else 10)

        violations = [f"an invalid request: {rule}" for rule in model.broken_rules]
        for user, work, watch in zip(users, working, watching, strict=True):
            violations += await _check(cluster, model, user, work, watch)
        if "Traceback" in cluster.logs():
            violations.append(f"a service logged a traceback, in {folder}")
        events = dict(cluster.sql("select type, count(*) from session_event group by type"))
        [(events["recoveries"],)] = cluster.sql(
            "select count(*) from session_input where starts_with(id, 'continue_')"
        )
        violations += await _check_subagents(cluster, events) if fence else []
        return Report(chaos.done, events, violations)


async def _check_subagents(cluster, events):
    """Each `task` call has one child, and none is left at work."""
    query = "select count(*), count(*) filter (where status = 'busy' or family_news) from session"
    query += " where parent_id is not null"
    with suppress(TimeoutError):
        await eventually(lambda: cluster.sql(query) == [(events.get("tool_delegated", 0), 0)])
        return []
    return [f"subagents, and those at work: {cluster.sql(query)}"]


async def _start_runners(stack, cluster, postgres):
    links = {}
    database = urlsplit(cluster.database_url).netloc.partition("@")[2] or postgres.socket
    for _ in range(3):
        targets = [database, *(replica.address for replica in cluster.replicas)]
        proxies = [await stack.enter_async_context(Proxy(target)) for target in targets]
        runner = cluster.new_runner(
            ownership=",".join(proxy.address for proxy in proxies[1:]),
            TENURE_DATABASE_URL=through(proxies[0], cluster.database_url),
        )
        links[runner] = proxies
    cluster.start(runners=0)
    await asyncio.gather(*(runner.start() for runner in links))
    return links


async def _check(cluster, model, user, work, watch):
    name = user.chat.id
    problems = broken_promises(cluster, model, name, user.acknowledged, user.directory)
    if not work.done() or work.exception():
        problems.append(f"{name}: its user {work.exception() if work.done() else 'still waits'}")
    elif not problems:
        whole = list(range((await user.chat.get()).last_seq + 1))
        await eventually(lambda: watch.done() or len(user.watched) >= len(whole))
        if user.watched != whole:
            problems.append(f"{name}: its watcher saw a gap or a duplicate")
    work.cancel()
    watch.cancel()
    return problems


def append_without_fence():
    """The append, letting in a runner that has lost its lease. For any other it is unchanged."""
    holds = "exists (select from session_execution where id = c.execution_id)"
    source = routines()["append.sql"]
    for check, instead in [
        ("if c.execution_id is not null and not leased then", "if false then"),
        (
            "if (case when c.sees_all",
            f"if (c.execution_id is null or {holds}) and (case when c.sees_all",
        ),
    ]:
        assert source.count(check) == 1
        source = source.replace(check, instead)
    return source
