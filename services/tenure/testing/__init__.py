"""A scripted model behind real HTTP, for tests of anything built on Tenure.

with ScriptedModel(Reply(calls=[Call("read", path="README.md")]), "It is a library.") as model:
    (home / "config.toml").write_text(model.config())
    ...
    assert model.requests[-1].messages[-1]["role"] == "tool"
"""

from tenure.testing.model import Request, ScriptedModel
from tenure.testing.script import Call, Gate, Refusal, Reply

__all__ = ["Call", "Gate", "Refusal", "Reply", "Request", "ScriptedModel"]
