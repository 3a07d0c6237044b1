"""For the owner of an Ascend card: compares every program and model with eager, and times some.

    python -m benchmarks.ascend

The exit status is that of the comparison.
"""

from __future__ import annotations

import argparse
import math
import os
import statistics
import subprocess
import sys
import time
from collections.abc import Callable
from pathlib import Path

import torch
from torch import Tensor

import compile_attn

Attention = Callable[[Tensor, Tensor, Tensor], Tensor]
BATCH, HEADS, HEAD_DIM = 2, 16, 128
WINDOW, DOCUMENT, PAGE = 512, 512, 128


def attention_with(edit: Callable[[Tensor, Tensor, Tensor], Tensor]) -> Attention:
    def attention(q: Tensor, k: Tensor, v: Tensor) -> Tensor:
        i, j = (torch.arange(x.shape[2], device=q.device) for x in (q, k))
        return edit(q @ k.mT * HEAD_DIM**-0.5, i[:, None], j).softmax(-1).to(v.dtype) @ v

    return attention


def causal(s: Tensor, i: Tensor, j: Tensor) -> Tensor:
    return s.masked_fill(j > i, -math.inf)


def window(s: Tensor, i: Tensor, j: Tensor) -> Tensor:
    return s.masked_fill((j > i) | (j <= i - WINDOW), -math.inf)


def left_padded(s: Tensor, i: Tensor, j: Tensor) -> Tensor:
    padding = 40 * torch.arange(BATCH, device=s.device).view(-1, 1, 1, 1)
    return s.masked_fill((j > i) | (j < padding), torch.finfo(s.dtype).min)


def alibi(s: Tensor, i: Tensor, j: Tensor) -> Tensor:
    slopes = 2 ** -torch.linspace(0.5, 8, HEADS, device=s.device).view(-1, 1, 1)
    return causal(s + slopes * (j - i), i, j)


def packed(s: Tensor, i: Tensor, j: Tensor) -> Tensor:
    return causal(s, i, j).masked_fill(i // DOCUMENT != j // DOCUMENT, -math.inf)


def unmasked(s: Tensor, i: Tensor, j: Tensor) -> Tensor:
    return s


def paged(q: Tensor, k: Tensor, v: Tensor) -> Tensor:
    """The cache is [pages, slots, heads, head_dim], and its pages are used from the last."""
    table = torch.arange(len(k) - 1, -1, -1, device=q.device).view(BATCH, -1).contiguous()
    k, v = (x[table].flatten(1, 2).transpose(1, 2) for x in (k, v))
    return attention_with(unmasked)(q, k, v)


def milliseconds(attention: Attention, operands: list[Tensor], repeats: int) -> float:
    device, times = operands[0].device, []
    for _ in range(2 + repeats):
        start = time.perf_counter()
        out = attention(*operands)
        if out.requires_grad:
            torch.autograd.grad(out, operands, out)
        torch.get_device_module(device).synchronize()
        times.append(time.perf_counter() - start)
    return 1e3 * statistics.median(times[2:])


def benchmark(device: str, length: int, repeats: int = 10) -> None:
    print(f"bfloat16, {BATCH} x {HEADS} heads x {length} x {HEAD_DIM}; training includes backward")
    print(f"{'':24}{'eager ms':>10}{'fused ms':>10}")
    compile_attn.enable("npu")
    whole, step = (BATCH, HEADS, length, HEAD_DIM), (BATCH, HEADS, 1, HEAD_DIM)
    pages = (BATCH * (length // PAGE), PAGE, HEADS, HEAD_DIM)
    edits = (causal, window, left_padded, packed, alibi)
    for name, attention, shapes in (
        *((f"training, {x.__name__}", attention_with(x), [whole] * 3) for x in edits),
        ("decoding", attention_with(unmasked), [step, whole, whole]),
        ("decoding, paged", paged, [step, pages, pages]),
    ):
        operands = [torch.randn(x, dtype=torch.bfloat16, device=device) for x in shapes]
        operands = [x.requires_grad_(shapes[0] == whole) for x in operands]
        torch.compiler.reset()
        versions = attention, torch.compile(attention, dynamic=False)
        eager, fused = (milliseconds(x, operands, repeats) for x in versions)
        print(f"{name:24}{eager:10.2f}{fused:10.2f}", flush=True)


def compare() -> int:
    command = [sys.executable, "-m", "pytest", "-q", "tests/npu"]
    root = Path(__file__).parent.parent
    return subprocess.run(command, cwd=root, env=os.environ | {"ALL_TESTS": "1"}).returncode


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--length", type=int, default=4096, help="of the timed sequences")
    parser.add_argument("--only-time", action="store_true", help="leave out the comparison")
    args = parser.parse_args()
    if not (hasattr(torch, "npu") and torch.npu.is_available()):
        sys.exit("No Ascend card was found. This needs one, with CANN and torch_npu installed.")
    print(torch.npu.get_device_name(), "with PyTorch", torch.__version__, flush=True)
    status = 0 if args.only_time else compare()
    benchmark("npu", args.length)
    return status


if __name__ == "__main__":
    sys.exit(main())
