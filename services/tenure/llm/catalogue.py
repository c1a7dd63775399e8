"""A model's limits and prices: as the config gives them, or else as genai-prices lists them."""

from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from datetime import UTC, datetime
from functools import lru_cache, partial
from typing import TYPE_CHECKING

from yarl import URL

from tenure import v1 as pb
from tenure.core.errors import TenureError
from tenure.hosting.config import Config, Price
from tenure.hosting.models import LOOPBACK, Model, resolve_model
from tenure.hosting.vendors import VENDORS

if TYPE_CHECKING:
    from genai_prices.types import ModelInfo, Provider

Pricing = Callable[[pb.Usage], float]

# Anthropic's protocol needs a limit, thinking counts towards it, and the list has none.
ANTHROPIC_OUTPUT = 32_000
# A GPT model's listed window includes this much that only the answer may use.
GPT_OUTPUT = 128_000


@dataclass(frozen=True)
class Listing:
    """Sizes are in tokens, and 0 where they are unknown."""

    context: int = 0
    output: int = 0
    dearer_from: int = 0  # A request past this size has a higher price for all of its tokens.
    price: Pricing | None = None


def listing_of(model: Model) -> Listing:
    listed, own = (
        _listed(model.provider_name, str(model.provider.base_url), model.id),
        model.settings,
    )
    return Listing(
        context=own.context or listed.context,
        output=own.output or (ANTHROPIC_OUTPUT if model.provider.protocol == "anthropic" else 0),
        dearer_from=0 if own.context or own.price else listed.dearer_from,
        price=partial(_at, own.price) if own.price else listed.price,
    )


def preload_listings(config: Config) -> bool:
    """Look up the models that the config names, so that no session waits for the list to load.
    Return whether any has a known window."""
    names = [config.model, *(agent.model for agent in config.agents.values())]
    names += [f"{name}/{model}" for name, each in config.providers.items() for model in each.models]
    known = False
    for name in filter(None, names):
        with suppress(TenureError):
            known |= bool(listing_of(resolve_model(config, name)).context)
    return known


def require_price(model: Model) -> None:
    if listing_of(model).price is None:
        key = f'providers.{model.provider_name}.models."{model.id}".price'
        message = f"a budget in dollars needs the price of {model.name}; set {key}"
        raise TenureError(pb.ERROR_REASON_MODEL_NOT_RESOLVED, message)


@lru_cache(1024)
def _listed(provider_name: str, base_url: str, model_id: str) -> Listing:
    vendor = VENDORS.get(provider_name)
    if not (vendor and vendor.catalogue_id) and URL(base_url).host in LOOPBACK:
        return Listing()
    # The list takes a moment and 25 MB, which a process with only local models is spared.
    from genai_prices.data_snapshot import get_snapshot

    # By the address first. A gateway goes by the name that it has in the config.
    vendor_id = (vendor and vendor.catalogue_id) or provider_name
    for provider_id, url in ((None, base_url), (vendor_id, None)):
        with suppress(LookupError):
            return _listing(*get_snapshot().find_provider_model(model_id, None, provider_id, url))
    return Listing()


def _listing(provider: "Provider", info: "ModelInfo") -> Listing:
    import genai_prices

    def price(usage: pb.Usage) -> float:
        cached = usage.cache_read_tokens + usage.cache_write_tokens
        theirs = genai_prices.Usage(
            input_tokens=max(usage.input_tokens, cached),
            output_tokens=usage.output_tokens,
            cache_read_tokens=usage.cache_read_tokens,
            cache_write_tokens=usage.cache_write_tokens,
        )
        return float(info.calc_price(theirs, provider).total_price)

    context = info.context_window or 0
    if info.id.removeprefix("openai/").startswith("gpt-") and context > 2 * GPT_OUTPUT:
        context -= GPT_OUTPUT
    tiers = getattr(info.get_prices(datetime.now(UTC)).input_mtok, "tiers", [])
    dearer_from = tiers[0].start if tiers else 0
    # Where the list has no window, the model is known to take at least this much.
    return Listing(context or dearer_from, dearer_from=dearer_from, price=price)


def _at(price: Price, usage: pb.Usage) -> float:
    fresh = max(usage.input_tokens - usage.cache_read_tokens - usage.cache_write_tokens, 0)
    counts = [
        (fresh, price.input),
        (usage.output_tokens, price.output),
        (usage.cache_read_tokens, price.cache_read),
        (usage.cache_write_tokens, price.cache_write),
    ]
    return sum(count * (price.input if rate is None else rate) for count, rate in counts) / 1e6
