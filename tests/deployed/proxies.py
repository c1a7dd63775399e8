"""A cluster with HAProxy in front of every service, and PgBouncer in front of Postgres."""

import re
import time
from collections import defaultdict
from contextlib import ExitStack, contextmanager

from psycopg.conninfo import conninfo_to_dict

from tenure.cli.stack.ports import free_addresses
from tenure.cli.stack.postgres import _disguise
from tests.deployed.programs import DEPLOY, listening, program
from tests.support.cluster import SERVING, Cluster, health_of

# Fewer connections than the services hold, so that each is passed from one to another.
PGBOUNCER = """
[databases]
* = host={socket_folder} user=tenure
[pgbouncer]
listen_addr = {host}
listen_port = {port}
unix_socket_dir =
auth_type = any
pool_mode = transaction
default_pool_size = 4
server_round_robin = 1
server_login_retry = 1
"""


@contextmanager
def pgbouncer(folder, database_url):
    """Yields the URL of the same database by way of it."""
    [address], settings = free_addresses(1), conninfo_to_dict(database_url)
    host, port = address.split(":")
    path = folder / "pgbouncer.ini"
    path.write_text(PGBOUNCER.format(socket_folder=settings["host"], host=host, port=port))
    not_as_root, _ = _disguise()
    with listening([*not_as_root, program("pgbouncer"), path], address, folder / "pgbouncer.log"):
        yield f"postgresql://tenure@{address}/{settings['dbname']}"


def haproxy(folder, config, address):
    (path := folder / "haproxy.cfg").write_text(config)
    return listening([program("haproxy"), "-db", "-f", path], address, folder / "haproxy.log")


class ProxiedCluster(Cluster):
    """Each service's `address` is the balancer's. Only runners that `start` sees are behind it."""

    def __init__(self, folder, database_url, config, *, idle_timeout="1h", **options):
        folder.mkdir(parents=True, exist_ok=True)
        self._proxies, self._idle_timeout = ExitStack(), idle_timeout
        self._for_clients, self._for_services = free_addresses(2)
        self.backends = defaultdict(list)
        pooled_url = self._proxies.enter_context(pgbouncer(folder, database_url))
        super().__init__(folder, pooled_url, config, **options)

    def __exit__(self, *_):
        super().__exit__()
        self._proxies.close()

    def start(self, runners):
        for _ in range(runners):
            self._launched.append(self.new_runner().launch())
        self._proxies.enter_context(haproxy(self.folder, self._balancing(), self._for_services))
        super().start(runners=0)
        while runners and health_of(self._for_clients) != SERVING:
            time.sleep(0.01)
        return self

    def _service(self, role, address, arguments, environment=None):
        self.backends[role].append(address)
        entrance = self._for_clients if role in ("runner", "sync") else self._for_services
        return super()._service(role, entrance, arguments, environment)

    def _balancing(self):
        """The Compose file's balancer, with this cluster's addresses."""

        def backend(match):
            servers = enumerate(self.backends[match[2]])
            return match[1] + "".join(f"    server s{n} {address}\n" for n, address in servers)

        config = (DEPLOY / "compose/haproxy.cfg").read_text()
        config = re.sub(r"(?m)^(backend (\w+)\n)(    server .*\n)+", backend, config)
        config = config.replace("0.0.0.0:7441", self._for_clients)
        config = config.replace("0.0.0.0:7442", self._for_services)
        return re.sub(r"(timeout (client|server)) \w+", rf"\1 {self._idle_timeout}", config)
