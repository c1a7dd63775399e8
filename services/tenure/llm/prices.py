"""What a request costs: by the config's price, or else by the list that genai-prices ships."""

import asyncio
from collections.abc import Callable
from contextlib import suppress
from functools import partial

from tenure import v1 as pb
from tenure.core.errors import TenureError
from tenure.hosting.config import Price
from tenure.hosting.models import LOOPBACK, Model
from tenure.hosting.vendors import VENDORS

Pricing = Callable[[pb.Usage], float]


class Prices:
    def __init__(self) -> None:
        self._listed: dict[tuple[str, str | None], Pricing | None] = {}

    async def of(self, model: Model) -> Pricing | None:
        if model.settings.price:
            return partial(_at, model.settings.price)
        key = (model.name, model.provider.base_url.host)
        if key not in self._listed:
            self._listed[key] = await asyncio.to_thread(_look_up, model)
        return self._listed[key]

    async def require(self, model: Model) -> None:
        if await self.of(model) is None:
            key = f'providers.{model.provider_name}.models."{model.id}".price'
            message = f"a budget in dollars needs the price of {model.name}; set {key}"
            raise TenureError(pb.ERROR_REASON_MODEL_NOT_RESOLVED, message)


def _at(price: Price, usage: pb.Usage) -> float:
    fresh = max(usage.input_tokens - usage.cache_read_tokens - usage.cache_write_tokens, 0)
    counts = [
        (fresh, price.input),
        (usage.output_tokens, price.output),
        (usage.cache_read_tokens, price.cache_read),
        (usage.cache_write_tokens, price.cache_write),
    ]
    return sum(count * (price.input if rate is None else rate) for count, rate in counts) / 1e6


def _look_up(model: Model) -> Pricing | None:
    built_in = model.provider_name in VENDORS
    if model.provider.base_url.host in LOOPBACK and not built_in:
        return None
    import genai_prices  # It takes a second, which a local model is spared.

    def price(provider_id: str, usage: pb.Usage) -> float:
        cached = usage.cache_read_tokens + usage.cache_write_tokens
        theirs = genai_prices.Usage(
            input_tokens=max(usage.input_tokens, cached),
            output_tokens=usage.output_tokens,
            cache_read_tokens=usage.cache_read_tokens,
            cache_write_tokens=usage.cache_write_tokens,
        )
        return float(genai_prices.calc_price(theirs, model.id, provider_id=provider_id).total_price)

    nothing, url = genai_prices.Usage(input_tokens=0), str(model.provider.base_url)
    with suppress(LookupError):
        found = genai_prices.calc_price(nothing, model.id, provider_api_url=url)
        return partial(price, found.provider.id)
    with suppress(LookupError):  # A gateway, under its vendor's name.
        found = genai_prices.calc_price(nothing, model.id, provider_id=model.provider_name)
        return partial(price, found.provider.id)
    return None
