"""The config documents: their keys, their defaults, and errors that name the file and the key."""

import difflib
import logging
import os
import re
import stat
import tomllib
from collections.abc import Mapping
from pathlib import Path
from typing import Annotated, Any, Literal, Self, TypeVar

from pydantic import (
    AfterValidator,
    BaseModel,
    ConfigDict,
    Field,
    HttpUrl,
    JsonValue,
    ValidationError,
    field_validator,
    model_validator,
)
from pydantic_core import PydanticCustomError

from tenure import v1 as pb
from tenure.core import ids, limits, notes
from tenure.core.errors import TenureError
from tenure.core.family import DEFAULT_AGENT
from tenure.core.permissions import RULE

MAX_FILE_BYTES = limits.MIB

log = logging.getLogger(__name__)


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
RuleText = Annotated[str, _matching(f"(?s){RULE.pattern}", "like bash or bash(git *)")]
ServerName = Annotated[str, _matching(r"[A-Za-z0-9_-]{1,32}", "1 to 32 letters, digits, _ and -")]
Variable = Annotated[str, _matching(r"[A-Za-z_]\w*", "the name of a variable, not the key itself")]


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


class ProviderConfig(Table):
    protocol: Literal["chat", "responses", "anthropic"] = "chat"
    base_url: HttpUrl
    api_key_env: Variable | None = None
    max_output_field: Literal["max_tokens", "max_completion_tokens"] = "max_tokens"
    max_attempts: int = Field(default=6, ge=1)
    first_event_timeout_s: Seconds = 300
    idle_timeout_s: Seconds = 120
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

    @property
    def key_variables(self) -> set[str]:
        named = {provider.api_key_env for provider in self.providers.values()}
        named.update(*(server.secret_variables for server in self.mcp.values()))
        return {name for name in named if name} | {known[1] for known in KNOWN_PROVIDERS}


class DirectoryAgent(Table):
    prompt: str | None = None


class DirectoryConfig(Table):
    """A session directory's `tenure.toml`. Anyone may have written it, so it can set little."""

    agents: dict[Name, DirectoryAgent] = {}
    compaction: CompactionConfig = CompactionConfig()


# Name, key variable and default model. A key alone is enough to begin with these.
KNOWN_PROVIDERS = [
    ("openai", "OPENAI_API_KEY", "gpt-5"),
    ("anthropic", "ANTHROPIC_API_KEY", "claude-sonnet-4-5"),
]


def _known_providers(environment: Mapping[str, str]) -> dict[str, dict[str, Any]]:
    return {
        "openai": {
            # Not every server that stands in for OpenAI has Responses.
            "protocol": "chat" if environment.get("OPENAI_BASE_URL") else "responses",
            "base_url": environment.get("OPENAI_BASE_URL") or "https://api.openai.com/v1",
            "api_key_env": "OPENAI_API_KEY",
            "max_output_field": "max_completion_tokens",
        },
        "anthropic": {
            "protocol": "anthropic",
            "base_url": "https://api.anthropic.com/v1",
            "api_key_env": "ANTHROPIC_API_KEY",
        },
    }


def load_config(path: Path) -> Config:
    document = _read(path)
    providers = document.setdefault("providers", {})
    if isinstance(providers, dict):
        for name, known in _known_providers(os.environ).items():
            if isinstance(given := providers.get(name, {}), dict):
                providers[name] = known | given
    for name, variable, model in KNOWN_PROVIDERS:
        if os.environ.get(variable):
            document.setdefault("model", f"{name}/{model}")
    return _validate(Config, document, path)


def load_directory_config(directory: str) -> DirectoryConfig:
    path = Path(directory, "tenure.toml")
    return _validate(DirectoryConfig, _read(path), path)


class ConfigFile:
    """The config as the file now has it, so that an edit reaches the next run."""

    def __init__(self, path: Path) -> None:
        self._path = path
        self._version = self._stat()
        self._config = load_config(path)

    def current(self) -> Config:
        if (version := self._stat()) != self._version:
            self._version = version
            try:
                self._config = load_config(self._path)
            except TenureError as error:  # A typo must not fail every session.
                log.error("keeping the previous config: %s", error)
        return self._config

    def _stat(self) -> tuple[int, int, int] | None:
        try:
            status = self._path.stat()
        except OSError:
            return None
        return status.st_mtime_ns, status.st_size, status.st_ino


def bad_config(path: Path, problem: str) -> TenureError:
    return TenureError(pb.ERROR_REASON_BAD_CONFIG, f"{path}: {problem}")


def _read(path: Path) -> dict[str, Any]:
    try:
        status = path.stat()
        if not stat.S_ISREG(status.st_mode) or status.st_size > MAX_FILE_BYTES:
            raise bad_config(path, "is not a regular file of at most 1 MiB")
        return tomllib.loads(path.read_text(encoding="utf-8-sig"))
    except (FileNotFoundError, NotADirectoryError):
        return {}
    except OSError as error:
        raise bad_config(path, f"cannot be read: {error.strerror}") from None
    except UnicodeDecodeError:
        raise bad_config(path, "is not UTF-8; save it in that encoding") from None
    except (tomllib.TOMLDecodeError, RecursionError) as error:
        raise bad_config(path, f"is not valid TOML: {error}") from None


Document = TypeVar("Document", bound=Table)


def _validate(schema: type[Document], document: dict[str, Any], path: Path) -> Document:
    try:
        return schema.model_validate(document)
    except ValidationError as invalid:
        # A misspelt key also shows as a missing one; the misspelling is the cause.
        error = min(invalid.errors(), key=lambda error: error["type"] != "extra_forbidden")
    key = ".".join(map(str, error["loc"]))
    # Values stay out of the message: one may be a key that was pasted in the wrong place.
    if error["type"] != "extra_forbidden":
        raise bad_config(path, f"{key}: {error['msg'][0].lower()}{error['msg'][1:]}")
    if schema is DirectoryConfig and error["loc"][0] != "compaction":
        allowed = "compaction and agents.NAME.prompt"
        raise bad_config(path, f"{key}: a directory's file may set only {allowed}")
    known = {name for table in Table.__subclasses__() for name in table.model_fields} | {"mutual"}
    guesses = difflib.get_close_matches(str(error["loc"][-1]), known - {error["loc"][-1]}, n=1)
    raise bad_config(path, f"unknown key {key}" + "".join(f"; did you mean {g}?" for g in guesses))
