"""Times each pass on the device alone, with the portable kernels and with those for Hopper.

python benchmarks/hopper.py causal softcap
python benchmarks/hopper.py causal --tune    also the pipelines that the rules do not choose
"""

from __future__ import annotations

import argparse
from dataclasses import replace
from typing import Any
from unittest import mock

import torch
from suites.problem import WORKLOADS
from tune import microseconds, passes, portable_kernels

from compile_attn.lowerings.triton.hopper import tiles

CHANGES = [
    *({"stages": n} for n in (2, 3)),
    *({"blocks": n} for n in (1, 2, 3)),
    *({"registers": n} for n in (232, 240)),
]


def changed(change: dict[str, int]) -> Any:
    """`choose` still makes a pipeline shallower if it does not fit."""
    deepest = tiles._deepest
    return mock.patch.object(tiles, "_deepest", lambda *x: replace(deepest(*x), **change))


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("workloads", nargs="+", choices=list(WORKLOADS), metavar="WORKLOAD")
    parser.add_argument("--tune", action="store_true")
    args = parser.parse_args()
    if not torch.cuda.is_available() or torch.cuda.get_device_capability() != (9, 0):
        parser.error("this benchmark needs a Hopper GPU")
    print(f"{torch.cuda.get_device_name()}, microseconds")
    for name in args.workloads:
        for direction, run in passes(name):
            with portable_kernels():
                cells = [f"portable {microseconds(run):.0f}"]
            cells.append(f"Hopper {microseconds(run):.0f}")
            for change in CHANGES if args.tune else []:
                with changed(change):
                    cells.append(f"{change} {microseconds(run):.0f}")
            print(f"{name} {direction}:", ", ".join(cells), flush=True)


if __name__ == "__main__":
    main()
