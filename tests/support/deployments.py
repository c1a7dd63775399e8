"""Deployments that share no database, and know each other as peers."""

from contextlib import ExitStack, contextmanager

from tenure.client import SyncClient
from tenure.core import limits
from tenure.store.tokens import Role
from tests.support.cluster import Cluster
from tests.support.shell import Shell


class Deployment:
    def __init__(
        self, name, folder, database_url, config, cluster_class=Cluster, with_runner=True, **options
    ):
        self.name, self.directory = name, (folder / "work").resolve()
        self.directory.mkdir(parents=True)
        self._config = f'workspace = "{name}"\n{config}'
        self.cluster = cluster_class(folder, database_url, self._config, **options)
        self.sync_service = self.cluster.new_sync().launch()
        self.runner = self.cluster.new_runner().launch() if with_runner else None

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.cluster.__exit__()

    def await_ready(self):
        self.cluster.start(runners=0)
        self.runner.await_ready()
        self.sync_service.await_ready()

    def client(self, **options):
        return self.cluster.client(**options)

    def sync(self, token=None, **options):
        return SyncClient(self.sync_service.address, token or self.cluster.token, **options)

    def shell(self, home):
        return Shell(
            home,
            self.directory,
            TENURE_ADDRESS=self.runner.address,
            TENURE_SYNC_ADDRESS=self.sync_service.address,
            TENURE_TOKEN=self.cluster.token,
        )

    def peer_token(self, workspace, project="default"):
        return self.cluster.mint(Role.PEER, project, workspace)

    def know(self, *peers, at=None, keys=""):
        """`at` is an address to reach them by in place of their own, such as a proxy's.

        `keys` are added to each one's table.
        """
        config = self._config
        for peer in peers:
            if not (token := self.cluster.home / f"{peer.name}.token").exists():
                token.write_bytes(f"\ufeff{peer.peer_token(self.name)}\r\n".encode())
            config += f'\n[peers.{peer.name}]\naddress = "{at or peer.sync_service.address}"'
            config += f'\ntoken_file = "{token.name}"\n{keys}'
        (draft := self.cluster.home / "draft").write_text(config)
        draft.replace(self.cluster.home / "config.toml")

    async def seize(self, session_id, owner, **options):
        """Take a session by force while its owner cannot be asked, which makes two owners."""
        self.know()
        try:
            return await finished(self.syncing.steal(session_id, force=True, **options))
        finally:
            self.know(owner)

    def logs(self):
        return self.cluster.logs()


@contextmanager
def deployments(postgres, folder, config, *names, **options):
    with ExitStack() as stack:
        started = [
            stack.enter_context(
                Deployment(name, folder / name, postgres.new_database(), config, **options)
            )
            for name in names
        ]
        for each in started:
            each.await_ready()
            each.know(*(other for other in started if other is not each))
        yield started


async def finished(move):
    return [progress async for progress in move][-1].session


async def history(deployment, known=None, **options):
    """The events by session, and the content."""
    logs, pieces = {}, []
    async for frame in deployment.syncing.history(known, **options):
        assert frame.ByteSize() < 4 * limits.MIB
        pieces += frame.contents
        for batch in frame.batches:
            logs.setdefault(batch.events[0].session_id, []).extend(batch.events)
    return logs, pieces
