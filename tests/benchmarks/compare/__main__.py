"""Measure agent runtimes on scripted workloads. peers/contract.py has what a driver must do."""

import argparse
import json
import os
import platform
import shlex
import signal
import sqlite3
import statistics
import subprocess
import sys
import tempfile
import time
from dataclasses import asdict
from pathlib import Path
from typing import Any

from tests.benchmarks.compare.measure import measure
from tests.benchmarks.compare.report import chart, table
from tests.benchmarks.compare.servers import HERE, BenchError, Json, trace_sink
from tests.benchmarks.compare.workloads import WORKLOADS

UV = [sys.executable, "-m", "uv"]


def output(*command: str | Path, **options: Any) -> str:
    done = subprocess.run(command, capture_output=True, text=True, check=False, **options)
    if done.returncode:
        raise BenchError(f"{Path(command[0]).name} failed: {done.stderr.strip()}")
    return str(done.stdout).strip()


def driver_command(spec: str) -> tuple[str, list[str]]:
    """Resolve LABEL=COMMAND or PEER[:VARIANT] to a label and a command."""
    label, is_command, command = spec.partition("=")
    if is_command:
        return label, shlex.split(command)
    if spec == "tenure":
        return spec, [sys.executable, str(HERE / "driver.py")]
    if spec == "tenure:traced":
        endpoint = f"OTEL_EXPORTER_OTLP_ENDPOINT={trace_sink()[1]}"
        return spec, ["env", endpoint, sys.executable, str(HERE / "driver.py")]
    name, *variant = spec.split(":")
    script = HERE / "peers" / f"{name.replace('-', '_')}_peer.py"
    if not script.exists():
        raise BenchError(f"no peer named {name}")
    # `uv run` would stay in the measured process tree, so run the script's interpreter directly.
    python = Path(sys.executable).resolve()
    output(*UV, "sync", "--compile-bytecode", "--python", python, "--script", script)
    return spec, [output(*UV, "python", "find", "--script", script), str(script), *variant]


def machine() -> Json:
    """What a reader needs to compare two runs, with the cost of one flush of the scratch disk."""
    flushes = []
    with tempfile.TemporaryFile() as file:
        for _ in range(50):
            os.pwrite(file.fileno(), os.urandom(8192), 0)
            started = time.monotonic()
            os.fdatasync(file.fileno())
            flushes.append((time.monotonic() - started) * 1000)
    return {
        "python": platform.python_version(),
        "cores": len(os.sched_getaffinity(0)),
        "fdatasync_ms": round(statistics.median(flushes), 3),
    }


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("drivers", nargs="+", metavar="DRIVER", help="PEER[:VARIANT] or LABEL=COMMAND")
    add("-w", "--workload", action="append", choices=WORKLOADS, help="repeatable; default: all")
    add("--scale", type=float, default=1, help="multiply the sessions, or a lone session's steps")
    add("--repeat", type=int, default=1, help="runs of each driver; tables show the median")
    add("--timeout", type=float, default=600, help="seconds allowed for one run of one driver")
    add("--json", type=Path, metavar="FILE", help="also write every run's figures to FILE")
    add("--chart", type=Path, metavar="FILE", help="also draw the CPU figures in FILE, as SVG")
    args = parser.parse_args()
    if args.repeat < 1 or args.scale <= 0:
        parser.error("--repeat and --scale must be positive")
    signal.signal(signal.SIGTERM, signal.default_int_handler)  # Clean up as on Ctrl-C.

    commands = dict(map(driver_command, args.drivers))
    report: Json = {"machine": machine(), "workloads": {}}
    print(", ".join(f"{key} {value}" for key, value in report["machine"].items()))
    failed = False
    for name in args.workload or WORKLOADS:
        workload = WORKLOADS[name].scaled(args.scale)
        runs: dict[str, list[Json]] = {label: [] for label in commands}
        report["workloads"][name] = asdict(workload) | {"runs": runs}
        for _ in range(args.repeat):  # Interleaved, so that drift affects every driver alike.
            for label, command in commands.items():
                try:
                    runs[label].append(measure(command, workload, args.timeout))
                except (BenchError, OSError, sqlite3.Error) as error:
                    failed = True
                    runs[label].append({"error": str(error)})
                    print(f"{label} on {name}: {error}", file=sys.stderr)
                if args.json:
                    args.json.write_text(json.dumps(report, indent=2) + "\n")
        shape = ", ".join(f"{key} {value}" for key, value in asdict(workload).items())
        print(f"\n{name}: {shape}\n\n{table(runs)}", flush=True)
    if args.chart:
        args.chart.write_text(chart(report))
    return int(failed)


if __name__ == "__main__":
    try:
        sys.exit(main())
    except BenchError as error:
        sys.exit(str(error))
    except KeyboardInterrupt:
        sys.exit(130)
