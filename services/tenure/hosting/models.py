"""From the name of a model or an agent to what the config says of it."""

import os
import re
from collections.abc import Container
from dataclasses import dataclass, field

from tenure import v1 as pb
from tenure.core.errors import TenureError
from tenure.core.family import DEFAULT_AGENT
from tenure.core.quirks import Quirk
from tenure.home import home
from tenure.hosting.config import AgentConfig, Config, ModelConfig, ProviderConfig
from tenure.hosting.vendors import VENDORS

LOOPBACK = ("localhost", "127.0.0.1", "::1")

# What only a model's name tells. A wrong guess costs one refusal, from which the session learns.
THINKS_UNASKED = re.compile(r"gpt-[5-9]|o\d|claude-[a-z]+-[5-9]\b")
# In Chat Completions, these refuse to call tools while they reason.
NEEDS_RESPONSES = re.compile(r"gpt-(5\.[4-9]|[6-9])")
MISTRALS = re.compile(r"[sx]tral", re.IGNORECASE)  # Mistral, Devstral, Codestral, Pixtral.


@dataclass(frozen=True)
class Model:
    provider_name: str
    id: str
    provider: ProviderConfig
    settings: ModelConfig
    key: str = field(repr=False)

    @property
    def name(self) -> str:
        return f"{self.provider_name}/{self.id}"

    @property
    def thinks(self) -> bool:
        return self.settings.reasoning_effort != "none" and bool(
            self.settings.reasoning_effort or THINKS_UNASKED.match(self.id)
        )

    @property
    def quirks(self) -> set[Quirk]:
        """Those that are known before any refusal."""
        quirks = {*self.provider.quirks, *self.settings.quirks}
        if self.provider.protocol == "anthropic" or "claude" in self.id:
            quirks.add(Quirk.OWN_REASONING_ONLY)
        if MISTRALS.search(self.id):  # Their tokenizer has these rules, whoever serves them.
            quirks |= {Quirk.ALTERNATE_ROLES, Quirk.SHORT_CALL_IDS}
        if self.id.lstrip("~").startswith("anthropic/"):  # As OpenRouter names them.
            quirks.add(Quirk.CACHE_CONTROL)
        return quirks

    def protocol(self, quirks: Container[str] = ()) -> str:
        if self.provider.protocol != "auto":
            return self.provider.protocol
        swapped = Quirk.OTHER_PROTOCOL in quirks
        return "responses" if bool(NEEDS_RESPONSES.match(self.id)) != swapped else "chat"


def resolve_model(config: Config, name: str = "") -> Model:
    """An empty name means the configured model."""
    name = name or config.model or ""
    if not name:
        raise _unresolved(
            "no model is configured: set OPENAI_API_KEY or ANTHROPIC_API_KEY, "
            f"or `model` in {home() / 'config.toml'}"
        )
    provider_name, _, model_id = name.partition("/")
    if not model_id:
        raise _unresolved(f"a model is named like provider/model, not {name!r}")
    provider = config.providers.get(provider_name)
    if provider is None and provider_name in VENDORS:
        raise _unresolved(f"the model {name!r} needs {VENDORS[provider_name].url_variable}")
    if provider is None:
        raise _unresolved(
            f"the model {name!r} needs [providers.{provider_name}] in {home() / 'config.toml'}"
        )
    key = os.environ.get(provider.api_key_env, "").strip() if provider.api_key_env else ""
    if provider.api_key_env and not (key and key.isascii() and key.isprintable()):
        problem = "does not hold a key" if key else "is not set"
        raise _unresolved(
            f"{provider.api_key_env} {problem}; providers.{provider_name}.api_key_env names it"
        )
    settings = provider.models.get(model_id, ModelConfig())
    return Model(provider_name, model_id, provider, settings, key)


def resolve_agent(config: Config, name: str) -> AgentConfig:
    if agent := config.agents.get(name or DEFAULT_AGENT):
        return agent
    message = f"there is no agent {name!r} in config.toml; it has {', '.join(config.agents)}"
    raise TenureError(pb.ERROR_REASON_AGENT_NOT_RESOLVED, message)


def _unresolved(message: str) -> TenureError:
    return TenureError(pb.ERROR_REASON_MODEL_NOT_RESOLVED, message)
