"""Reading the config documents, with errors that name the file and the key."""

import difflib
import logging
import os
import re
import stat
import tomllib
from pathlib import Path
from typing import Any, TypeVar

from pydantic import (
    ValidationError,
)

from tenure import v1 as pb
from tenure.core import limits
from tenure.core.errors import TenureError
from tenure.hosting.config import Config, DirectoryConfig, Table
from tenure.hosting.vendors import VENDORS

MAX_FILE_BYTES = limits.MIB

log = logging.getLogger(__name__)


def load_config(path: Path) -> Config:
    document = _read(path)
    providers = document.setdefault("providers", {})
    for name, vendor in VENDORS.items():
        if not re.match(r"\s*(https?://|$)", os.environ.get(vendor.url_variable, "")):
            message = f"{vendor.url_variable} must be a URL that begins with http:// or https://"
            raise TenureError(pb.ERROR_REASON_BAD_CONFIG, message)
        if isinstance(providers, dict) and isinstance(given := providers.get(name, {}), dict):
            settings = vendor.settings(os.environ, given)
            if settings["base_url"] or given:
                providers[name] = settings
        if vendor.default_model and os.environ.get(vendor.key_variable or ""):
            document.setdefault("model", f"{name}/{vendor.default_model}")
    config = _validate(Config, document, path)
    if problem := next(config.rule_problems(), None):
        raise bad_config(path, problem)
    return config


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
