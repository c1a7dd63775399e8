"""Processes of the last release, beside those of this checkout."""

from pathlib import Path

from tests.support.cluster import TENURE, Cluster
from tests.support.shell import Shell

OLD_PYTHON = Path(__file__).parents[3] / ".tools/release/venv/bin/python"
OLD = [str(OLD_PYTHON), "-m", "tenure"]


class OldCluster(Cluster):
    """Each of its services is of the last release until it is upgraded."""

    def _service(self, *arguments, **options):
        service = super()._service(*arguments, **options)
        service.program = OLD
        return service


async def upgrade(service):
    """Stop the service if it runs, and start this checkout's in its place."""
    if hasattr(service, "process"):
        await service.terminate()
    service.program = TENURE
    return await service.start()


def old(shell: Shell):
    shell.command = OLD
    return shell


def operator(folder, database_url):
    return Shell(folder / "operator", folder, TENURE_DATABASE_URL=database_url)


def old_database(postgres, folder):
    old(operator(folder, url := postgres.new_database("template0")))("migrate")
    return url
