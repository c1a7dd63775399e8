"""The variables that a session's commands run with."""

import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from tenure import environments
from tenure import v1 as pb
from tenure.core.family import MAX_DEPTH, is_child
from tenure.core.path_patterns import matches
from tenure.hosting.config import Config
from tenure.runner.tools.pools import FILES
from tenure.store.sessions import Sessions

# All that a command gets of the runner's own environment, beside `bash.pass_env`.
BASIC = ("PATH", "HOME", "USER", "LOGNAME", "SHELL", "TMPDIR", "TZ", "LANG", "LC_*")

# Nobody can type. An editor accepts the text as it stands, and a password prompt fails at once.
UNATTENDED = {
    "TERM": "dumb",
    "EDITOR": "true",
    "VISUAL": "true",
    "PAGER": "cat",
    # These win over the programs' config files, which the general ones above do not.
    "GIT_EDITOR": "true",
    "GIT_SEQUENCE_EDITOR": "true",
    "HGEDITOR": "true",
    "JJ_EDITOR": "true",
    "SVN_EDITOR": "true",
    "GIT_PAGER": "cat",
    "GIT_ASKPASS": "",
    "GIT_TERMINAL_PROMPT": "0",
    "GCM_INTERACTIVE": "never",
    "SSH_ASKPASS_REQUIRE": "never",
    "GH_PROMPT_DISABLED": "1",
    "DEBIAN_FRONTEND": "noninteractive",
}
# These would reach the user's own terminal or desktop, or change how Tenure's bash script runs.
DROPPED = ("*_EDITOR", "*PAGER", "*_ASKPASS", "*_TTY", "SHELLOPTS", "BASHOPTS")


@dataclass(frozen=True)
class CommandEnvironment:
    session: pb.Session
    sessions: Sessions
    config: Config

    async def variables(self) -> dict[str, str]:
        """Read for each command, since a later `tenure run` replaces what an earlier one left."""
        own = await self._of_its_run()
        passed = _matching(os.environ, self.config.bash.pass_env)
        given = passed | (_matching(os.environ, BASIC) if own is None else own)
        given = environments.without_secrets(given, self.config.key_variables, os.environ)
        dropped = _matching(given, DROPPED)
        kept = {name: value for name, value in given.items() if name not in dropped}
        # What the config names in full is meant, such as a GIT_ASKPASS that prints a token.
        named = {name: given[name] for name in self.config.bash.pass_env if name in given}
        return kept | UNATTENDED | named

    async def _of_its_run(self) -> dict[str, str] | None:
        """A subagent has the environment of the nearest session above it that has one."""
        session = self.session
        for _ in range(MAX_DEPTH + 1):
            if (own := await FILES.run(self.session.id, environments.load, session)) is not None:
                return own
            parent_id = session.parent.session_id
            parent = await self.sessions.find(parent_id) if parent_id else None
            if parent is None or not is_child(session, parent.session):
                break
            session = parent.session
        return None


def _matching(variables: Mapping[str, str], patterns: Sequence[str]) -> dict[str, str]:
    return {name: variables[name] for name in variables if any(matches(name, p) for p in patterns)}
