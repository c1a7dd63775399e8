"""Config files as people save and mistype them."""

import os

import pytest

from tenure.client import TenureError
from tenure.hosting.config_files import ConfigFile, load_config, load_directory_config
from tenure.hosting.models import resolve_model

SAMPLE = """\
model = "local/org/small"

[providers.local]
protocol = "chat"
base_url = "http://127.0.0.1:8080/v1"
idle_timeout_s = 5

[providers.local.models."org/small"]
context = 32000

[agents.default]
prompt = '''Two
lines'''
"""


@pytest.fixture
def path(tmp_path, monkeypatch):
    for name in ("OPENAI_API_KEY", "OPENAI_BASE_URL", "ANTHROPIC_API_KEY"):
        monkeypatch.delenv(name, raising=False)
    return tmp_path / "config.toml"


@pytest.mark.parametrize("mark", ["", "\ufeff"])
@pytest.mark.parametrize("line_end", ["\n", "\r\n", "\r"])
def test_a_byte_order_mark_and_any_line_end_are_read_alike(path, mark, line_end):
    path.write_bytes((mark + SAMPLE.replace("\n", line_end)).encode())
    config = load_config(path)
    model = resolve_model(config)
    assert (model.id, model.settings.context, model.provider.idle_timeout_s) == (
        "org/small",
        32000,
        5,
    )
    assert config.agents["default"].prompt == "Two\nlines"


@pytest.mark.parametrize(
    ("old", "new", "problem"),
    [
        ("base_url", "baseurl", "unknown key providers.local.baseurl; did you mean base_url?"),
        ("32000", '"big"', "providers.local.models.org/small.context: input should be a valid int"),
        ('"chat"', '"smoke"', "providers.local.protocol: input should be 'chat'"),
        ("http://", "", "providers.local.base_url: "),
        ("local/org/small", "small", "model: must be named like provider/model"),
        ("idle_timeout_s = 5", 'api_key_env = "sk-secret"', "providers.local.api_key_env: must be"),
        ("= 32000", "32000", "is not valid TOML: Expected '=' after a key"),
    ],
)
def test_a_mistake_names_the_file_and_the_key(path, old, new, problem):
    path.write_text(SAMPLE.replace(old, new))
    with pytest.raises(TenureError) as error:
        load_config(path)
    assert str(error.value).startswith(f"{path}: {problem}")
    assert "sk-secret" not in str(error.value)


def test_another_encoding_and_a_pipe_are_named(path):
    path.write_text(SAMPLE, encoding="utf-16")
    with pytest.raises(TenureError, match="is not UTF-8"):
        load_config(path)
    os.mkfifo(path.with_name("tenure.toml"))
    with pytest.raises(TenureError, match="not a regular file"):
        load_directory_config(str(path.parent))


def test_a_known_provider_is_overridden_key_by_key(path, monkeypatch):
    monkeypatch.setenv("ANTHROPIC_API_KEY", "key\n")
    path.write_text("providers.anthropic.max_attempts = 2")
    model = resolve_model(load_config(path))
    assert (model.provider_name, model.key, model.provider.max_attempts) == ("anthropic", "key", 2)
    with pytest.raises(TenureError, match="OPENAI_API_KEY is not set"):
        resolve_model(load_config(path), "openai/any")


def test_a_running_service_keeps_its_config_through_a_bad_edit(path):
    path.write_text('model = "a/first"')
    config = ConfigFile(path)
    path.write_text("model = ")
    assert config.current().model == "a/first"
    path.write_text('model = "a/second"')
    assert config.current().model == "a/second"
