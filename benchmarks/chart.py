"""Draw the README's chart: our speed over stock torch.compile's, with one bar for each workload.

python benchmarks/speed.py jobs --jobs 14 --json jobs.json
python benchmarks/chart.py jobs.json docs/jobs.svg
"""

from __future__ import annotations

import argparse
import json
import statistics
from html import escape
from pathlib import Path

WIDTH, LABELS, ROW, TOP = 640, 190, 24, 40
GAIN, LOSS, INK = "#2f9e5b", "#d1453b", "#808890"  # They show on light and dark pages.


def speedups(ms: dict[str, dict[str, dict[str, float]]]) -> dict[str, float]:
    """Of the last pass of each workload that has both entries, the greatest first."""
    timed = {name: x for name, x in ms.items() if {"stock", "ours"} <= x.keys()}
    last = {
        name: [[*x[entry].values()][-1] for entry in ("stock", "ours")] for name, x in timed.items()
    }
    found = {name: stock / ours for name, (stock, ours) in last.items()}
    return dict(sorted(found.items(), key=lambda x: -x[1]))


def chart(ratios: dict[str, float], machine: str) -> str:
    unit, height = (WIDTH - LABELS - 50) / max(1, *ratios.values()), TOP + ROW * len(ratios) + 20
    mean = statistics.geometric_mean(ratios.values())
    title = f"{mean:.2f} times as fast as stock torch.compile, on average ({machine})"
    parts = [f'<text y="20" font-weight="bold">{escape(title)}</text>']
    for n, (name, ratio) in enumerate(ratios.items()):
        y, end, colour = TOP + n * ROW, LABELS + unit * ratio, GAIN if ratio >= 1 else LOSS
        parts += [
            f'<text x="{LABELS - 8}" y="{y + 13}" text-anchor="end">{escape(name)}</text>',
            f'<rect x="{LABELS}" y="{y}" width="{end - LABELS:.0f}" height="17" fill="{colour}"/>',
            f'<text x="{max(end, LABELS + unit) + 6:.0f}" y="{y + 13}">{ratio:.2f}</text>',
        ]
    parts += [
        f'<path d="M{LABELS + unit:.0f} {TOP - 6}V{height - 20}" stroke="{INK}"/>',
        f'<text x="{LABELS + unit:.0f}" y="{height - 6}" text-anchor="middle">stock</text>',
    ]
    frame = f'xmlns="http://www.w3.org/2000/svg" width="{WIDTH}" height="{height}"'
    style = f'font-family="sans-serif" font-size="13" fill="{INK}"'
    return "\n".join([f"<svg {frame} {style}>", *parts, "</svg>\n"])


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("times", type=Path, help="from speed.py --json")
    parser.add_argument("picture", type=Path)
    args = parser.parse_args()
    run = json.loads(args.times.read_bytes())
    args.picture.write_text(chart(speedups(run["ms"]), run["machine"]), encoding="utf-8")


if __name__ == "__main__":
    main()
