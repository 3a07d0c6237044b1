"""Time compile_attn beside its peers on a GPU, in bfloat16, on fixed workloads.

    python benchmarks/speed.py jobs --jobs 14 --json jobs.json   whole jobs, for chart.py
    python benchmarks/speed.py variants --backend triton      a suite, with our own kernels only
    python benchmarks/speed.py softcap llama --jobs 6         single workloads, compiled together
    python benchmarks/speed.py variants --without stock       a quicker round, while tuning
    python benchmarks/speed.py decode --without ours          the baselines alone

Our entry is always the plain program under `compile_attn.enable()` and `torch.compile`. The peers
are `stock` (the same without us), `flex` (FlexAttention, its block mask built beforehand and not
timed), `cudnn`, `sdpa` (PyTorch's own choice of kernel), and `fa4` if FlashAttention 4 is
installed. For the suite `models` they are the values of `attn_implementation` that compute the
model correctly. A result that disagrees with the first peer's is reported as wrong and not timed.
"""

from __future__ import annotations

import argparse
import gc
import json
import math
import os
import statistics
import sys
import warnings
from collections import defaultdict
from dataclasses import dataclass
from functools import partial
from pathlib import Path

os.environ["TORCHINDUCTOR_COMPILE_THREADS"] = "1"  # The jobs fill the cores.
os.environ["PYTORCH_NVML_BASED_CUDA_CHECK"] = "1"  # Else an import may start CUDA before the fork.

import torch
from suites.problem import DEVICE, WORKLOADS, Call, Entry, Problem
from torch import Tensor
from turns import alone, run_all

import compile_attn

OURS = "ours"


@dataclass(frozen=True)
class Result:
    times: dict[str, float]  # By pass: "forward" and, with gradients, "training".
    gib: float
    values: list[Tensor]


def prepare(entry: Entry, problem: Problem) -> dict[str, Call]:
    """The passes of an entry, compiled and warm."""
    passes: dict[str, Call] = {}
    if "forward" in problem.passes:
        passes["forward"] = torch.no_grad()(entry.call)
    if "training" in problem.passes and entry.leaves:
        out = entry.call()
        seed = torch.randn(
            out.shape,
            device=DEVICE,
            dtype=out.dtype,
            generator=torch.Generator(DEVICE).manual_seed(1),
        )
        passes["training"] = lambda: torch.autograd.grad(
            entry.call(), entry.leaves, seed, materialize_grads=True
        )
    for call in passes.values():
        for _ in range(problem.warm_ups):
            call()
    return passes


def measure(entry: Entry, problem: Problem) -> Result:
    passes = prepare(entry, problem)
    with alone():
        times = {name: problem.timer(call) for name, call in passes.items()}
    values = [passes["forward"]().clone()] if "forward" in passes else []
    before = torch.cuda.memory_allocated()
    torch.cuda.reset_peak_memory_stats()
    last = passes.get("training", passes.get("forward"))()
    gib = (torch.cuda.max_memory_allocated() - before) / 2**30
    return Result(times, gib, values + (list(last)[:5] if "training" in passes else []))


def disagreement(got: Result, first: Result, problem: Problem) -> float:
    pairs = [] if got is first else list(zip(got.values, first.values, strict=True))
    if problem.last_rows:
        want = problem.last_rows()
        pairs.append((got.values[0][..., -want.shape[-2] :, :], want))
    errors = ((a.float() - b.float()).norm() / b.float().norm().clamp(min=1e-6) for a, b in pairs)
    return max((error.nan_to_num(math.inf).item() for error in errors), default=0.0)


