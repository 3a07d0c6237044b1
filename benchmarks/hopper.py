"""Times each pass on the device alone, with the portable kernels and with those for Hopper.

python benchmarks/hopper.py causal softcap
python benchmarks/hopper.py causal --tune    also the pipelines that the table does not choose
"""

from __future__ import annotations

import argparse
from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial
from typing import Any
from unittest import mock

import torch
from triton.testing import do_bench
from tune import portable_kernels, training_step
from workloads import VARIANTS, WIDE

from compile_attn.lowerings import triton as lowering
from compile_attn.lowerings.triton import launcher
from compile_attn.lowerings.triton.hopper import tiles

CHANGES = [
    *({"stages": n} for n in (2, 3)),
    *({"blocks": n} for n in (1, 2, 3)),
    *({"registers": n} for n in (232, 240)),
]


def passes(name: str) -> Iterator[tuple[str, Callable[[], None]]]:
    forward, backward = lowering.forward, lowering.backward
    with (
        mock.patch.object(lowering, "forward", side_effect=forward) as forward_spy,
        mock.patch.object(lowering, "backward", side_effect=backward) as backward_spy,
    ):
        training_step(name)
    call, outputs = forward_spy.call_args.args
    yield "forward", partial(forward, call, outputs._replace(outs=outputs.outs[:1]))
    yield "backward", partial(backward, *backward_spy.call_args.args)


def microseconds(run: Callable[[], None]) -> str:
    """Replayed as a CUDA graph, so that the host's time does not count."""
    launcher.launches_for.cache_clear()
    with torch.no_grad():
        run()
        with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
            run()
    return f"{1e3 * do_bench(graph.replay, warmup=10, rep=40, return_mode='median'):.0f}"


def changed(change: dict[str, int]) -> Any:
    """`choose` still makes a pipeline shallower if it does not fit."""
    table = {
        kernel: {width: replace(pipeline, **change) for width, pipeline in by_width.items()}
        for kernel, by_width in tiles._TABLE.items()
    }
    return mock.patch.object(tiles, "_TABLE", table)


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("workloads", nargs="+", choices=list(VARIANTS | WIDE))
    parser.add_argument("--tune", action="store_true")
    args = parser.parse_args()
    if not torch.cuda.is_available() or torch.cuda.get_device_capability() != (9, 0):
        parser.error("this benchmark needs a Hopper GPU")
    print(f"{torch.cuda.get_device_name()}, microseconds")
    for name in args.workloads:
        for direction, run in passes(name):
            with portable_kernels():
                cells = [f"portable {microseconds(run)}"]
            cells.append(f"Hopper {microseconds(run)}")
            for change in CHANGES if args.tune else []:
                with changed(change):
                    cells.append(f"{change} {microseconds(run)}")
            print(f"{name} {direction}:", ", ".join(cells), flush=True)


if __name__ == "__main__":
    main()
