"""Compiles the Triton kernels for a GPU that is not there."""

from contextlib import contextmanager
from dataclasses import dataclass
from types import SimpleNamespace
from unittest import mock

import torch
import triton
from triton.backends.compiler import GPUTarget

from compile_attn._integration.fuse import fuse_attention
from compile_attn.lowerings import dispatch
from compile_attn.lowerings import triton as lowering
from compile_attn.lowerings.triton import hopper, targets
from tests.harness import RUNS_ALL


@dataclass(frozen=True)
class Card:
    target: GPUTarget
    shared_memory: int  # For one program, in bytes.
    multiprocessors: int = 132


CARDS = {
    "sm_80": Card(GPUTarget("cuda", 80, 32), 163 * 1024),
    "sm_89": Card(GPUTarget("cuda", 89, 32), 99 * 1024),
    "sm_90": Card(GPUTarget("cuda", 90, 32), 227 * 1024),
    "sm_100": Card(GPUTarget("cuda", 100, 32), 227 * 1024),
    "sm_120": Card(GPUTarget("cuda", 120, 32), 99 * 1024),
    "gfx90a": Card(GPUTarget("hip", "gfx90a", 64), 64 * 1024, 104),
    "gfx942": Card(GPUTarget("hip", "gfx942", 64), 64 * 1024, 304),
    "gfx950": Card(GPUTarget("hip", "gfx950", 64), 160 * 1024, 256),
    "gfx1100": Card(GPUTarget("hip", "gfx1100", 32), 64 * 1024, 48),
    "gfx1201": Card(GPUTarget("hip", "gfx1201", 32), 64 * 1024, 32),
}
_target_of = targets.target_of.__wrapped__


def target_for(card):
    """What the lowering makes of the properties that PyTorch reports for this card."""
    arch, is_amd = card.target.arch, card.target.backend == "hip"
    major, minor = (int(arch[3:-2]), int(arch[-2])) if is_amd else divmod(arch, 10)
    reported = SimpleNamespace(major=major, minor=minor, multi_processor_count=card.multiprocessors)
    with (
        mock.patch.object(torch.version, "hip", "7.0" if is_amd else None),
        mock.patch.object(torch.cuda, "get_device_properties", lambda device: reported),
    ):
        return _target_of(torch.device("cuda"))


_started = []  # Triton keeps its kernels, and so their launchers, from one test to the next.


@contextmanager
def compiling_for(card, portable=True):
    """Triton does all but load and start kernels. Yields those that it would have started.

    With `portable`, the Hopper kernels take no call.
    """
    _started.clear()

    def load_binary(*_):
        # Kernels outlive this driver, and one with a module would raise when it is collected.
        return None, object(), 0, 0, 1024  # Module, function, registers, spills, threads.

    driver = SimpleNamespace(
        get_current_target=lambda: card.target,
        get_current_device=lambda: card,
        get_current_stream=lambda device: 0,
        launcher_cls=lambda source, metadata: lambda *_: _started.append(metadata),
        utils=SimpleNamespace(
            get_device_properties=lambda device: {"max_shared_mem": card.shared_memory},
            load_binary=load_binary,
        ),
    )
    target = target_for(card)
    with (
        mock.patch.object(triton.runtime.driver, "_active", driver),
        mock.patch.object(targets, "target_of", lambda device: target),
        mock.patch.object(lowering, "target_of", lambda device: target),
        mock.patch.object(hopper, "_offer", (lambda *_: None) if portable else hopper._offer),
    ):
        dispatch.forget()
        yield _started
        dispatch.forget()


@contextmanager
def choosing_for(card):
    """Yields the names of the kernels that are chosen. Only `ALL_TESTS` waits for their builds."""
    names, start = [], targets.start if RUNS_ALL else lambda *_: None
    with (
        compiling_for(card, portable=False),
        mock.patch.object(targets, "build", lambda kernel, *_: names.append(kernel.__name__)),
        mock.patch.object(targets, "start", start),
    ):
        yield names


def fused(graph, _):
    fuse_attention(graph, "triton")
    graph.graph.eliminate_dead_code()
    graph.recompile()
    return graph


def training_step(program, inputs, **options):
    out = torch.compile(program, backend=fused, **options)(*inputs)
    out.backward(torch.ones_like(out))
