"""One run of the soak."""

import asyncio
import random
import socket
from collections import Counter
from contextlib import AsyncExitStack, suppress
from dataclasses import dataclass

from tenure import v1 as pb
from tenure.store.schema import routines
from tenure.testing import ScriptedModel
from tests.chaos.faults import Faults
from tests.chaos.recyclers import PROJECTS, Recycler, prune_forever
from tests.chaos.sites import Site, mcp_server
from tests.chaos.travellers import Traveller
from tests.chaos.users import ForkingUser, ThriftyUser, User, subagent
from tests.support.chat import Chat
from tests.support.cluster import Cluster, Postgres
from tests.support.waiting import eventually

LEASE_S = 4
WINDOW = 5000
CALM_S = 240
# Of every ten sessions.
KINDS = ["plain"] * 3 + ["forking", "thrifty", "recycling"] + ["travelling", "forceful"] * 2

LEFT_OVER = """
select id from session s where parent_id is not null and own_seq is null and (
    status in ('busy', 'retrying') or family_news
    or not exists (select from session where id = s.parent_id and project = s.project)
)
"""
OWN_LOGS = "select id, last_seq from session where project = 'default' and own_seq is null"
COPIES = "select id, last_seq from session where own_seq is not null"


@dataclass
class Report:
    faults: Counter
    events: Counter  # And what users did that no one kind of event counts.
    violations: list


async def soak(folder, *, seed, faults, sessions=200, fence=True, cluster_class=Cluster):
    async with AsyncExitStack() as stack:
        postgres = stack.enter_context(Postgres(folder / "postgres"))
        model = stack.enter_context(ScriptedModel(subagent))
        model.windows["model"] = WINDOW
        sites = await _start_sites(stack, folder, postgres, model, cluster_class)
        home = sites[0]
        if not fence:
            home.cluster.sql(append_without_fence())
        users = await _make_users(stack, folder, sites, model, seed, sessions)

        calm = asyncio.Event()
        pruning = asyncio.create_task(prune_forever(home.cluster))
        watching = [asyncio.create_task(user.watch()) for user in users.values()]
        working = {
            name: asyncio.create_task(user.work(calm, think_s=sessions / 20))
            for name, user in users.items()
        }
        for task in (pruning, *watching, *working.values()):
            stack.callback(task.cancel)
        chaos = Faults(sites, postgres, random.Random(seed), LEASE_S)
        await chaos.inflict(faults)
        calm.set()
        await asyncio.wait(working.values(), timeout=CALM_S if fence else 10)

        violations = [f"an invalid request: {rule}" for rule in model.broken_rules]
        for name, user in users.items():
            violations += await user.problems(home.cluster)
            if not (work := working[name]).done() or work.exception():
                trouble = f"met {work.exception()!r}" if work.done() else "still waits"
                violations.append(f"{name}: its user {trouble}")
        if pruning.done():
            violations.append(f"prune failed: {pruning.exception()!r}")
        if any("Traceback" in site.logs() for site in sites):
            violations.append(f"a service logged a traceback, in {folder}")
        violations += await _check_sites(sites) if fence else []
        return Report(chaos.done, _count(sites, users.values()), violations)


async def _start_sites(stack, folder, postgres, model, cluster_class):
    """Two deployments that follow each other. Most sessions stay at the first."""
    mcp_config, mcp_listens = await stack.enter_async_context(mcp_server())
    config = f"{model.config()}[ownership]\nlease_ms = {LEASE_S * 1000}\n"
    config += f"[providers.scripted.models.model]\ncontext = {WINDOW}\n{mcp_config}"
    home, away = sites = [
        stack.enter_context(Site(name, folder, postgres, config, cluster_class, **size))
        for name, size in [
            ("home", {"runners": 3, "replicas": 2}),
            ("away", {"runners": 1, "replicas": 1}),
        ]
    ]
    await mcp_listens()
    await asyncio.gather(*(site.start(stack) for site in sites))
    # A steal from this peer, which never answers, is forced on an owner that is alive.
    (closed := stack.enter_context(socket.socket())).bind(("127.0.0.1", 0))
    gone = f'[peers.gone]\naddress = "127.0.0.1:{closed.getsockname()[1]}"\n'
    for site, peer in ((home, away), (away, home)):
        site.know(peer, at=peer.entrance.address, keys=f'{gone}token_file = "{peer.name}.token"')
        await site.syncing.start(peer.name)
    return sites


async def _make_users(stack, folder, sites, model, seed, count):
    """By the id of their session."""
    home, users = sites[0], {}
    in_projects = [await home.connect(stack, n, project) for n, project in enumerate(PROJECTS)]
    for number in range(count):
        kind, own_seed = KINDS[number % len(KINDS)], seed * count + number + 1
        name = f"{kind}-{number}"
        (directory := folder / name).mkdir()
        if kind == "recycling":
            users[name] = Recycler(name, in_projects, model, directory, own_seed)
            continue
        client = home.clients[number % len(home.clients)]
        basis = await Chat.create(client, model, directory, session_id=name), directory, own_seed
        if kind in ("travelling", "forceful"):
            users[name] = Traveller(*basis, sites, forceful=kind == "forceful")
        elif kind == "forking":
            users[name] = ForkingUser(*basis, home.cluster, outside_tools=True)
        else:
            users[name] = (ThriftyUser if kind == "thrifty" else User)(*basis, outside_tools=True)
    return users


async def _check_sites(sites):
    """No subagent is left at work or without its parent, and every copy has caught up."""

    def problems():
        for site, peer in (sites, reversed(sites)):
            if left := site.cluster.sql(LEFT_OVER):
                yield f"{site.name} has subagents that are at work or have no parent: {left}"
            if behind := set(site.cluster.sql(OWN_LOGS)) - set(peer.cluster.sql(COPIES)):
                yield f"{peer.name} lacks the end of these logs: {sorted(behind)}"

    with suppress(TimeoutError):
        await eventually(lambda: not any(problems()), 90)
    return list(problems())


def _count(sites, users):
    """Events are counted at the first site, which has a copy of all but the recycled sessions."""
    sql = sites[0].cluster.sql
    counts = Counter(dict(sql("select type, count(*) from session_event group by type")))
    [(counts["recoveries"],)] = sql(
        "select count(*) from session_input where starts_with(id, 'continue_')"
    )
    for (data,) in sql("select data from session_event where type = 'answer_ended'"):
        parts = pb.Event.FromString(data).answer_ended.parts
        counts.update(f"calls of {part.tool.name}" for part in parts if part.HasField("tool"))
    return sum((user.did for user in users), counts)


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
