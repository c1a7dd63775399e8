"""What an execution works with: a directory, tools, a prompt and a model."""

import platform
from collections.abc import Sequence
from functools import cached_property

from tenure.core.text import output_budget
from tenure.hosting.config import Config, load_directory_config
from tenure.hosting.models import resolve_model
from tenure.runner.directories import resolve_directory
from tenure.runner.tools.toolbox import DEFINITIONS, Toolbox
from tenure.runner.turn import Setup


class Agent:
    """Holds the config as it was when the execution began."""

    def __init__(self, config: Config, directory: str, roots: Sequence[str], home: str) -> None:
        self._config = config
        self._directory = resolve_directory(directory, roots)
        self._setup: tuple[tuple[str, bool], Setup] | None = None
        self.max_steps = config.agents.default.max_steps
        self.tools = Toolbox(self._directory, home, config.key_variables)

    def setup(self, model_name: str, *, wrap_up: bool) -> Setup:
        if self._setup is None or self._setup[0] != (model_name, wrap_up):
            model = resolve_model(self._config, model_name)
            setup = Setup(model, self._system_prompt, () if wrap_up else DEFINITIONS)
            self._setup = ((model_name, wrap_up), setup)
        return self._setup[1]

    def output_budget(self, model_name: str) -> int:
        model = self.setup(model_name, wrap_up=False).model
        return output_budget(model.limits.context or 0)

    @cached_property
    def _system_prompt(self) -> str:
        local = load_directory_config(self._directory).agents.default.prompt
        prompt = local or self._config.agents.default.prompt
        return f"{prompt}\n\nWorking directory: {self._directory}\nPlatform: {platform.system()}"
