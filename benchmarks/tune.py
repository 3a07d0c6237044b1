"""Times each portable kernel over a grid of tile sizes, for the table in lowerings/triton/tiles.py.

python benchmarks/tune.py causal grouped_heads step_batch --jobs 16

Each figure is µs on the device, for the whole pass.
"""

from __future__ import annotations

import argparse
import subprocess
import sys
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, suppress
from functools import partial
from typing import Any
from unittest import mock

import torch
from suites.problem import WORKLOADS, replayed_time

from compile_attn._integration.fuse import fuse_attention
from compile_attn.lowerings import BuildError
from compile_attn.lowerings import triton as lowering
from compile_attn.lowerings.triton import hopper, tiles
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
    "packed_gqa_forward": [(16, keys, 4, stages) for keys in (32, 64, 128) for stages in (2, 3)],
}


def portable_kernels() -> AbstractContextManager[Any]:
    return mock.patch.object(hopper, "_offer", lambda *_: None)


def step(name: str) -> None:
    """With our pass and no Inductor, and with backward if there are gradients."""

    def fused(graph: torch.fx.GraphModule, inputs: Any) -> Any:
        fuse_attention(graph, "triton")
        graph.graph.eliminate_dead_code()
        graph.recompile()
        return graph

    torch.manual_seed(0)
    torch.compiler.reset()
    out = torch.compile(WORKLOADS[name][1]().program, backend=fused, dynamic=False)()
    if out.requires_grad:
        out.backward(torch.randn_like(out))


def passes(name: str) -> Iterator[tuple[str, Callable[[], object]]]:
    forward, backward = lowering.forward, lowering.backward
    with (
        mock.patch.object(lowering, "forward", side_effect=forward) as forward_spy,
        mock.patch.object(lowering, "backward", side_effect=backward) as backward_spy,
    ):
        step(name)
    call, outputs = forward_spy.call_args.args
    yield "forward", partial(forward, call, outputs._replace(outs=outputs.outs[:1]))
    if backward_spy.called:
        yield "backward", partial(backward, *backward_spy.call_args.args)


@torch.no_grad()
def microseconds(run: Callable[[], object]) -> float:
    """Replayed as a CUDA graph, so that the host's time does not count."""
    run()
    return 1e3 * replayed_time(run)


@contextmanager
def choosing(sizes: dict[str, Tiles]) -> Iterator[set[str]]:
    """Other kernels keep the table's tiles. Yields the names of all that ask."""
    asked: set[str] = set()

    def choose(table: Callable[..., list[Tiles]], kernel: str, *rest: Any) -> list[Tiles]:
        asked.add(kernel)
        return [sizes[kernel]] if kernel in sizes else table(kernel, *rest)

    tables = {
        x: partial(choose, getattr(tiles, x)) for x in ("candidates", "packed_gqa_candidates")
    }
    with portable_kernels(), mock.patch.multiple(tiles, **tables):
        yield asked


def kernels(name: str) -> Iterator[tuple[str, Callable[[], object]]]:
    """Each with the pass that it is part of."""
    with portable_kernels():
        found = list(passes(name))
    for _, run in found:
        with choosing({}) as asked, torch.no_grad():
            run()
        yield from ((kernel, run) for kernel in sorted(asked & GRID.keys()))


def attempt(kernel: str, run: Callable[[], object], size: Tiles, timed: bool) -> float | None:
    with choosing({kernel: size}), torch.no_grad(), suppress(BuildError):  # It may not fit.
        run()
        if timed:
            return microseconds(run)
    return None


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("workloads", nargs="+", choices=list(WORKLOADS), metavar="WORKLOAD")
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
        for kernel, run in kernels(name):
            sizes = [Tiles(*size) for size in GRID[kernel][part::parts]]
            times = {size: attempt(kernel, run, size, not args.compile_part) for size in sizes}
            ranked = sorted(((us, size) for size, us in times.items() if us), key=lambda x: x[0])
            cells = (f"{x.rows}x{x.columns}/{x.warps}/{x.stages} {us:.0f}" for us, x in ranked)
            if ranked:
                print(f"{name} {kernel}:", ", ".join(cells), flush=True)


if __name__ == "__main__":
    main()
