"""What a runner puts at a session's disposal."""

from collections.abc import Sequence
from dataclasses import dataclass

from tenure import v1 as pb
from tenure.core.permissions import Permissions
from tenure.hosting.config import ConfigFile, DirectoryConfig, load_directory_config
from tenure.runner.agent import Agent
from tenure.runner.directories import resolve_directory
from tenure.runner.sources import Surroundings
from tenure.runner.tools.base import Library
from tenure.runner.tools.toolbox import Toolbox
from tenure.store.events import Events


@dataclass(frozen=True)
class Kit:
    agent: Agent
    surroundings: Surroundings
    tools: Toolbox


@dataclass(frozen=True)
class Premises:
    config: ConfigFile
    workspace: str
    roots: Sequence[str]
    home: str
    events: Events

    def equip(self, session: pb.Session) -> Kit:
        config = self.config.current()
        directory = resolve_directory(session.directory, self.roots)
        surroundings = Surroundings(directory, self.roots, self.home, config.context)
        tools = Toolbox(
            Permissions(directory, self.home, surroundings.readable),
            config.key_variables,
            Library(session.id, self.events, surroundings.skills),
        )
        return Kit(Agent(config, load_directory_config(directory), session), surroundings, tools)

    def agent_of(self, session: pb.Session) -> Agent:
        """For any session, also one whose directory only another workspace sees."""
        if session.workspace == self.workspace:
            return self.equip(session).agent
        return Agent(self.config.current(), DirectoryConfig(), session)
