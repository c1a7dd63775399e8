"""How a session's requests are set up: its model, prompt, tools and share of the window."""

import hashlib
import os
from collections.abc import Iterator, Sequence

from tenure import v1 as pb
from tenure.core.compaction.budget import Settings, answer_tokens, share_out
from tenure.core.compaction.meter import overhead_of
from tenure.core.family import DEFAULT_AGENT
from tenure.core.history import History
from tenure.core.permissions import Rule, Verdict
from tenure.hosting.config import Config, DirectoryConfig, PermissionsConfig
from tenure.hosting.models import Model, resolve_agent, resolve_model
from tenure.llm.protocols import PROTOCOLS
from tenure.llm.request import setup_for
from tenure.llm.tokens import count_shared


class Setup:
    """What requests share until the model, its window, the tools or the epoch change."""

    def __init__(
        self, model: Model, request: pb.RequestSetup, baseline: str, budget: pb.Budget
    ) -> None:
        self.model, self.budget = model, budget
        self.request, self._baseline = request, baseline
        self.content = request.SerializeToString()
        self.hash = hashlib.sha256(self.content).digest()

    def counted_budget(self) -> pb.Budget:
        """The budget with its overhead. Where the window is unknown, turns never ask for this."""
        if not self.budget.overhead:
            self.budget.overhead = overhead_of(self.request, self._baseline, count_shared)
        return self.budget


def model_name(config: Config, session: pb.Session) -> str:
    own = session.model or resolve_agent(config, session.agent).model
    return own or session.parent.model or config.model or ""


def lineage_of(config: Config, session: pb.Session) -> list[list[Rule]]:
    agents = [resolve_agent(config, name) for name in (*session.parent.agents, session.agent)]
    return [[*_rules(config.permissions), *_rules(agent.permissions)] for agent in agents]


def _rules(given: PermissionsConfig) -> Iterator[Rule]:
    for verdict, texts in zip(Verdict, (given.allow, given.ask, given.deny), strict=True):
        for rule in (Rule.parse(verdict, text) for text in texts):
            yield rule
            if rule.pattern and rule.pattern.startswith(("/", "~/")) and rule.tool != "bash":
                yield rule._replace(pattern=os.path.realpath(os.path.expanduser(rule.pattern)))


class Agent:
    """Holds the config documents as they were when the execution began. Later ones win."""

    def __init__(
        self,
        config: Config,
        local: DirectoryConfig,
        session: pb.Session,
        tools: Sequence[pb.ToolDefinition],
    ) -> None:
        own = {field.name: value for field, value in session.compaction.ListFields()}
        agent, tuned = (
            resolve_agent(config, session.agent),
            local.agents.get(session.agent or DEFAULT_AGENT),
        )
        self._config, self._tools = config, tools
        self._compaction = Settings(**config.compaction.given | local.compaction.given | own)
        self._prompt = (tuned and tuned.prompt) or agent.prompt
        self._setup: tuple[object, Setup] | None = None
        self.max_steps = agent.max_steps

    def setup(
        self,
        session: pb.Session,
        history: History,
        *,
        wrap_up: bool = False,
        epoch: pb.Epoch | None = None,
    ) -> Setup:
        """`epoch` is one that is about to begin."""
        name = model_name(self._config, session)
        epoch, learnt = epoch or history.epoch or pb.Epoch(), history.learnt_contexts.get(name)
        key = (name, learnt, wrap_up, epoch.baseline)
        if self._setup is None or self._setup[0] != key:
            model = resolve_model(self._config, name)
            known = [window for window in (learnt, model.settings.context) if window]
            output = model.settings.output or PROTOCOLS[model.protocol()].default_output
            budget = share_out(min(known, default=0), output, self._compaction)
            request = setup_for(model, answer_tokens(budget, output), self._prompt, self._tools)
            request.tools_disabled = wrap_up
            self._setup = key, Setup(model, request, epoch.baseline, budget)
        return self._setup[1]
