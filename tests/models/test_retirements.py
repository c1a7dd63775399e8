"""The default models and the assumed limits, against the table that litellm keeps.

genai-prices has no retirement dates and no output limits. `make test-vendors` fetches the newest
litellm for these tests, which read its table and run none of its code.
"""

import json
from datetime import date, timedelta
from importlib.util import find_spec
from pathlib import Path

import pytest

from tenure.hosting.config import ModelConfig, ProviderConfig
from tenure.hosting.models import Model
from tenure.hosting.vendors import VENDORS
from tenure.llm.catalogue import listing_of

NOTICE = timedelta(days=60)  # Time to release a new default.

pytestmark = pytest.mark.skipif(not find_spec("litellm"), reason="make test-vendors runs these")


@pytest.fixture(scope="module")
def table():
    folder = Path(find_spec("litellm").origin).parent
    return json.loads((folder / "model_prices_and_context_window_backup.json").read_bytes())


def is_current(entry):
    return entry.get("deprecation_date", "9999") > str(date.today() + NOTICE)


@pytest.mark.parametrize("name", [name for name, vendor in VENDORS.items() if vendor.default_model])
def test_a_default_model_is_current_and_has_the_limits_that_are_assumed(table, name):
    vendor = VENDORS[name]
    provider = ProviderConfig(base_url=vendor.base_url, protocol=vendor.protocol)
    listing = listing_of(Model(name, vendor.default_model, provider, ModelConfig(), ""))
    entry = table[vendor.default_model]
    assert is_current(entry)
    assert 0 < listing.context <= entry["max_input_tokens"]
    assert listing.output <= entry["max_output_tokens"]


def test_a_retired_model_would_be_noticed(table):
    assert not all(map(is_current, table.values()))
