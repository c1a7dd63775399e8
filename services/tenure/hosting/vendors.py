"""The providers that need no config: a model's name and a key are enough."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from tenure.core.quirks import Quirk


@dataclass(frozen=True)
class Vendor:
    base_url: str  # Empty if each customer has an address of their own.
    key_variable: str | None
    url_variable: str
    catalogue_id: str | None  # Its name in genai-prices.
    protocol: str = "chat"
    max_output_field: str = "max_tokens"
    quirks: tuple[Quirk, ...] = ()
    # The vendor's own SDK adds this to the address in `url_variable`, so users may leave it out.
    url_ending: str = ""
    default_model: str = ""

    def settings(self, environment: Mapping[str, str], given: Mapping[str, Any]) -> dict[str, Any]:
        """The provider's table in the config, with what the user has `given` there on top."""
        settings: dict[str, Any] = {
            "base_url": self.base_url,
            "protocol": self.protocol,
            "api_key_env": self.key_variable,
            "max_output_field": self.max_output_field,
            "quirks": list(self.quirks),
        }
        if url := environment.get(self.url_variable, "").strip():
            address, mark, query = url.partition("?")
            if not (address := address.rstrip("/")).endswith("/v1"):
                address += self.url_ending
            settings["base_url"] = address + mark + query
            if self.protocol == "responses":  # Not every server that stands in for it has that.
                settings["protocol"] = "auto"
        # The name may be the user's own choice, for a server that takes no key.
        keyless = not (self.default_model or environment.get(self.key_variable or ""))
        if "base_url" in given and keyless:
            settings["api_key_env"] = None
        return settings | dict(given)


# If several have a default model and a key, the first one's is used.
VENDORS = {
    "openai": Vendor(
        "https://api.openai.com/v1",
        "OPENAI_API_KEY",
        "OPENAI_BASE_URL",
        "openai",
        protocol="responses",
        max_output_field="max_completion_tokens",
        default_model="gpt-6.2-sol",
    ),
    "anthropic": Vendor(
        "https://api.anthropic.com/v1",
        "ANTHROPIC_API_KEY",
        "ANTHROPIC_BASE_URL",
        "anthropic",
        protocol="anthropic",
        url_ending="/v1",
        default_model="claude-sonnet-5-6",
    ),
    "azure": Vendor(
        "",
        "AZURE_OPENAI_API_KEY",
        "AZURE_OPENAI_ENDPOINT",
        "azure",
        protocol="auto",
        max_output_field="max_completion_tokens",
        url_ending="/openai/v1",
    ),
    "deepseek": Vendor(
        "https://api.deepseek.com/v1",
        "DEEPSEEK_API_KEY",
        "DEEPSEEK_BASE_URL",
        "deepseek",
        quirks=(Quirk.REASONING_CONTENT,),
    ),
    "gemini": Vendor(
        "https://generativelanguage.googleapis.com/v1beta/openai",
        "GEMINI_API_KEY",
        "GEMINI_BASE_URL",
        "google",
        quirks=(Quirk.THOUGHT_SIGNATURES,),
    ),
    "groq": Vendor(
        "https://api.groq.com/openai/v1",
        "GROQ_API_KEY",
        "GROQ_BASE_URL",
        "groq",
        url_ending="/openai/v1",
    ),
    "mistral": Vendor(
        "https://api.mistral.ai/v1",
        "MISTRAL_API_KEY",
        "MISTRAL_BASE_URL",
        "mistral",
        quirks=(Quirk.NO_STREAM_OPTIONS, Quirk.SHORT_CALL_IDS, Quirk.ALTERNATE_ROLES),
    ),
    "ollama": Vendor("http://127.0.0.1:11434/v1", None, "OLLAMA_BASE_URL", None, url_ending="/v1"),
    "openrouter": Vendor(
        "https://openrouter.ai/api/v1", "OPENROUTER_API_KEY", "OPENROUTER_BASE_URL", "openrouter"
    ),
    "xai": Vendor("https://api.x.ai/v1", "XAI_API_KEY", "XAI_BASE_URL", "x-ai"),
}
