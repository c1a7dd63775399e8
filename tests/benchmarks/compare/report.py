"""Figures as a table, and as a chart."""

import html
import statistics

from tests.benchmarks.compare.measure import EDGE_STEPS
from tests.benchmarks.compare.servers import Json

COLUMNS = {
    "steps_per_s": "steps/s",
    "cpu_ms": "CPU ms/step",
    "postgres_cpu_ms": "of it Postgres",
    "gap_p50_ms": "gap p50 ms",
    "gap_p99_ms": "gap p99 ms",
    "gap_first_ms": f"first {EDGE_STEPS}",
    "gap_last_ms": f"last {EDGE_STEPS}",
    "rss_mb": "RSS MB",
    "db_bytes": "DB B/step",
    "wal_bytes": "WAL B/step",
    "commits": "commits/step",
}


def table(runs: dict[str, list[Json]]) -> str:
    """A Markdown table of each driver's medians."""
    keys = [key for key in COLUMNS if any(key in run for rs in runs.values() for run in rs)]
    rows = [["driver", *(COLUMNS[key] for key in keys)]]
    for label, results in runs.items():
        if any("error" in run for run in results):
            rows.append([f"{label} FAILED", *("-" for _ in keys)])
            continue
        medians = [statistics.median(run[key] for run in results) for key in keys]
        rows.append([label, *(f"{m:.{2 if m < 10 else 1 if m < 100 else 0}f}" for m in medians)])
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    rows.insert(1, ["-" * widths[0], *("-" * (width - 1) + ":" for width in widths[1:])])
    return "\n".join(
        "| " + " | ".join([row[0].ljust(widths[0]), *map(str.rjust, row[1:], widths[1:])]) + " |"
        for row in rows
    )


def chart(report: Json) -> str:
    """An SVG of each driver's median CPU a step. Each workload has a scale of its own."""
    shapes, y = [], 24
    for name, workload in report["workloads"].items():
        runs = {
            label: rs for label, rs in workload["runs"].items() if all("cpu_ms" in r for r in rs)
        }
        medians = {label: statistics.median(r["cpu_ms"] for r in rs) for label, rs in runs.items()}
        shapes.append(f'<text x="12" y="{y}" font-weight="bold">{name}: CPU ms a step</text>')
        for label, value in sorted(medians.items(), key=lambda item: item[1]):
            y, width = y + 20, 440 * value / max(medians.values())
            colour = "#1a7f64" if label == "tenure" else "#a8b0b8"
            shapes += [
                f'<text x="120" y="{y}" text-anchor="end">{html.escape(label)}</text>',
                f'<rect x="128" y="{y - 12}" width="{width:.0f}" height="15" fill="{colour}"/>',
                f'<text x="{134 + width:.0f}" y="{y}">{value:.3g}</text>',
            ]
        y += 34
    size = f'width="620" height="{y - 20}"'
    opening = (
        f'<svg xmlns="http://www.w3.org/2000/svg" {size} font-family="sans-serif" font-size="13">'
    )
    return "\n".join([opening, f'<rect {size} fill="white"/>', *shapes, "</svg>\n"])
