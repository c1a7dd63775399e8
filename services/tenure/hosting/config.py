"""The config documents: their keys and their defaults."""

import re
from collections.abc import Iterator
from typing import Annotated, Any, Literal, Self

from pydantic import (
    AfterValidator,
    BaseModel,
    ConfigDict,
    Field,
    HttpUrl,
    JsonValue,
    field_validator,
    model_validator,
)
from pydantic_core import PydanticCustomError

from tenure.core import ids, notes
from tenure.core.family import DEFAULT_AGENT
from tenure.core.permissions import RULE, Rule, Verdict
from tenure.core.quirks import Quirk
from tenure.core.rule_checks import problem_of
from tenure.hosting.vendors import VENDORS


def _matching(pattern: str, expected: str) -> AfterValidator:
    def check(value: str) -> str:
        if not re.fullmatch(pattern, value):
            raise PydanticCustomError("pattern", "must be {expected}", {"expected": expected})
        return value

    return AfterValidator(check)


Seconds = Annotated[float, Field(gt=0, le=86_400)]
Address = Annotated[str, _matching(r"[^\s/]+:\d{1,5}", "a host and a port, like 127.0.0.1:7443")]
Dollars = Annotated[float, Field(ge=0, allow_inf_nan=False)]
Tokens = Annotated[int, Field(ge=0, lt=2**31)]
Folder = Annotated[str, _matching(r"[/~][^\0]*", "an absolute path")]
HeaderName = Annotated[str, _matching(r"[A-Za-z0-9_-]+", "the name of a header")]
HeaderValue = Annotated[str, _matching(r"[ -~]*", "printable ASCII")]
ModelName = Annotated[str, _matching(r"[^/]+/.+", "named like provider/model")]
Name = Annotated[str, _matching(ids.NAME.pattern, "1 to 128 letters, digits and _ . : -")]
QuirkName = Annotated[Quirk, Field(strict=False)]
RuleText = Annotated[str, _matching(f"(?s){RULE.pattern}", "like bash or bash(git *)")]
ServerName = Annotated[str, _matching(r"[A-Za-z0-9_-]{1,32}", "1 to 32 letters, digits, _ and -")]
Variable = Annotated[str, _matching(r"[A-Za-z_]\w*", "the name of a variable, not the key itself")]
VariablePattern = Annotated[str, _matching(r"[\w*]+", "the name of a variable, which may have *")]


class Table(BaseModel):
    model_config = ConfigDict(extra="forbid", frozen=True, strict=True, defer_build=True)


class Price(Table):
    """Dollars for a million tokens. The cache's are those of the input, unless given."""

    input: Dollars
    output: Dollars
    cache_read: Dollars | None = None
    cache_write: Dollars | None = None


class ModelConfig(Table):
    context: Annotated[int, Field(ge=1024)] | None = None
    output: Annotated[int, Field(gt=0, lt=2**31)] | None = None
    reasoning_effort: str = ""
    headers: dict[HeaderName, HeaderValue] = {}
    body: dict[str, JsonValue] = {}
    price: Price | None = None
    quirks: list[QuirkName] = []


class ProviderConfig(Table):
    protocol: Literal["chat", "responses", "anthropic", "auto"] = "auto"
    base_url: HttpUrl
    api_key_env: Variable | None = None
    max_output_field: Literal["max_tokens", "max_completion_tokens"] = "max_tokens"
    max_attempts: int = Field(default=6, ge=1)
    first_event_timeout_s: Seconds = 300
    idle_timeout_s: Seconds = 300
    ping_timeout_s: Seconds = 1800
    quirks: list[QuirkName] = []
    models: dict[str, ModelConfig] = {}


class PermissionsConfig(Table):
    allow: list[RuleText] = []
    ask: list[RuleText] = []
    deny: list[RuleText] = []


class AgentConfig(Table):
    description: str = ""
    prompt: str = notes.SYSTEM_PROMPT
    model: ModelName | None = None
    max_steps: int = Field(default=500, ge=1)
    permissions: PermissionsConfig = PermissionsConfig()


class McpConfig(Table):
    command: list[str] = []
    env: dict[Variable, str] = {}
    secret_env: list[Variable] = []
    url: HttpUrl | None = None
    headers: dict[HeaderName, HeaderValue] = {}
    token_env: Variable | None = None
    timeout_s: Seconds = 120
    start_timeout_s: Seconds = 20

    @model_validator(mode="after")
    def _has_one_transport(self) -> Self:
        if bool(self.command) == bool(self.url):
            raise PydanticCustomError("transport", "needs either `command` or `url`")
        return self

    @property
    def secret_variables(self) -> list[str]:
        return [*self.secret_env, self.token_env] if self.token_env else self.secret_env


