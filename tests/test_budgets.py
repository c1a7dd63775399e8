"""What sessions cost, and where they stop."""

import pytest

from tenure import v1 as pb
from tenure.hosting.config import Config
from tenure.hosting.models import resolve_model
from tenure.llm.catalogue import listing_of
from tenure.testing import Call, Refusal, Reply
from tests.support.chat import Chat, fill

LOOK = Reply(calls=[Call("glob", pattern="x")])


@pytest.mark.parametrize(
    ("provider", "name", "dollars"),
    [
        ({"base_url": "https://api.anthropic.com/v1"}, "p/claude-sonnet-4-5", 0.10950),
        ({"base_url": "https://gateway.example"}, "anthropic/claude-sonnet-4-5", 0.10950),
        ({"base_url": "https://api.anthropic.com/v1"}, "p/no-such-model", None),
        ({"base_url": "http://localhost"}, "p/claude-sonnet-4-5", None),
        (
            {
                "base_url": "http://localhost",
                "models": {"m": {"price": {"input": 2, "output": 10, "cache_read": 1}}},
            },
            "p/m",
            0.13,
        ),
    ],
)
def test_a_price_is_the_configs_or_the_vendors(provider, name, dollars):
    config = Config.model_validate({"providers": {name.partition("/")[0]: provider}})
    price = listing_of(resolve_model(config, name)).price
    usage = pb.Usage(
        input_tokens=100_000,
        cache_read_tokens=80_000,
        cache_write_tokens=14_000,
        output_tokens=1000,
    )
    assert (price and price(usage)) == pytest.approx(dollars)


async def test_a_session_stops_at_its_budget_and_goes_on_when_that_is_raised(
    client, model, directory
):
    budget = pb.SessionBudget(cost_usd=0.01)
    chat = await Chat.create(client, model, directory, model="scripted/priced", budget=budget)
    chat.script(lambda _: LOOK if len(chat.requests) < 30 else "done")
    await chat.run()
    session = await chat.settled(pb.STATUS_FAILED)
    costs = [ended.usage.cost_usd for ended in await chat.events("answer_ended")]
    assert sum(costs[:-1]) < 0.01 <= session.usage.cost_usd == pytest.approx(sum(costs))

    await chat.run("more")
    assert (len(chat.requests), await chat.inbox()) == (len(costs), ["more"])
    await client.set_budget(chat.id, pb.SessionBudget())
    await client.resume(chat.id)
    await chat.settled()


async def test_a_budget_in_dollars_needs_a_price(client, model, directory):
    chat = await Chat.create(client, model, directory, budget=pb.SessionBudget(cost_usd=1))
    await chat.run()
    assert (
        "needs the price of scripted/model" in (await chat.settled(pb.STATUS_FAILED)).error.message
    )


async def test_a_summary_that_is_never_used_counts_too(new_chat):
    chat = await new_chat("medium", background=True)
    while (await chat.client.context(chat.id)).tokens < 18_500:
        await fill(chat, 10_000)
    chat.script(Refusal(500), "ok")
    await chat.run()
    prepared = await chat.until(lambda update: update.event.HasField("summary_prepared"))
    turns = sum(ended.usage.input_tokens for ended in await chat.events("answer_ended"))
    session = await chat.get()
    assert session.usage.input_tokens == turns + prepared.event.summary_prepared.usage.input_tokens
    assert session.usage.input_tokens > turns
    assert not session.checkpoint_seq
