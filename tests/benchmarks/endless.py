"""Long sessions in a window of 32,000 that the model enforces, with default settings.

First 5,000 turns in each of three kinds of text, as fast as they go. Then slow turns with a slower
summary, to time the pause that a compaction causes.
"""

import itertools
import statistics
import sys
import time

import psutil

from tenure.testing import Call, Gate, Reply, ScriptedModel
from tests.benchmarks.common import benchmark
from tests.support import prose
from tests.support.chat import Chat
from tests.support.cluster import Cluster

WINDOW = 32_000
CONFIG = f"[providers.scripted.models.model]\ncontext = {WINDOW}\noutput = 2000\n"
RULE = "Never push to main."
FACT = "The staging password hint is periwinkle."
TURNS_A_PROMPT = 250


async def many_turns(cluster, model, directory, filler, turns):
    """Returns, for each turn, its start and the runner's memory. Raises if anything is amiss."""
    runner, marks = psutil.Process(cluster.runners[0].process.pid), []

    def answer(request):
        assert RULE in request.texts("user")[0], "the rule is missing"
        marks.append((request.received_at, runner.memory_info().rss))
        model.requests.clear()
        turn = len(marks)
        if turn == turns - 1:
            return Reply(calls=[Call("recall", query="staging password")])
        if turn == turns:
            return "found" if "periwinkle" in request.messages[-1]["content"] else "lost"
        (directory / "page").write_text(filler(1500, turn))
        calls = [Call("read", path="page")] if turn % TURNS_A_PROMPT else []
        return Reply(FACT if turn == 3 else filler(200, -turn), calls=calls)

    async with cluster.client() as client:
        chat = await Chat.create(client, model, directory)
        chat.script(answer)
        said = await chat.run(RULE)
        while len(marks) < turns:
            await chat.settled()
            said = await chat.run("Go on.")
        assert said.endswith("found"), "recall did not find the fact of turn 3"
    query = "select type, count(*) from session_event where session_id = %s group by type"
    counts = dict(cluster.sql(query, chat.id))
    assert counts["turn_started"] == turns, "a request was refused"
    assert "compaction_failed" not in counts
    return marks, counts["compaction_ended"]


async def pauses_ms(cluster, model, directory, turns, turn_s, summary_s):
    """From the end of each answer to the next request: at a checkpoint, and elsewhere."""
    ended, gaps, sizes = [], {True: [], False: []}, [0]

    class Stamp(Gate):
        async def pass_through(self):
            ended.append(time.monotonic())

    def answer(request):
        if ended:
            gaps[request.tokens < sizes[-1]].append(1000 * (request.received_at - ended[-1]))
        sizes.append(request.tokens)
        (directory / "page").write_text(prose.code(1500, len(sizes)))
        calls = [Call("read", path="page")] if len(sizes) <= turns else []
        return Reply(prose.english(2000, len(sizes)), turn_s, Stamp(), calls=calls)

    async with cluster.client() as client:
        chat = await Chat.create(client, model, directory)
        chat.script(answer)
        chat.script_summaries(lambda _: Reply(summary_s, f"## Objective\n{prose.english(5000)}"))
        await chat.run(RULE)
    return gaps[True], gaps[False]


def describe(marks):
    gaps = [1000 * (later - earlier) for (earlier, _), (later, _) in itertools.pairwise(marks)]
    fifth = len(marks) // 5
    first, last = statistics.mean(gaps[:fifth]), statistics.mean(gaps[-fifth:-1])
    return (
        f"in the first and the last fifth, {first:.1f} and {last:.1f} ms a turn, "
        f"{marks[fifth][1] >> 20} and {marks[-2][1] >> 20} MB; recall {gaps[-1]:.0f} ms"
    )


async def main(postgres, folder):
    turns = int(sys.argv[1]) if sys.argv[1:] else 5000
    with (
        ScriptedModel() as model,
        Cluster(folder, postgres.new_database(), model.config() + CONFIG, compactors=1) as cluster,
    ):
        model.windows["model"] = WINDOW
        cluster.start(runners=1)
        for filler in (prose.english, prose.code, prose.chinese):
            marks, compactions = await many_turns(cluster, model, folder, filler, turns)
            print(f"{filler.__name__}: {compactions} compactions; {describe(marks)}")
        at, elsewhere = await pauses_ms(cluster, model, folder, 55, turn_s=2.0, summary_s=5.0)
        print(f"pauses at compactions: {', '.join(f'{pause:.0f}' for pause in at)} ms")
        print(f"elsewhere: median {statistics.median(elsewhere):.0f}, most {max(elsewhere):.0f} ms")


if __name__ == "__main__":
    benchmark(main)