class AttachmentsConfig(Table):
    allow_urls: list[HttpUrl] = []


class KeepConfig(Table):
    tokens: Tokens | None = None


class CompactionConfig(Table):
    """What is not set here is left to an earlier document, or to the default."""

    auto: bool | None = None
    background: bool | None = None
    buffer: Tokens | None = None
    keep: KeepConfig = KeepConfig()

    @property
    def given(self) -> dict[str, Any]:
        flat = self.model_dump(exclude={"keep"}) | {"keep_tokens": self.keep.tokens}
        return {key: value for key, value in flat.items() if value is not None}


class BashConfig(Table):
    pass_env: list[VariablePattern] = []


class ContextConfig(Table):
    skills: list[Folder] = []
    references: dict[Name, Folder] = {}


class RunnerConfig(Table):
    capacity: int = Field(default=2000, ge=1, le=1_000_000)
    drain_s: Seconds = 20
    roots: list[str] = []


class OwnershipConfig(Table):
    lease_ms: int = Field(default=30_000, ge=1000, le=3_600_000)


class DatabaseConfig(Table):
    pool_size: int = Field(default=8, ge=1)


class DialledTls(Table):
    """Paths are from the home folder."""

    server_name: str = ""
    ca_file: str = ""
    cert_file: str = ""
    key_file: str = ""


class TlsConfig(DialledTls):
    """For listening, and for calls between the services."""

    cert_file: str = Field(min_length=1)
    key_file: str = Field(min_length=1)
    mutual: bool = False

    @model_validator(mode="after")
    def _can_check_callers(self) -> Self:
        if self.mutual and not self.ca_file:
            raise PydanticCustomError("authority", "needs `ca_file` if it is mutual")
        return self


class PeerConfig(Table):
    address: Address
    token_file: str
    project: Name = "default"
    tls: DialledTls | None = None


class SyncConfig(Table):
    listen: Address | None = None  # For the local stack.


class Config(Table):
    """`$TENURE_HOME/config.toml`."""

    model: ModelName | None = None
    workspace: Name | None = None
    providers: dict[str, ProviderConfig] = {}
    agents: dict[Name, AgentConfig] = {DEFAULT_AGENT: AgentConfig()}
    permissions: PermissionsConfig = PermissionsConfig()
    mcp: dict[ServerName, McpConfig] = {}
    attachments: AttachmentsConfig = AttachmentsConfig()
    bash: BashConfig = BashConfig()
    snapshots: bool = True
    tls: TlsConfig | None = None
    mesh: bool = False
    peers: dict[Name, PeerConfig] = {}
    sync: SyncConfig = SyncConfig()
    compaction: CompactionConfig = CompactionConfig()
    context: ContextConfig = ContextConfig()
    runner: RunnerConfig = RunnerConfig()
    ownership: OwnershipConfig = OwnershipConfig()
    database: DatabaseConfig = DatabaseConfig()

    @field_validator("agents")
    @classmethod
    def _has_the_default(cls, agents: dict[str, AgentConfig]) -> dict[str, AgentConfig]:
        return {DEFAULT_AGENT: AgentConfig()} | agents

    def rule_problems(self) -> Iterator[str]:
        """For each permission rule that can match nothing: its key, its text and why."""
        tables = {f"agents.{name}.": agent.permissions for name, agent in self.agents.items()}
        for prefix, table in {"": self.permissions, **tables}.items():
            for verdict in Verdict:
                for text in getattr(table, key := verdict.name.lower()):
                    if why := problem_of(Rule.parse(verdict, text), self.agents, self.mcp):
                        yield f"{prefix}permissions.{key}: {text} can match nothing: {why}"

    @property
    def key_variables(self) -> set[str]:
        named = {provider.api_key_env for provider in self.providers.values()}
        named.update(*(server.secret_variables for server in self.mcp.values()))
        named.update(vendor.key_variable for vendor in VENDORS.values())
        return {name for name in named if name}


class DirectoryAgent(Table):
    prompt: str | None = None


class DirectoryConfig(Table):
    """A session directory's `tenure.toml`. Anyone may have written it, so it can set little."""

    agents: dict[Name, DirectoryAgent] = {}
    compaction: CompactionConfig = CompactionConfig()
