from contextlib import AsyncExitStack

import pytest

from tests.support.chat import Chat
from tests.support.deployments import deployments


@pytest.fixture(scope="session")
def _pair(cluster_class, postgres, _model, tmp_path_factory):
    config = f"""{_model.config()}
        [providers.scripted.models.medium]
        context = 32000
        output = 2000
    """
    folder = tmp_path_factory.mktemp("pair")
    options = {"compactors": 1, "cluster_class": cluster_class}
    with deployments(postgres, folder, config, "laptop", "cloud", **options) as pair:
        yield pair
        assert not any("Traceback" in each.logs() for each in pair), [e.logs() for e in pair]


@pytest.fixture
async def pair(_pair, model):
    """Each has a `sessions` and a `syncing` client, and ends the test with no session or link."""
    async with AsyncExitStack() as stack:
        for each in _pair:
            each.sessions = await stack.enter_async_context(each.client())
            each.syncing = await stack.enter_async_context(each.sync())
        yield _pair
        for each in _pair:
            if not each.sync_service.alive:
                await each.sync_service.start()
            each.know(*(other for other in _pair if other is not each))
            await each.syncing.stop()
        for each in _pair:
            each.cluster.sql("delete from session")


@pytest.fixture
def laptop(pair):
    return pair[0]


@pytest.fixture
def cloud(pair):
    return pair[1]


@pytest.fixture
async def chat(laptop, model, directory):
    return await Chat.create(laptop.sessions, model, directory)
