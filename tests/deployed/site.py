"""Runs containers' commands as processes. Each host name becomes an address on loopback, so ports
stay as they are, and each folder of the image becomes one of the test's."""

import asyncio
import random
import re
from contextlib import ExitStack

from psycopg.conninfo import conninfo_to_dict, make_conninfo

from tenure import v1 as pb
from tenure.hosting.config_files import load_config
from tenure.rpc import bearer, open_channel
from tenure.testing import Call, Reply
from tenure.v1.sync_service_pb2_grpc import SyncServiceStub
from tests.deployed.programs import DEPLOY
from tests.support.chat import Chat, fill
from tests.support.cluster import Service, clean_environment
from tests.support.shell import Shell

DOCKERFILE = (DEPLOY / "Dockerfile").read_text()
IMAGE_ENVIRONMENT = dict(re.findall(r"(?m)^ENV (\w+)=(\S+)", DOCKERFILE))
HOME = IMAGE_ENVIRONMENT["TENURE_HOME"]


class Site(ExitStack):
    def __init__(self, folder, database_url, hosts):
        super().__init__()
        self.folder, self._database = folder, conninfo_to_dict(database_url)
        network = "127.{}.{}".format(*random.SystemRandom().sample(range(1, 255), 2))
        self.hosts = {name: f"{network}.{n}" for n, name in enumerate(hosts, 1)}
        self.workspace = folder / "workspace"
        self.workspace.mkdir()
        self.services = {}

    def localize(self, text, container):
        names = "|".join(self.hosts)
        text = re.sub(
            rf"\b({names})(?=:\d)|(?<=--advertise=)({names})$", lambda m: self.hosts[m[0]], text
        )
        text = text.replace("0.0.0.0", self.hosts[container])
        text = text.replace("/workspace", str(self.workspace))
        return re.sub(f"{HOME}|/etc/tenure", lambda m: f"{self.folder}/{container}{m[0]}", text)

    def mount(self, container, path, text):
        file = self.folder / container / path.lstrip("/")
        file.parent.mkdir(parents=True, exist_ok=True)
        file.write_text(self.localize(text, container))

    def config_of(self, container):
        return load_config(self.folder / container / HOME.lstrip("/") / "config.toml")

    def run(self, container, arguments, environment):
        """A command that ends. Returns what it printed."""
        shell = Shell(self.folder, self.workspace, **self._environment(container, environment))
        return shell(*arguments)

    def launch(self, container, arguments, environment):
        # Loopback needs neither, but the address in the file does.
        assert self.config_of(container).tls or self.config_of(container).mesh
        verb, role, *options = (self.localize(each, container) for each in arguments)
        assert verb == "serve"
        environment = clean_environment() | self._environment(container, environment)
        service = Service(role, None, options, environment, self.folder / f"{container}.log")
        self.services[container] = service.launch()
        self.callback(service.kill)

    def await_ready(self):
        for service in self.services.values():
            service.await_ready()

    async def stop(self):
        """Runners first, and each must end in order."""
        for runners in (True, False):
            turn = [each for each in self.services.values() if (each.role == "runner") is runners]
            await asyncio.gather(*(service.terminate() for service in turn))
        for log in self.folder.glob("*.log"):
            assert "Traceback" not in log.read_text()

    def _environment(self, container, given):
        environment = {
            name: self.localize(value, container)
            for name, value in (IMAGE_ENVIRONMENT | given).items()
        }
        place = {"host": self._database["host"], "dbname": self._database["dbname"]}
        url = make_conninfo(given["TENURE_DATABASE_URL"], **place)
        return environment | {"TENURE_DATABASE_URL": url}


def keys_for(model):
    return {"OPENAI_API_KEY": "sk-scripted", "OPENAI_BASE_URL": model.url}


async def work(client, model, directory):
    """A session that needs a runner, the ownership service and the compaction service."""
    chat = await Chat.create(client, model, directory, model="openai/unlisted")
    chat.script(Reply(calls=[Call("bash", command="echo here > made")]), "done")
    assert await chat.run() == "done"
    assert (directory / "made").read_text() == "here\n"
    await fill(chat, 40_000)  # More than the window.
    await fill(chat, 10)
    assert "compaction" in await chat.kinds()
    return chat


async def workspace_of_sync(address, token, tls=None):
    async with open_channel(address, tls) as channel:
        status = SyncServiceStub(channel).GetSyncStatus
        return (await status(pb.GetSyncStatusRequest(), metadata=bearer(token))).workspace
