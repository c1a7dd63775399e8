"""Each kind of event has been thought about wherever events are read by their kind.

Code passes over a kind that it does not name, so forgetting one raises nothing. For a new kind, go
through `PLACES`, handle it in each or decide that it does not matter there, and add its row.
"""

import ast
from pathlib import Path

import pytest

import tenure
from tenure import v1 as pb
from tenure.core.files import stored_by
from tenure.core.usage import COUNTED

SOURCE = Path(tenure.__file__).parent
KINDS = {field.name: field for field in pb.Event.DESCRIPTOR.oneofs_by_name["body"].fields}

PLACES = {
    "fold": "core/history.py",
    "state": "core/summary.py",
    "usage": "core/usage.py",
    "rows": "store/commit.py",
    "fork": "core/forks.py",
    "family": "runner/families.py",
    "files": "core/files.py",
    "check": "core/validation.py",
    "move": "core/moves.py",
    "recall": "runner/tools/memory.py",
    "log": "cli/describe.py",
    "trace": "cli/timeline.py",
    "run": "cli/transcript.py",
    "watch": "cli/sessions.py",
}

# x: the place handles the kind. -: it does not matter there.
TABLE = """
kind                 fold state usage rows fork family files check move recall log trace run watch
session_created      -    x     -     x    -    -      -     x     x    -      x   -     -   -
status_changed       x    x     -     -    -    x      -     x     -    -      x   x     x   -
input_admitted       x    x     -     x    -    -      x     x     -    x      x   x     x   -
input_promoted       x    x     -     x    -    -      -     x     -    -      x   x     -   -
turn_started         x    x     -     -    -    -      x     x     -    -      x   x     x   -
answer_ended         x    -     x     -    -    x      -     x     -    x      x   x     x   -
tool_started         x    x     -     -    -    -      -     x     -    -      x   x     -   -
tool_ended           x    x     -     -    -    -      x     x     -    x      x   x     x   -
approval_requested   x    x     -     -    -    x      x     x     -    -      x   x     -   x
approval_answered    x    x     -     -    -    x      -     x     -    -      x   x     -   -
interrupt_requested  -    x     -     -    -    -      -     x     -    -      -   -     -   -
resume_requested     -    x     -     -    -    -      -     x     -    -      -   -     -   -
synthetic_added      x    -     -     -    -    -      -     x     x    -      x   -     x   -
model_switched       x    x     -     -    -    -      -     x     -    -      x   -     -   -
compaction_requested x    x     -     -    -    -      -     x     -    -      -   -     -   -
compaction_started   x    -     -     -    -    -      -     x     -    -      x   x     -   -
compaction_ended     x    x     x     -    -    -      -     x     -    -      x   x     x   x
compaction_failed    x    x     x     -    -    -      -     x     -    -      x   x     x   x
context_started      x    -     -     -    -    -      -     x     -    -      -   -     -   -
context_updated      x    -     -     -    -    -      -     x     -    -      x   -     -   -
context_reset        x    -     -     -    -    -      -     x     x    -      -   -     -   -
input_cancelled      x    x     -     x    -    -      -     x     -    -      x   x     -   -
agent_switched       x    x     -     -    -    -      -     x     -    -      x   -     -   -
session_updated      -    x     -     -    -    x      -     x     -    -      -   -     -   -
tool_delegated       x    x     -     -    -    x      -     x     -    -      x   -     x   -
child_changed        -    x     x     -    -    x      -     x     -    -      x   -     -   x
summary_prepared     -    -     x     -    -    -      -     x     -    -      -   -     -   -
session_forked       x    x     x     x    x    -      -     x     x    -      x   -     -   -
move_requested       -    x     -     -    -    -      -     x     x    -      x   -     -   -
session_moved        -    x     -     -    -    -      -     x     x    -      x   x     x   -
session_arrived      x    x     -     -    -    -      -     x     x    -      x   x     -   -
"""


def decisions():
    header, *rows = (line.split() for line in TABLE.strip().splitlines())
    return {kind: dict(zip(header[1:], marks, strict=True)) for kind, *marks in rows}


def names_in(path):
    """Its strings, attributes and keyword arguments: the ways in which code names a kind."""
    nodes = list(ast.walk(ast.parse((SOURCE / path).read_text())))
    return {
        *(node.value for node in nodes if isinstance(node, ast.Constant)),
        *(node.attr for node in nodes if isinstance(node, ast.Attribute)),
        *(node.arg for node in nodes if isinstance(node, ast.keyword)),
    }


def test_every_kind_has_a_decision_for_every_place():
    assert decisions().keys() == KINDS.keys()
    assert all(row.keys() == PLACES.keys() for row in decisions().values())


@pytest.mark.parametrize("place", PLACES)
def test_a_place_names_each_kind_that_it_is_to_handle(place):
    handled = {kind for kind, row in decisions().items() if row[place] != "-"}
    assert handled - names_in(PLACES[place]) == set()


def test_the_check_of_foreign_logs_passes_over_no_kind():
    assert KINDS.keys() - names_in(PLACES["check"]) == set()


def test_all_code_that_switches_on_the_kind_is_a_place():
    for path in SOURCE.rglob("*.py"):
        if 'match event.WhichOneof("body")' in path.read_text():
            assert str(path.relative_to(SOURCE)) in PLACES.values()


def test_every_usage_is_counted():
    with_usage = {kind for kind, f in KINDS.items() if "usage" in f.message_type.fields_by_name}
    assert with_usage == COUNTED


def paths_to_content(message, path=()):
    for field in message.fields:
        if field.message_type == pb.Content.DESCRIPTOR:
            yield (*path, field)
        elif field.message_type:
            yield from paths_to_content(field.message_type, (*path, field))


# These repeat what an earlier event or a subagent has named, or are never set in an event.
NOT_ITS_OWN = (
    "compaction_ended.checkpoint.files",
    "compaction_ended.carry",
    "child_changed.approvals",
    "answer_ended.parts.tool.result",
    "input_admitted.input.call.result",
)


def test_all_content_that_an_event_names_is_forked_and_synced_with_it():
    for path in paths_to_content(pb.Event.DESCRIPTOR):
        if (name := ".".join(field.name for field in path)).startswith(NOT_ITS_OWN):
            continue
        inner = event = pb.Event()
        for field in path:
            inner = getattr(inner, field.name)
            inner = inner.add() if field.is_repeated else inner
        inner.hash = "wanted"
        assert "wanted" in stored_by(event), name
