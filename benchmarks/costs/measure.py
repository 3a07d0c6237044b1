"""Times each site of `sites`, at each size, in each way that it can run."""

from __future__ import annotations

import time
import timeit
import warnings
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any
from unittest import mock

import torch
from costs.fit import portable_only
from costs.sites import SHAPES, Shape, Site
from torch import Tensor, fx
from torch.nn.attention import SDPBackend, sdpa_kernel
from turns import alone

import compile_attn
from compile_attn._integration import competition, fuse
from compile_attn._ir.original import Original
from compile_attn._ir.serial import dumps
from compile_attn._switch import fusing_all

KERNELS = {
    "cudnn": SDPBackend.CUDNN_ATTENTION,
    "flash": SDPBackend.FLASH_ATTENTION,
    "efficient": SDPBackend.EFFICIENT_ATTENTION,
}
_LAYERS = (1, 7)
_HEAD_START_CYCLES = 4_000_000  # The GPU spins so long, and then finds all its work queued.


def measure(site: Site, entry: str, is_training: bool, device: str) -> list[dict[str, Any]]:
    """A record for each shape, with its time and with what the cost model sees of it."""
    timer, program = _on_gpu if device == "cuda" else _on_cpu, site.program
    # The first has no two sizes alike, or Dynamo would take them for one.
    shapes = site.only_at or [Shape(3, 5, 136, 152), *SHAPES[device]]
    if entry in KERNELS:
        shapes = [x for x in shapes if _supports(entry, site, site.inputs(x, device, is_training))]
    with _running(site, entry, is_training, device, shapes) as records:
        if entry not in KERNELS:
            program = torch.compile(program, dynamic=not site.only_at)
            for record in records:
                record["original"]["lengths_vary"] = not site.only_at
        for shape in shapes:
            _step(program, site.inputs(shape, device, is_training))()
            torch.cuda.empty_cache()  # The jobs share one card.
        with alone():
            for record, shape in zip(records, shapes, strict=True):
                record["seconds"] = timer(_step(program, site.inputs(shape, device, is_training)))
            torch.cuda.empty_cache()
    return records


def measure_host(site: Site, entry: str, is_training: bool, device: str) -> list[dict[str, Any]]:
    """What one more site adds to the host's time for a compiled graph."""

    def layers(count: int, q: Tensor, *rest: Tensor) -> Tensor:
        for _ in range(count):
            q = site.program(q, *rest)
        return q

    with _running(site, entry, is_training, device, site.only_at) as [record]:
        inputs = site.inputs(site.only_at[0], device, is_training)
        steps = [_step(partial(torch.compile(layers, dynamic=False), n), inputs) for n in _LAYERS]
        for step in steps:
            step()
        with alone():
            few, many = (min(timeit.repeat(step, number=5, repeat=20)) / 5 for step in steps)
    return [record | {"host_seconds": (many - few) / (_LAYERS[1] - _LAYERS[0])}]


@contextmanager
def _running(
    site: Site, entry: str, is_training: bool, device: str, shapes: Sequence[Shape]
) -> Iterator[list[dict[str, Any]]]:
    """Sets PyTorch up to run a site in one way. Yields a record for each shape, with no time."""
    warnings.simplefilter("ignore")
    with ExitStack() as stack:
        stack.enter_context(torch.set_grad_enabled(is_training))
        stack.enter_context(torch.autograd.set_multithreading_enabled(False))
        stack.enter_context(torch._dynamo.config.patch(recompile_limit=64))
        if entry in KERNELS:
            stack.enter_context(sdpa_kernel(KERNELS[entry]))
        seen = [_contest(site, site.inputs(x, device, is_training)) for x in shapes]
        if entry == "portable":
            stack.enter_context(portable_only())
        if entry in ("ours", "portable", "tiled"):
            stack.enter_context(fusing_all())
            compile_attn.enable("tiled" if entry == "tiled" else "auto")
            stack.callback(compile_attn.disable)
        torch.compiler.reset()
        yield [{"site": site.name, "entry": entry, "device": device} | x for x in seen]


def _supports(kernel: str, site: Site, inputs: list[Tensor]) -> bool:
    try:
        with warnings.catch_warnings(), sdpa_kernel(KERNELS[kernel]):
            warnings.simplefilter("ignore")
            _step(site.program, inputs)()
    except RuntimeError:
        return False
    return True


def _step(program: Callable[..., Tensor], inputs: list[Tensor]) -> Callable[[], object]:
    for operand in inputs[:3]:
        torch._dynamo.mark_static(operand, 3)
    if not (leaves := [x for x in inputs if x.requires_grad]):
        return partial(program, *inputs)
    return lambda: torch.autograd.grad(program(*inputs), leaves, inputs[0].detach())


def _contest(site: Site, inputs: list[Tensor]) -> dict[str, Any]:
    """The cost model's input for a site, as JSON. The graph is never run."""
    found = []

    def note(original: Original, added: Sequence[fx.Node]) -> None:
        found.append(competition.Contest.of(original, added))

    def backend(graph: fx.GraphModule, _: object) -> Callable[..., Any]:
        fuse.fuse_attention(graph, "auto", fuse.Selection.BEST)
        return lambda *_: [None]

    torch.compiler.reset()
    with mock.patch.object(competition, "estimate", note):
        torch.compile(site.program, backend=backend, dynamic=False)(*inputs)
    [(original, [call], copied_bytes, _)] = found
    tensors = [(x.shape, x.stride(), str(x.dtype).removeprefix("torch.")) for x in call.listed()]
    seen = {"spec": dumps(call.spec), "tensors": tensors, "sizes": call.sizes}
    return seen | {"original": original._asdict(), "copied_bytes": copied_bytes}


def _on_gpu(step: Callable[[], object]) -> float:
    """The GPU's own time."""
    start, stop = (torch.cuda.Event(enable_timing=True) for _ in range(2))
    times = []
    for _ in range(3):
        torch.cuda._sleep(_HEAD_START_CYCLES)
        start.record()
        step()
        stop.record()
        stop.synchronize()
        times.append(start.elapsed_time(stop) / 1e3)
    return min(times)


def _on_cpu(step: Callable[[], object]) -> float:
    """With one thread, and in processor time, which other programs disturb least."""
    torch.set_num_threads(1)
    times: list[float] = []
    while len(times) < 2 or (len(times) < 20 and sum(times) < 0.1):
        began = time.process_time()
        step()
        times.append(time.process_time() - began)
    return min(times)
