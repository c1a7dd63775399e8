"""Large work on a history leaves the event loop's thread, and small work does not."""

import threading

import pytest

from tenure import v1 as pb
from tenure.core import limits
from tenure.core.compaction import checkpoint
from tenure.core.history import History
from tenure.llm.request import RequestBuilder
from tenure.llm.tokens import count_tokens, load_vocabulary
from tenure.runner.offloading import TokenCounter, request_body
from tests.support.prose import english


def in_place():
    return threading.current_thread() is threading.main_thread()


@pytest.mark.parametrize(
    ("texts", "size", "small"), [(3, 2000, True), (1, 100_000, False), (999, 5, False)]
)
async def test_counting(texts, size, small):
    load_vocabulary()
    counter, text = TokenCounter("s"), english(size)
    counted = await counter.run(lambda: (sum(map(counter.count, [text] * texts)), in_place()))
    assert counted == (texts * count_tokens(text), small)


@pytest.mark.parametrize(("size", "small"), [(2000, True), (300_000, False)])
async def test_encoding_goes_by_what_is_new(size, small):
    places = []

    class Builder(RequestBuilder):
        def body(self, *arguments):
            places.append(in_place())
            return super().body(*arguments)

    builder, answer = Builder("p/m", pb.RequestSetup(protocol="chat"), "s"), pb.Message()
    said = [pb.Message(user=pb.UserMessage(text=text)) for text in ("x" * size, "and more")]
    await request_body("s", builder, [said[0], answer], None)
    body = await request_body("s", builder, [*said, answer], None)
    assert places == [small, True]
    assert body == RequestBuilder("p/m", pb.RequestSetup(protocol="chat"), "s").body(said, 2)


def test_a_checkpoint_fits_in_an_event_however_large_the_window():
    history = History()
    for n in range(20):
        update = pb.ContextUpdated(message_id=f"update{n}", text="x" * 200_000)
        history.apply(pb.Event(context_updated=update))
        history.apply(pb.Event(synthetic_added=pb.SyntheticAdded(text="y" * 200_000)))
    budget = pb.Budget(context=10**8, threshold=10**8, keep=10**8)
    selection = checkpoint.select(history.messages, budget, len)
    ended = pb.CompactionEnded(
        checkpoint=checkpoint.make_checkpoint(selection, "", budget, len), carry=history.carry()
    )
    assert [update.id for update in ended.carry.updates] == ["update18", "update19"]
    assert ended.checkpoint.recent
    assert ended.ByteSize() < limits.EVENT_BYTES
