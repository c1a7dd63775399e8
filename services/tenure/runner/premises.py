"""What a runner puts at a session's disposal."""

import asyncio
import os
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, replace

from tenure import v1 as pb
from tenure.core.errors import TenureError
from tenure.core.permissions import Permissions
from tenure.core.text import output_budget
from tenure.core.tool_sets import ToolSet, client_tools
from tenure.hosting.config import Config, DirectoryConfig
from tenure.hosting.config_files import ConfigFile, load_directory_config
from tenure.hosting.models import resolve_agent, resolve_model
from tenure.runner.agent import Agent, lineage_of, model_name
from tenure.runner.directories import check_directory, directory_of, resolve_directory
from tenure.runner.file_cache import FileCache, Watched
from tenure.runner.sources import Surroundings
from tenure.runner.tools.base import Library
from tenure.runner.tools.environment import CommandEnvironment
from tenure.runner.tools.mcp_pool import McpPool, SessionServers
from tenure.runner.tools.offer import Offer
from tenure.runner.tools.snapshots import Snapshots
from tenure.runner.tools.toolbox import Toolbox
from tenure.store.log import Log


@dataclass(frozen=True)
class Kit:
    """Good for a session until its agent or its client tools change."""

    basis: tuple[str, int]
    agent: Agent
    surroundings: Surroundings
    tools: Toolbox
    missing_tools: Sequence[pb.Omission]


def basis_of(session: pb.Session) -> tuple[str, int]:
    return session.agent, session.client_tools_seq


@dataclass(frozen=True)
class Premises:
    config: ConfigFile
    workspace: str
    roots: Sequence[str]
    home: str
    log: Log
    mcp: McpPool
    files: FileCache

    def directory_of(self, session: pb.Session) -> str:
        return directory_of(session, self.roots)

    async def equip(
        self, session: pb.Session, config: Config, directory: str, servers: SessionServers
    ) -> Kit:
        rules = Permissions(directory, self.home, lineage=lineage_of(config, session))
        surroundings = Surroundings(rules, self.roots, config.context, self.files)
        permissions = replace(rules, references=surroundings.readable)
        offer = Offer(permissions, config.agents, servers, await self._client_tools(session))
        tools = Toolbox(
            offer,
            permissions,
            CommandEnvironment(session, self.log.sessions, config),
            Library(session, self.log, surroundings.skills),
            Snapshots(directory, self.home) if config.snapshots else None,
            surroundings,
        )
        local = await self.files.get(_read_directory_config, f"{directory}/tenure.toml")
        agent = Agent(config, local or DirectoryConfig(), session, offer.definitions)
        return Kit(basis_of(session), agent, surroundings, tools, offer.omissions)

    async def agent_of(self, session: pb.Session) -> Agent:
        """For any session, also one whose directory only another workspace sees."""
        config = self.config.current()
        if session.workspace == self.workspace:
            directory = self.directory_of(session)
            servers = self.mcp.running(config, directory)
            return (await self.equip(session, config, directory, servers)).agent
        anywhere = Permissions("/", self.home)
        offer = Offer(anywhere, config.agents, SessionServers(), await self._client_tools(session))
        return Agent(config, DirectoryConfig(), session, offer.definitions)

    def welcome(self, wanted: pb.SessionArrived) -> pb.SessionArrived:
        """The settings that a session from elsewhere gets here."""
        config = self.config.current()
        granted = pb.SessionArrived(
            directory=resolve_directory(check_directory(wanted.directory), self.roots),
            agent=wanted.agent if wanted.agent in config.agents else "",
        )
        with suppress(TenureError):
            granted.model = wanted.model and resolve_model(config, wanted.model).name
        resolve_model(config, granted.model or resolve_agent(config, granted.agent).model or "")
        return granted

    def window_of(self, session: pb.Session) -> int:
        """The configured window of the session's model; 0 if it is unknown here."""
        config = self.config.current()
        with suppress(TenureError):
            return resolve_model(config, model_name(config, session)).settings.context or 0
        return 0

    def output_bytes(self, session: pb.Session) -> int:
        return output_budget(self.window_of(session))

    async def _client_tools(self, session: pb.Session) -> ToolSet:
        if not session.client_tools:
            return ToolSet()
        events = await self.log.events.page(session, session.client_tools_seq - 1, items=1)
        declared = [
            event.session_updated if event.seq else event.session_created for event in events
        ]
        tools = [tool for each in declared for tool in each.client_tools.tools]
        return await asyncio.to_thread(client_tools, tools)  # A schema may be large.


def _read_directory_config(path: str, _watched: Watched) -> DirectoryConfig:
    return load_directory_config(os.path.dirname(path))
