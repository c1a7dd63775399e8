"""How a session's requests are set up: its model, prompt, tools and share of the window."""

import hashlib

from tenure import v1 as pb
from tenure.core.compaction.budget import Settings, answer_tokens, share_out
from tenure.core.compaction.meter import overhead_of
from tenure.core.history import History
from tenure.hosting.config import Config, DirectoryConfig
from tenure.hosting.models import Model, resolve_model
from tenure.llm.protocols import PROTOCOLS
from tenure.llm.request import RequestBuilder, setup_for
from tenure.llm.tokens import count_shared
from tenure.runner.tools.toolbox import DEFINITIONS


class Setup:
    """What requests share until the model, its window, the tools or the epoch change."""

    def __init__(
        self, model: Model, request: pb.RequestSetup, baseline: str, budget: pb.Budget
    ) -> None:
        self.model, self.budget = model, budget
        self._request, self._baseline = request, baseline
        self.content = request.SerializeToString()
        self.hash = hashlib.sha256(self.content).digest()
        self._built_from = -1

    def counted_budget(self) -> pb.Budget:
        """The budget with its overhead. Where the window is unknown, turns never ask for this."""
        if not self.budget.overhead:
            self.budget.overhead = overhead_of(self._request, self._baseline, count_shared)
        return self.budget

    def body(self, session_id: str, history: History) -> bytes:
        """The request of the turn that has just started."""
        # Whatever changes the start of a request also ends its signatures.
        if self._built_from != history.signed_from_seq:
            self._built_from = history.signed_from_seq
            self._builder = RequestBuilder(
                self.model.name, self._request, session_id, self._baseline, self._built_from
            )
        return self._builder.body(history.messages, len(history.messages) - 1)


class Agent:
    """Holds the config documents as they were when the execution began. Later ones win."""

    def __init__(self, config: Config, local: DirectoryConfig, session: pb.Session) -> None:
        own = {field.name: value for field, value in session.compaction.ListFields()}
        self._config = config
        self._compaction = Settings(**config.compaction.given | local.compaction.given | own)
        self._prompt = local.agents.default.prompt or config.agents.default.prompt
        self._setup: tuple[object, Setup] | None = None
        self.max_steps = config.agents.default.max_steps

    def setup(
        self,
        session: pb.Session,
        history: History,
        *,
        wrap_up: bool = False,
        epoch: pb.Epoch | None = None,
    ) -> Setup:
        """`epoch` is one that is about to begin."""
        name = session.model or self._config.model or ""
        epoch, learnt = epoch or history.epoch or pb.Epoch(), history.learnt_contexts.get(name)
        key = (name, learnt, wrap_up, epoch.baseline)
        if self._setup is None or self._setup[0] != key:
            model = resolve_model(self._config, name)
            known = [window for window in (learnt, model.settings.context) if window]
            output = model.settings.output or PROTOCOLS[model.provider.protocol].default_output
            budget = share_out(min(known, default=0), output, self._compaction)
            request = setup_for(model, answer_tokens(budget, output), self._prompt, DEFINITIONS)
            request.tools_disabled = wrap_up
            self._setup = key, Setup(model, request, epoch.baseline, budget)
        return self._setup[1]
