"""Times each portable kernel over a grid of tile sizes, for the table in lowerings/triton/tiles.py.

python benchmarks/tune.py causal grouped_heads --jobs 16
"""

from __future__ import annotations

import argparse
import subprocess
import sys
from collections.abc import Iterator
from contextlib import AbstractContextManager
from functools import partial
from typing import Any
from unittest import mock

import torch
from triton.testing import do_bench
from workloads import VARIANTS, WIDE

from compile_attn._fuse import fuse_attention
from compile_attn.lowerings import BuildError
from compile_attn.lowerings.triton import hopper, tiles
from compile_attn.lowerings.triton.launcher import Launcher
from compile_attn.lowerings.triton.tiles import Tiles

GRID = {  # Rows, columns, warps and stages.
    "forward": [
        (64, 64, 4, 2),
        (64, 64, 4, 3),
        (64, 128, 4, 2),
        (128, 64, 4, 2),
        (128, 64, 8, 2),
        (128, 64, 8, 3),
        (128, 128, 8, 3),
    ],
    "backward_queries": [
        (64, 32, 4, 3),
        (64, 64, 4, 2),
        (64, 64, 4, 3),
        (128, 32, 8, 3),
        (128, 64, 8, 3),
    ],
    "backward_keys": [
        (32, 64, 4, 3),
        (32, 64, 4, 4),
        (32, 128, 8, 3),
        (64, 64, 4, 2),
        (64, 64, 4, 3),
        (64, 64, 8, 2),
        (64, 128, 8, 3),
    ],
    "backward_dense": [
        (64, 64, 4, 2),
        (64, 64, 4, 3),
        (64, 128, 4, 2),
        (128, 64, 8, 3),
        (128, 128, 8, 2),
    ],
}


def portable_kernels() -> AbstractContextManager[Any]:
    return mock.patch.object(hopper, "_offer", lambda *_: None)


def training_step(name: str) -> None:
    """With our pass and no Inductor."""

    def fused(graph: torch.fx.GraphModule, inputs: Any) -> Any:
        fuse_attention(graph, "triton")
        graph.graph.eliminate_dead_code()
        graph.recompile()
        return graph

    torch.manual_seed(0)
    torch.compiler.reset()
    workload = (VARIANTS | WIDE)[name]()
    out = torch.compile(workload.program, backend=fused, dynamic=False)(*workload.inputs)
    out.backward(torch.randn_like(out))


def launches(name: str) -> Iterator[tuple[str, tuple[Any, ...]]]:
    """Each kernel of one training step, with the arguments of its `Launcher.run`."""

    run = Launcher.run
    with (
        portable_kernels(),
        mock.patch.object(Launcher, "run", autospec=True, side_effect=run) as spy,
    ):
        training_step(name)
    for call in spy.call_args_list:
        yield call.args[1].__name__, call.args


def attempt(arguments: tuple[Any, ...], size: Tiles, timed: bool) -> float | None:
    launch = partial(Launcher.run, *arguments)
    arguments[0].known.clear()
    with mock.patch.object(tiles, "candidates", lambda *_: [size]):
        try:
            launch()
        except BuildError:  # Too large for the shared memory.
            return None
        return float(do_bench(launch, warmup=3, rep=12, return_mode="median")) if timed else None


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("workloads", nargs="+", choices=list(VARIANTS | WIDE))
    parser.add_argument(
        "--jobs", type=int, default=0, help="processes that fill the compile cache first"
    )
    parser.add_argument("--compile-part", type=int, nargs=2, help=argparse.SUPPRESS)
    args = parser.parse_args()
    parts = max(1, args.jobs // len(args.workloads))
    command = [sys.executable, __file__]
    helpers = [
        subprocess.Popen([*command, name, "--compile-part", str(part), str(parts)])
        for name in args.workloads * bool(args.jobs)
        for part in range(parts)
    ]
    for helper in helpers:
        helper.wait()
    part, parts = args.compile_part or (0, 1)
    for name in args.workloads:
        for kernel, arguments in launches(name):
            sizes = [Tiles(*size) for size in GRID[kernel][part::parts]]
            times = {size: attempt(arguments, size, timed=not args.compile_part) for size in sizes}
            ranked = sorted(((ms, size) for size, ms in times.items() if ms), key=lambda x: x[0])
            cells = (f"{x.rows}x{x.columns}/{x.warps}/{x.stages} {ms:.3f}" for ms, x in ranked)
            if ranked:
                print(f"{name} {kernel}:", ", ".join(cells), flush=True)


if __name__ == "__main__":
    main()
