"""The Hopper fast path: a pass goes in, and launches of warp-specialised kernels come out.

They take the same formulas and block mask as the portable kernels. They are written in Gluon, which
changes between releases of Triton. So nothing here imports it before it is needed, and the portable
kernels take over from one that does not build. Read in this order:

    passes        which calls the dense kernels take, and their launches; `mla` has MLA's
    launches      the config, work queue and TMA descriptors of one launch
    tiles         their tile shapes and pipeline depths
    formulas      the Spec's formulas, reading from shared memory; `comparisons` cheapens masks
    kernels/      the kernels
"""

from __future__ import annotations

import logging
import warnings
from collections.abc import Callable, Hashable, Sequence
from importlib import import_module
from typing import Any, NamedTuple

import triton
from triton.runtime.errors import OutOfResources

from compile_attn._ir.call import Call
from compile_attn.lowerings import BuildError
from compile_attn.lowerings.triton.effort import MAX_HOPPER_EFFORT, effort_of
from compile_attn.lowerings.triton.launcher import Launcher

_log = logging.getLogger("compile_attn.kernels")
_unbuildable: set[Hashable] = set()
_OF_ANOTHER_GLUON = (ImportError, AttributeError, TypeError)


class Pass(NamedTuple):
    """A forward or backward pass that has a Hopper kernel, and its portable fallback."""

    name: str  # Of a function in `module`, which takes the arguments that `portable` takes.
    portable: Callable[..., Any]
    module: str = "passes"


def run(step: Pass, launcher: Launcher, call: Call, *rest: Any) -> Any:
    """Add a pass's launches: the Hopper kernel's if it takes the call, else the portable ones."""
    kernel, steps = (step.name, call.spec, call.q.dtype, launcher.head_dims), launcher.program.steps
    if launcher.target.is_hopper and kernel not in _unbuildable:
        before = len(steps)
        try:
            if fast := _offer(step, launcher, call):
                return fast(launcher, call, *rest)
        except (BuildError, *_OF_ANOTHER_GLUON) as error:
            del steps[before:]
            if not isinstance(error.__cause__, OutOfResources):  # That is only a large call.
                _give_up(kernel, error)
    return step.portable(launcher, call, *rest)


def takes(call: Call) -> bool:
    """Whether the prefill kernels would run a call, with its backward pass if it has one."""
    return _takes("passes", ("forward", "backward")[: 1 + call.spec.keeps_residual], call)


def takes_mla(call: Call) -> bool:
    """Whether the MLA kernel would run a forward pass."""
    return _takes("mla", ("mla_forward",), call)


def _takes(module: str, names: Sequence[str], call: Call) -> bool:
    try:
        reason = import_module(f"{__name__}.{module}").unsupported_reason
        return not any(reason(f"hopper_{x}", call, (call.q, call.k, call.v)) for x in names)
    except _OF_ANOTHER_GLUON:  # `run` will warn.
        return False


def _offer(step: Pass, launcher: Launcher, call: Call) -> Any:
    """The function that launches the Hopper kernel. None if that does not take the call."""
    name, module = step.name, import_module(f"{__name__}.{step.module}")
    reason = module.unsupported_reason(f"hopper_{name}", call, launcher.operands)
    if reason is None and effort_of(call.spec) > MAX_HOPPER_EFFORT:
        reason = "its formulas would take minutes to compile"
    if reason:
        _log.debug("the Hopper kernel leaves a %s pass to the portable ones: %s", name, reason)
        return None
    return getattr(module, name)


def _give_up(kernel: Hashable, error: Exception) -> None:
    _unbuildable.add(kernel)
    warnings.warn(
        f"compile_attn falls back to its portable kernels. With Triton {triton.__version__} it "
        f"cannot use one that is made for this card, because it did not build: {error}",
        stacklevel=2,
    )
