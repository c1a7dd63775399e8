"""How a session's requests are set up: its model, prompt, tools and share of the window."""

import hashlib
import os
from collections.abc import Iterator, Sequence

from tenure import v1 as pb
from tenure.core import media
from tenure.core.compaction.budget import Settings, answer_tokens, share_out
from tenure.core.compaction.meter import overhead_of
from tenure.core.family import DEFAULT_AGENT
from tenure.core.files import files_in
from tenure.core.history import History
from tenure.core.permissions import Rule, Verdict
from tenure.hosting.config import Config, DirectoryConfig, PermissionsConfig
from tenure.hosting.models import Model, resolve_agent, resolve_model
from tenure.llm.catalogue import listing_of
from tenure.llm.request import setup_for, with_remedies
from tenure.llm.tokens import count_shared


class Setup:
    """What requests share until the model, its window, the tools or the epoch change."""

    def __init__(
        self,
        model: Model,
        usual: pb.RequestSetup,
        remedies: Sequence[pb.Remedy],
        baseline: str,
        budget: pb.Budget,
        compaction: Settings,
    ) -> None:
        self.model, self.budget, self.compaction = model, budget, compaction
        self._baseline = baseline
        self.usual = usual  # As it would be if nothing had been refused.
        self.request = with_remedies(usual, model, remedies)
        self.content = self.request.SerializeToString()
        self.hash = hashlib.sha256(self.content).digest()

    @property
    def uncounted_bytes(self) -> int:
        """About how much `counted_budget` has yet to count."""
        return 0 if self.budget.overhead else len(self.content) + len(self._baseline)

    def counted_budget(self) -> pb.Budget:
        """The budget with its overhead. Where the window is unknown, turns never ask for this."""
        if not self.budget.overhead:
            self.budget.overhead = overhead_of(self.request, self._baseline, count_shared)
        return self.budget


def model_name(config: Config, session: pb.Session) -> str:
    own = session.model or resolve_agent(config, session.agent).model
    return own or session.parent.model or config.model or ""


def lineage_of(config: Config, session: pb.Session) -> tuple[tuple[Rule, ...], ...]:
    agents = [resolve_agent(config, name) for name in (*session.parent.agents, session.agent)]
    return tuple((*_rules(config.permissions), *_rules(agent.permissions)) for agent in agents)


def _rules(given: PermissionsConfig) -> Iterator[Rule]:
    for verdict, texts in zip(Verdict, (given.allow, given.ask, given.deny), strict=True):
        for rule in (Rule.parse(verdict, text) for text in texts):
            yield rule
            if rule.pattern and rule.pattern.startswith(("/", "~/")) and rule.tool != "bash":
                resolved = os.path.realpath(os.path.expanduser(rule.pattern))
                yield rule._replace(pattern=f"/{resolved}")  # With `//`, it is only absolute.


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
        files: Sequence[pb.File] = (),
    ) -> Setup:
        """`epoch` is one that is about to begin, and `files` are about to be added."""
        name = model_name(self._config, session)
        epoch, learnt = epoch or history.epoch or pb.Epoch(), history.learnt_contexts.get(name)
        remedies, media_left_out = history.remedies.in_force(name), 0
        if history.media_bytes + sum(media.weights(files)) > media.REQUEST_BYTES:
            media_left_out = media.count_left_out([*map(files_in, history.messages), files])
        key = (name, learnt, wrap_up, epoch.baseline, remedies, media_left_out)
        if self._setup is None or self._setup[0] != key:
            model = resolve_model(self._config, name)
            listing = listing_of(model)
            window = min(filter(None, (learnt, listing.context)), default=0)
            budget = share_out(
                window, listing.output, self._compaction, dearer_from=listing.dearer_from
            )
            output = answer_tokens(budget, listing.output)
            usual = setup_for(model, output, self._prompt, self._tools)
            usual.tools_disabled, usual.media_left_out = wrap_up, media_left_out
            setup = Setup(model, usual, remedies, epoch.baseline, budget, self._compaction)
            self._setup = key, setup
        return self._setup[1]