def describe(result: Result, problem: Problem) -> str:
    forward, training = result.times.get("forward"), result.times.get("training")
    cells = [*(f"{ms:9.3f} ms" for ms in result.times.values()), f"{result.gib:6.2f} GiB"]
    if problem.flops and forward and training:
        rates = (problem.flops / forward, 2.5 * problem.flops / max(training - forward, 1e-9))
        cells.append(" / ".join(f"{rate / 1e9:.0f}" for rate in rates) + " TFLOP/s")
    if problem.bytes_read and forward:
        cells.append(f"{problem.bytes_read / forward / 1e9:5.2f} TB/s")
    return " ".join(cells)


def run(name: str, args: argparse.Namespace) -> dict[str, dict[str, float]]:
    """Print a line for each entry, and return the times of those that were right."""
    torch.manual_seed(0)
    torch.autograd.set_multithreading_enabled(not args.one_thread)
    problem = WORKLOADS[name][1]()
    entries = {
        label: build
        for label, build in (problem.peers | {OURS: problem.ours}).items()
        if label not in args.without
    }
    first, times = None, {}
    for label, build in entries.items():
        torch._dynamo.reset()
        gc.collect()
        torch.cuda.empty_cache()
        if label == OURS:
            compile_attn.enable(backend=args.backend)
        try:
            result = measure(build(), problem)
        except Exception as error:  # One crash must not hide the other results.
            message = " ".join(str(error).split())[:120]
            print(f"{name:22} {label:15} {type(error).__name__}: {message}", flush=True)
            continue
        finally:
            if label == OURS:
                compile_attn.disable()
        first = first or result
        if (off := disagreement(result, first, problem)) > problem.tolerance:
            print(f"{name:22} {label:15} WRONG: off by {off:.2g}", flush=True)
            continue
        times[label] = result.times
        print(f"{name:22} {label:15} {describe(result, problem)}", flush=True)
    return times


def summarise(rows: dict[str, dict[str, dict[str, float]]]) -> None:
    speedups = defaultdict(list)
    for name, times in rows.items():
        for phase, ours in times.get(OURS, {}).items():
            peers = {label: t[phase] for label, t in times.items() if label != OURS}
            peers |= {"the fastest peer": min(peers.values())} if peers else {}
            for label, theirs in peers.items():
                speedups[WORKLOADS[name][0], phase, label].append((theirs / ours, name))
    for (suite, phase, label), ratios in sorted(speedups.items()):
        mean, (least, where) = statistics.geometric_mean(r for r, _ in ratios), min(ratios)
        print(f"{suite} {phase}: {mean:.2f} times {label}; least {least:.2f} ({where})")


def main() -> int:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument(
        "names",
        nargs="+",
        help=f"workloads, or the suites {sorted({suite for suite, _ in WORKLOADS.values()})}",
    )
    parser.add_argument("--backend", default="auto", help="passed to compile_attn.enable")
    parser.add_argument(
        "--without", action="append", default=[], metavar="ENTRY", help="leave an entry out"
    )
    parser.add_argument(
        "--jobs",
        type=int,
        default=1,
        help="workloads that compile side by side, and are timed alone",
    )
    parser.add_argument(
        "--one-thread", action="store_true", help="run backward in the thread that calls it"
    )
    parser.add_argument("--json", type=Path, metavar="FILE", help="write all times there")
    args = parser.parse_args()
    warnings.simplefilter("ignore")
    if unknown := set(args.names) - set(WORKLOADS) - {suite for suite, _ in WORKLOADS.values()}:
        parser.error(f"unknown: {', '.join(sorted(unknown))}")
    names = [name for name, (suite, _) in WORKLOADS.items() if {name, suite} & set(args.names)]
    print("forward, forward and backward, extra memory")
    rows = run_all(partial(run, args=args), names, args.jobs, math.inf)
    machine = f"{torch.cuda.get_device_name()}, torch {torch.__version__}"
    print(machine)
    if args.json:
        args.json.write_text(json.dumps({"machine": machine, "ms": rows}, indent=1))
    summarise(rows)
    return int(OURS not in args.without and not all(OURS in rows.get(name, {}) for name in names))


if __name__ == "__main__":
    sys.exit(main())
