"""Which format a log needs."""

from pathlib import Path

import pytest
from google.protobuf import descriptor_pb2, descriptor_pool, json_format

from tenure import v1 as pb
from tenure.core.formats import FORMAT, PREVIOUS, format_of, from_later_release
from tests.upgrade import stored

BASELINE = Path(__file__).parents[1] / "proto/baseline.binpb"


def highest_numbers(message, found):
    found[message.name] = max((field.number for field in message.fields), default=0)
    for field in message.fields:
        if enum := field.enum_type:
            found[enum.name] = max(value.number for value in enum.values)
        inner = field.message_type
        if inner and inner.file.package == "tenure.v1" and not inner.GetOptions().map_entry:
            highest_numbers(inner, found)
    return found


def test_the_previous_format_is_that_of_the_last_release():
    """Once a release has moved the baseline, raise `FORMAT` and describe the format it shipped."""
    pool = descriptor_pool.DescriptorPool()
    for file in descriptor_pb2.FileDescriptorSet.FromString(BASELINE.read_bytes()).file:
        pool.Add(file)
    assert highest_numbers(pool.FindMessageTypeByName("tenure.v1.Event"), {}) == PREVIOUS


def test_all_that_the_last_release_wrote_has_its_format():
    for session in stored.load()["sessions"].values():
        events = [json_format.ParseDict(each, pb.Event()) for each in session["events"]]
        assert (format_of(events), from_later_release(events)) == (FORMAT - 1, False)


@pytest.mark.parametrize(
    "event",
    [
        pb.Event(answer_ended={"request_hash": b"1"}),
        pb.Event(turn_started={"omissions": [{}]}),
        pb.Event(compaction_ended={"carry": {"failed_answer": {"remedy": {}}}}),
        pb.Event(status_changed={"error": {"reason": PREVIOUS["ErrorReason"] + 1}}),
    ],
)
def test_a_new_field_or_value_at_any_depth_needs_this_format(event):
    assert format_of([pb.Event(resume_requested={}), event]) == FORMAT


def test_a_field_that_this_release_lacks_is_found_at_any_depth():
    event = pb.Event(tool_ended={"result": pb.ToolResult.FromString(b"\xf8\x07\x01")})
    assert from_later_release([pb.Event(resume_requested={}), event])
