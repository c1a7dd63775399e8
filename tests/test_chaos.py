"""A short soak, and proof that its checker can fail."""

import pytest

from tests.chaos.soak import soak
from tests.support.promises import broken_promises, effect


@pytest.mark.timeout(300)
async def test_a_short_soak_breaks_no_promise(tmp_path, cluster_class):
    report = await soak(tmp_path, seed=3, faults=20, sessions=30, cluster_class=cluster_class)
    assert report.violations == []
    assert report.events["recoveries"] > 0
    assert report.events["compaction_ended"] > 0


@pytest.mark.timeout(300)
async def test_without_the_fence_the_checker_finds_a_second_writer(tmp_path):
    kinds = ["cut_ownership_of_runner", "silence_runner"]
    report = await soak(tmp_path, seed=3, faults=10, sessions=60, kinds=kinds, fence=False)
    assert any("one writer" in violation for violation in report.violations)


async def test_the_checker_finds_a_breach_of_each_other_promise(chat, cluster, model, directory):
    def problems(acknowledged):
        return " ".join(broken_promises(cluster, model, chat.id, acknowledged, directory))

    await chat.call(effect("once"))
    assert problems({}) == ""
    assert "nothing is lost" in problems({"never-admitted": "text"})
    (directory / "effects").write_text("once\nonce\n")
    assert "no repeats" in problems({})
    chat.requests[-1].body["messages"][1]["content"] = "not what the log says"
    assert "all is explained" in problems({})
    await chat.run("the script has run out, so this fails")
    assert "no dead sessions" in problems({})
