"""`tenure sync`."""

import sys
import tempfile
import time
from collections.abc import AsyncIterator, Iterator, Sequence
from typing import IO

import click

from tenure import v1 as pb
from tenure.cli.common import connected, json_option, session_argument
from tenure.cli.terminal import Progress, out, out_json, out_table, say
from tenure.client import SyncClient, TenureError, exports
from tenure.core.errors import session_not_found
from tenure.core.formats import check_may_receive

with_sync = connected(SyncClient)
peers_argument = click.argument("peers", nargs=-1)


@click.group()
def sync() -> None:
    """Copy and move sessions between deployments."""


@sync.command()
@peers_argument
@json_option
@with_sync
async def start(client: SyncClient, peers: tuple[str, ...], as_json: bool) -> None:
    """Keep read-only copies of the peers' sessions here, from now on. Default: all peers."""
    _show(await client.start(*peers), as_json)


@sync.command()
@peers_argument
@json_option
@with_sync
async def stop(client: SyncClient, peers: tuple[str, ...], as_json: bool) -> None:
    """Stop following peers. The copies stay."""
    _show(await client.stop(*peers), as_json)


@sync.command()
@json_option
@with_sync
async def status(client: SyncClient, as_json: bool) -> None:
    """Show this workspace's name, and each peer's state and lag."""
    now = await client.status()
    if as_json:
        out_json(now)
    else:
        say(f"workspace {now.workspace}")
        _show(now.links, as_json)


@sync.command()
@session_argument
@click.option(
    "--from",
    "peer",
    default="",
    metavar="PEER",
    help="The peer that has it. With --force, the default is the peer that owns the copy here.",
)
@click.option("--dir", "directory", default="", help="Its directory here. Default: the same path.")
@click.option("--force", is_flag=True, help="If the owner is gone, go on from the copy here.")
@json_option
@with_sync
async def steal(
    client: SyncClient, session_id: str, peer: str, directory: str, force: bool, as_json: bool
) -> None:
    """Move a session here, at the end of its turn. If it is cut short, run it again."""
    if not (peer or force):
        raise click.UsageError("give --from PEER")
    await _attend(client.steal(session_id, peer, directory=directory, force=force), as_json)


@sync.command()
@session_argument
@click.option("--to", "peer", required=True, metavar="PEER")
@click.option("--dir", "directory", default="", help="Its directory there. Default: the same path.")
@json_option
@with_sync
async def push(
    client: SyncClient, session_id: str, peer: str, directory: str, as_json: bool
) -> None:
    """Move a session to a peer, at the end of its turn. If it is cut short, run it again."""
    await _attend(client.push(session_id, peer, directory=directory), as_json)


@sync.command()
@session_argument
@with_sync
async def export(client: SyncClient, session_id: str) -> None:
    """Write a session's log and stored content to standard output, as JSON Lines."""
    events = 0
    with Progress() as progress:
        async for frame in client.history(session_ids=[session_id]):
            for problem in frame.problems:
                raise TenureError.of(problem.error)
            _write(b"".join(exports.lines_of(frame)))
            events += sum(len(batch.events) for batch in frame.batches)
            progress.show(f"exported {events} of {events + frame.events_behind} events")
    if not events:
        raise session_not_found(session_id)
    _write(exports.END)


def _write(lines: bytes) -> None:
    if sys.stdout.isatty():
        out(lines.decode(), end="")
    else:
        sys.stdout.buffer.write(lines)


@sync.command("import")
@click.argument("file", type=click.File("rb"))
@with_sync
async def import_(client: SyncClient, file: IO[bytes]) -> None:
    """Add an export's new events to a read-only copy here, and print the session's id."""
    imported: dict[str, None] = {}
    known_format = (await client.status()).format
    with tempfile.TemporaryFile() as checked, Progress() as progress:
        # Nothing is sent before all is read, so a damaged file changes nothing.
        for frame in exports.frames_in(iter(lambda: file.readline(exports.LINE_BYTES), b"")):
            for batch in frame.batches:
                check_may_receive(batch.events, known_format, "this deployment")
            checked.write(frame.ByteSize().to_bytes(4) + frame.SerializeToString())
            progress.show(f"checked {checked.tell() // 2**20} MiB")
        size = checked.tell()
        for frame in _read_back(checked):
            if frame.contents:
                await client.stage(frame.contents)
            for batch in frame.batches:
                imported[(await client.replay(batch.events)).session_id] = None
            progress.show(f"imported {checked.tell() / size:.0%}")
    out("\n".join(imported))


def _read_back(file: IO[bytes]) -> Iterator[pb.HistoryResponse]:
    file.seek(0)
    while size := file.read(4):
        yield pb.HistoryResponse.FromString(file.read(int.from_bytes(size)))


async def _attend(move: AsyncIterator[pb.MoveProgress], as_json: bool) -> None:
    with Progress() as progress:
        async for now in move:
            copied = f"copied {now.events_copied} events, {now.bytes_copied // 2**20} MiB"
            waiting = now.stage == pb.MOVE_STAGE_WAITING
            progress.show(
                "waiting for its turn to end" if waiting else f"{copied}; {now.events_left} to go"
            )
    if as_json:
        out_json(now.session)
    else:
        say(f"{now.session.id} now belongs to {now.session.workspace}, in {now.session.directory}")


def _show(links: Sequence[pb.Link], as_json: bool) -> None:
    if as_json:
        for link in links:
            out_json(link)
        return
    out_table(["PEER", "STATE", "BEHIND", "LAG", "HEARD", "ERROR"], list(map(_row, links)))
    for link in links:
        for problem in link.problems:
            say(
                f"{link.peer}: {problem.session_id} is passed over: {problem.error.message}",
                "yellow",
            )


def _row(link: pb.Link) -> list[str]:
    state = pb.LinkState.Name(link.state).removeprefix("LINK_STATE_").lower().replace("_", " ")
    figures = ["", "", ""]
    if link.HasField("heard_time"):
        silent_s = max(time.time() - link.heard_time.ToMilliseconds() / 1000, 0)
        lag = f"{link.lag.ToMilliseconds()} ms"
        figures = [f"{link.events_behind} events", lag, f"{silent_s:.0f} s ago"]
    return [link.peer, state, *figures, link.error.message]
