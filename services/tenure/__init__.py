"""Tenure runs LLM agent sessions that outlive the process, the machine and the context window."""

from pkgutil import extend_path

# In a checkout, the generated `tenure.v1` lies in another folder.
__path__ = extend_path(__path__, __name__)
