"""The fast path for Hopper cards: the same formulas and plan, in warp-specialised kernels.

They are written in Gluon, which changes between releases of Triton. So nothing here imports it
before it is needed, and on a release that has not run on a GPU each kernel must prove itself.
"""

from __future__ import annotations

import logging
import warnings
from collections.abc import Callable, Hashable, Sequence
from importlib import import_module
from typing import Any, NamedTuple

import torch
import triton
from torch import Tensor
from triton.runtime.errors import OutOfResources

from compile_attn._ir.call import Call
from compile_attn.lowerings import BuildError
from compile_attn.lowerings.triton import targets
from compile_attn.lowerings.triton.effort import MAX_HOPPER_EFFORT, effort_of
from compile_attn.lowerings.triton.launcher import Launcher

_TOLERANCE = 0.02  # As a share of the norm.

_log = logging.getLogger("compile_attn.kernels")
_verdicts: dict[Hashable, bool] = {}  # Whether a kernel built, and agreed with the portable one.


class Pass(NamedTuple):
    name: str  # Of a function in `module`, which takes the arguments that `portable` takes.
    portable: Callable[..., Any]
    # What must agree, from what either returns and from its arguments after the call.
    evidence: Callable[..., Sequence[Tensor]]
    module: str = "passes"


def run(step: Pass, launcher: Launcher, call: Call, *rest: Any) -> Any:
    """Do a pass with the fast kernel if it takes the call, and else with the portable ones."""
    args = (launcher, call, *rest)
    kernel = (step.name, call.spec, call.q.dtype, call.q.shape[3])
    is_proven = targets.is_proven_release() or kernel in _verdicts
    if not is_proven and call.q.is_cuda and torch.cuda.is_current_stream_capturing():
        launcher.tape.is_repeatable = False
        return step.portable(*args)  # A comparison would have to wait for the device.
    fast = None
    try:
        if launcher.target.is_hopper and _verdicts.get(kernel, True):
            fast = _offer(step, launcher, call)
        result = fast(*args) if fast else None
    except (BuildError, ImportError, AttributeError, TypeError) as error:  # Gluon has changed.
        fast = None
        if not isinstance(error.__cause__, OutOfResources):  # That is no fault, only a large call.
            _give_up(kernel, f"it did not build: {error}")
    if fast is None:
        result = step.portable(*args)
    elif not is_proven:
        launcher.tape.is_repeatable = False
        found = [x.clone() for x in step.evidence(result, *rest)]
        result, _verdicts[kernel] = step.portable(*args), True
        if not all(map(_agree, found, step.evidence(result, *rest))):
            _give_up(kernel, "its result differs from theirs")
    return result


def _offer(step: Pass, launcher: Launcher, call: Call) -> Any:
    name, module = step.name, import_module(f"{__name__}.{step.module}")
    objection = module.objection(f"hopper_{name}", call, launcher.operands)
    if objection is None and effort_of(call.spec) > MAX_HOPPER_EFFORT:
        objection = "its formulas would take minutes to compile"
    if objection:
        _log.debug("the Hopper kernel leaves a %s pass to the portable ones: %s", name, objection)
        return None
    return getattr(module, name)


def _agree(found: Tensor, wanted: Tensor) -> bool:
    finite = wanted.isfinite()
    found, wanted = (torch.where(finite, x.float(), 0) for x in (found, wanted))
    return bool((found - wanted).norm() <= _TOLERANCE * wanted.norm())


def _give_up(kernel: Hashable, cause: str) -> None:
    _verdicts[kernel] = False
    warnings.warn(
        f"compile_attn falls back to its portable kernels. With Triton {triton.__version__} it "
        f"cannot use one that is made for this card, because {cause}",
        stacklevel=2,
    )
