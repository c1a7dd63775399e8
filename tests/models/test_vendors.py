"""A name and a key are enough."""

import os
import re
import sys

import pytest

from tenure.client import TenureError
from tenure.core.compaction.budget import Settings, share_out
from tenure.hosting.config_files import load_config
from tenure.hosting.models import resolve_model
from tenure.hosting.vendors import VENDORS
from tenure.llm.catalogue import listing_of
from tenure.testing import Call, Reply
from tests.support.chat import Chat, compact
from tests.support.sdk import sdk_complaint
from tests.support.shell import Shell

DEFAULTS = [name for name, vendor in VENDORS.items() if vendor.default_model]
OTHERS = {
    "azure": "gpt-6.1-sol",
    "deepseek": "deepseek-v4-pro",
    "gemini": "gemini-3.8-flash",
    "groq": "openai/gpt-oss-120b",
    "mistral": "mistral-large-4",
    "ollama": "qwen3",
    "openrouter": "anthropic/claude-sonnet-5.6",
    "xai": "grok-4.7",
}
THOUGHT = "a long and private thought"


@pytest.fixture
def configured(tmp_path, monkeypatch):
    def load(text="", **variables):
        monkeypatch.setattr(os, "environ", variables)
        (tmp_path / "config.toml").write_text(text)
        return load_config(tmp_path / "config.toml")

    return load


@pytest.mark.parametrize("name", DEFAULTS)
def test_the_catalogue_knows_each_default_model(configured, name):
    listing = listing_of(resolve_model(configured(**{VENDORS[name].key_variable: "k"})))
    assert listing.context >= 200_000
    assert listing.price


def test_a_gpt_window_leaves_out_the_output_and_is_compacted_before_the_price_doubles(configured):
    listing = listing_of(resolve_model(configured(OPENAI_API_KEY="k")))
    budget = share_out(listing.context, listing.output, Settings(), dearer_from=listing.dearer_from)
    assert (budget.context, budget.threshold) == (922_000, 252_000)

    chosen = configured(
        'providers.openai.models."gpt-6.2-sol".context = 900000', OPENAI_API_KEY="k"
    )
    assert listing_of(resolve_model(chosen)).dearer_from == 0


@pytest.mark.parametrize(
    ("name", "given", "url"),
    [
        ("anthropic", "https://gateway.example", "https://gateway.example/v1"),
        ("anthropic", "https://gateway.example/a/v1/", "https://gateway.example/a/v1"),
        ("azure", "https://a.openai.azure.com/", "https://a.openai.azure.com/openai/v1"),
        ("openai", "https://gateway.example/x?v=1", "https://gateway.example/x?v=1"),
    ],
)
def test_a_variable_names_the_address(configured, name, given, url):
    config = configured(**{VENDORS[name].url_variable: given})
    assert str(config.providers[name].base_url) == url


def test_a_bad_or_missing_address_names_its_variable(configured):
    with pytest.raises(TenureError, match="ANTHROPIC_BASE_URL must be a URL"):
        configured(ANTHROPIC_BASE_URL="gateway.example")
    with pytest.raises(TenureError, match="needs AZURE_OPENAI_ENDPOINT"):
        resolve_model(configured(), "azure/a")


def test_a_users_own_provider_with_a_vendors_name_needs_no_key(configured):
    config = configured('providers.mistral.base_url = "http://127.0.0.1:8000/v1"')
    assert resolve_model(config, "mistral/m").key == ""


def test_the_sdks_types_can_refuse():
    body = {"model": "m", "stream": True, "input": [{"type": "reasoning", "summary": []}]}
    assert sdk_complaint("responses", body)
    body["input"][0]["id"] = "rs"
    assert not sdk_complaint("responses", body)
    assert "unknown" in sdk_complaint(
        "chat", {"model": "m", "stream": True, "messages": [], "x": 1}
    )


async def test_one_session_goes_through_every_vendor(new_cluster, model, directory):
    environment = {VENDORS[name].url_variable: model.url for name in OTHERS}
    environment |= {VENDORS[name].key_variable or "UNUSED": f"key-{name}" for name in OTHERS}
    model.servers |= {model_id: name for name, model_id in OTHERS.items()}
    (directory / "a.png").write_bytes(b"\x89PNG\r\n")
    async with new_cluster(compactors=1, environment=environment).client() as client:
        chat = await Chat.create(client, model, directory)
        for name, model_id in OTHERS.items():
            await client.switch_model(chat.id, f"{name}/{model_id}")
            before = (await chat.get()).usage.cost_usd
            chat.script(Reply(reasoning=THOUGHT, calls=[Call("read", path="a.png")]), "done")
            assert await chat.run() == "done"
            key = chat.requests[-1].headers.get("authorization")
            assert key == (None if name == "ollama" else f"Bearer key-{name}")
            assert ((await chat.get()).usage.cost_usd > before) == (name != "ollama"), name
        await compact(chat)
    assert len(chat.requests) == 2 * len(OTHERS)


@pytest.mark.parametrize("name", DEFAULTS)
def test_the_main_job_needs_only_a_key(tmp_path, directory, model, name):
    vendor = VENDORS[name]
    (directory / "add.py").write_text("def add(a, b):\n    return a - b\n")
    (directory / "test_add.py").write_text("from add import add\nexit(add(1, 2) != 3)\n")
    test = Call("bash", command=f"{sys.executable} -B test_add.py && echo passed")

    def thinking(*pieces, **options):
        return Reply(*pieces, reasoning=THOUGHT, thinking_s=0.2, **options)

    model.servers[vendor.default_model] = name
    model.script(
        None,
        thinking(calls=[test]),
        thinking(calls=[Call("read", path="add.py")], input_tokens=990_000),
        thinking(calls=[Call("edit", path="add.py", old="a - b", new="a + b")]),
        thinking(calls=[test]),
        thinking("Fixed."),
    )
    variables = {vendor.key_variable: "k", vendor.url_variable: model.url}
    tenure = Shell(tmp_path / "home", directory, **variables)
    try:
        done = tenure("run", "fix the failing test", "--yes")
    finally:
        tenure("down")
    assert done.stdout.endswith("Fixed.\n")
    assert model.requests[-1].texts("tool")[-1] == "passed\n"
    assert "the history was compacted" in done.stderr
    assert re.search(r"\$[1-9]\.\d", done.stderr.splitlines()[-1])
    for request in model.requests:
        assert request.protocol == vendor.protocol
        assert sdk_complaint(request.protocol, request.body) is None


def test_a_model_with_no_listed_window_is_still_compacted_before_its_price_rises(
    monkeypatch, tmp_path
):
    monkeypatch.setenv("GEMINI_API_KEY", "k")
    config = load_config(tmp_path / "config.toml")
    listing = listing_of(resolve_model(config, "gemini/gemini-3.1-pro-preview"))
    budget = share_out(listing.context, 0, Settings(), dearer_from=listing.dearer_from)
    assert 0 < budget.threshold < listing.dearer_from
