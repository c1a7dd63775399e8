import signal
from contextlib import ExitStack

import pytest

from tenure import rpc
from tenure import v1 as pb
from tenure.testing import ScriptedModel
from tests.deployed.proxies import ProxiedCluster
from tests.support.chat import Chat
from tests.support.cluster import Cluster, Postgres

KEY = "sk-a-key-that-must-not-leak"


def pytest_addoption(parser):
    parser.addoption(
        "--behind-proxies",
        action="store_true",
        help="put the shared cluster and the soak behind HAProxy and PgBouncer",
    )


def pytest_configure():
    # A shell's background job ignores SIGINT, and so would the commands that tests interrupt.
    signal.signal(signal.SIGINT, signal.default_int_handler)
    # The tests' own clients keep gRPC's default limit, so that any response over it fails a test.
    rpc.CHANNEL_OPTIONS.remove(rpc.LARGE_RESPONSES)


def pytest_collection_modifyitems(config, items):
    """Behind proxies, leave out the tests that would meet none."""
    if config.getoption("--behind-proxies"):
        items[:] = [
            item
            for item in items
            if "cluster_class" in item.fixturenames or item.path.parent.name == "deployed"
        ]


@pytest.fixture(scope="session")
def cluster_class(request):
    return ProxiedCluster if request.config.getoption("--behind-proxies") else Cluster


@pytest.fixture(scope="session")
def postgres(tmp_path_factory):
    with Postgres(tmp_path_factory.mktemp("postgres")) as server:
        yield server


@pytest.fixture(scope="session")
def _model():
    with ScriptedModel() as model:
        model.windows.update(small=8000, medium=32_000, unlisted=6000)
        yield model


@pytest.fixture
def model(_model):
    """No test may cause a request that a strict provider would refuse."""
    yield _model
    broken = _model.broken_rules[:]
    _model.broken_rules.clear()
    _model.requests.clear()
    assert not broken


@pytest.fixture(scope="session")
def cluster(cluster_class, postgres, _model, tmp_path_factory):
    """One runner, shared by the tests that harm no process."""
    config = f"""{_model.config()}
        api_key_env = "SCRIPTED_KEY"
        max_attempts = 3
        [providers.scripted.models.small]
        context = 8000
        output = 500
        [providers.scripted.models.medium]
        context = 32000
        output = 2000
        [providers.scripted.models.priced]
        price = {{ input = 1, output = 2 }}
        [providers.impatient]
        base_url = "{_model.url}"
        max_attempts = 2
        first_event_timeout_s = 1
        idle_timeout_s = 0.3
        [providers.responses]
        protocol = "responses"
        base_url = "{_model.url}"
        [providers.anthropic]
        base_url = "{_model.url}"
        api_key_env = "SCRIPTED_KEY"
        [providers.anthropic.models.tuned]
        reasoning_effort = "high"
        headers.Anthropic-Beta = "a-feature"
        body.tools = [{{ type = "web_search", name = "web_search" }}]
        body.max_tokens = 77
        [agents.default]
        max_steps = 40
        [agents.reader]
        prompt = "Only read."
        model = "scripted/reading"
        permissions.deny = ["bash", "write"]
        [agents.ruled.permissions]
        allow = ["bash(echo *)", "edit(src/*)"]
        ask = ["skill(ask*)"]
        deny = ["bash(rm *)", "read(private)"]
        [database]
        pool_size = 2
    """
    folder = tmp_path_factory.mktemp("shared")
    keys = {"SCRIPTED_KEY": KEY, "COPY_OF_IT": KEY}
    url = postgres.new_database()
    with cluster_class(folder, url, config, compactors=1, environment=keys) as shared:
        yield shared.start(runners=1)
        assert "Traceback" not in shared.logs()
        assert KEY not in shared.logs()


@pytest.fixture
def new_cluster(postgres, model, tmp_path):
    """Starts a cluster for this test alone."""
    with ExitStack() as stack:

        def start(runners=1, config="", database_url=None, cluster_class=Cluster, **options):
            url = database_url or postgres.new_database()
            own = cluster_class(tmp_path / "cluster", url, model.config() + config, **options)
            stack.enter_context(own)
            stack.callback(check_logs, own)
            return own.start(runners)

        def check_logs(own):
            print(own.logs())
            assert "Traceback" not in own.logs()

        yield start


@pytest.fixture
def directory(tmp_path):
    (tmp_path / "work").mkdir()
    return (tmp_path / "work").resolve()


@pytest.fixture
async def client(cluster):
    async with cluster.client() as connected:
        yield connected


@pytest.fixture
async def chat(client, model, directory):
    return await Chat.create(client, model, directory)


@pytest.fixture
def new_chat(client, model, directory):
    """Makes sessions on a model with a known window, which by default prepare no summaries."""

    async def create(name="small", **settings):
        compaction = pb.CompactionSettings(**{"background": False} | settings)
        return await Chat.create(
            client, model, directory, model=f"scripted/{name}", compaction=compaction
        )

    return create
