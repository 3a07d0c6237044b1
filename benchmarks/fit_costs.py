"""Measure the kernels and PyTorch's own code, and fit the cost model's rates to the times.

python benchmarks/fit_costs.py measure cuda gpu.json --jobs 14
python benchmarks/fit_costs.py measure cpu cpu.json
python benchmarks/fit_costs.py fit gpu.json cpu.json        rewrites lowerings/rates.json
"""

from __future__ import annotations

import argparse
import json
import math
import os
from collections.abc import Callable
from functools import partial
from itertools import product
from pathlib import Path
from typing import Any

os.environ["TORCHINDUCTOR_COMPILE_THREADS"] = "1"  # The jobs fill the cores.
os.environ["PYTORCH_NVML_BASED_CUDA_CHECK"] = "1"  # Else an import may start CUDA before the fork.

from costs.fit import fit
from costs.measure import KERNELS, measure, measure_host
from costs.sites import HOST_SITES, SITES, Site
from turns import run_all

RATES = Path(__file__).parent.parent / "lowerings" / "rates.json"


def jobs_for(device: str) -> dict[str, Callable[[], list[dict[str, Any]]]]:
    """Each gets a process. What needs no compiler is too quick for one of its own."""

    def run(site: Site, ways: list[tuple[str, bool]]) -> list[dict[str, Any]]:
        return [x for way in ways for x in measure(site, *way, device)]

    jobs = {}
    for site in SITES[device]:
        ways = [(entry, x) for entry in site.entries for x in (True, False) if site.trains or not x]
        for each in [ways] if site.entries[0] in KERNELS else [[way] for way in ways]:
            jobs[f"{site.name} {each}"] = partial(run, site, each)
    for site in HOST_SITES if device == "cuda" else ():
        for way in product(site.entries, (True, False)):
            jobs[f"{site} {way}"] = partial(measure_host, site, *way, device)
    return jobs


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    commands = parser.add_subparsers(dest="command", required=True)
    measuring = commands.add_parser("measure")
    measuring.add_argument("device", choices=SITES)
    measuring.add_argument("file", type=Path)
    measuring.add_argument("--jobs", type=int, default=1, help="that compile side by side")
    commands.add_parser("fit").add_argument("files", type=Path, nargs="+")
    args = parser.parse_args()
    if args.command == "measure":
        jobs = jobs_for(args.device)
        found = run_all(lambda name: jobs[name](), list(jobs), args.jobs, math.inf)
        args.file.write_text(json.dumps([x for records in found.values() for x in records]))
    else:
        fitted = fit(x for file in args.files for x in json.loads(file.read_bytes()))
        rates = json.loads(RATES.read_bytes())
        for kernel, steps in fitted.items():
            for step, own in steps.items():  # A rate that these files do not measure is kept.
                rates.setdefault(kernel, {}).setdefault(step, {}).update(own)
        RATES.write_text(json.dumps(rates, indent=1, sort_keys=True) + "\n")


if __name__ == "__main__":
    main()
