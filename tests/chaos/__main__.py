"""Run the soak and print what it did and found."""

import argparse
import asyncio
import shutil
import sys
import tempfile
from pathlib import Path

from tests.chaos.soak import soak
from tests.deployed.proxies import ProxiedCluster
from tests.support.cluster import Cluster

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--seed", type=int, default=1)
parser.add_argument("--faults", type=int, default=300)
parser.add_argument("--sessions", type=int, default=200)
parser.add_argument(
    "--no-fence", dest="fence", action="store_false", help="to see the checker fail"
)
parser.add_argument(
    "--behind-proxies",
    dest="cluster_class",
    action="store_const",
    const=ProxiedCluster,
    default=Cluster,
    help="HAProxy and PgBouncer",
)

folder = Path(tempfile.mkdtemp(prefix="tenure-chaos-"))
report = asyncio.run(soak(folder, **vars(parser.parse_args())))
for name, count in [*sorted(report.faults.items()), *sorted(report.events.items())]:
    print(f"{count:>8}  {name}")
print(*report.violations[:50], f"{len(report.violations)} violations", sep="\n")
if report.violations:
    sys.exit(f"the logs and the database are in {folder}")
shutil.rmtree(folder)
