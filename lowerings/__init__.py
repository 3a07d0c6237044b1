"""From a Spec to a kernel. Nothing here knows of graphs.

A call of an operator goes in, and launches that fill its results come out. Read in this order:

this file     the table of lowerings. Each is a module with the functions of `Lowering`.
tiled         plain PyTorch, and the readable statement of what a Spec means
costs         the cost model, in which `stock`, the program as written, competes with them
dispatch      one pass of one site, as the operators and Inductor's code call it
program       a pass as generated Python, in the `symbolic` sizes of all calls of one kind
triton        the GPU kernels
npu           a vendor's fused operators
cpu_library   PyTorch's CPU kernel, where it is exact
empty         calls with no query or no key
"""

from __future__ import annotations

import importlib
import importlib.util
import warnings
from collections.abc import Callable, Hashable, Sequence
from functools import cache
from typing import TYPE_CHECKING, NamedTuple, Protocol, cast

import torch
from torch import Tensor

from compile_attn._ir.block_mask import BLOCK
from compile_attn._ir.call import BlockMaskCall, Call, Cotangents, InputGradients, Outputs
from compile_attn._ir.spec import BlockMaskSpec
from compile_attn.lowerings.program import Variant

if TYPE_CHECKING:
    from compile_attn.lowerings.costs import Work


class Entry(NamedTuple):
    """A row of the table of lowerings."""

    name: str  # Of its module, and of the back end that asks for it.
    device: str | None  # On which "auto" tries it. None is every device.
    package: str | None = None  # That it imports,
    install: str = ""  # and how to get that.
    is_priced: bool = True  # Else it has no rates, and "auto" fuses all that it supports.
    has_passes: bool = False  # Over graphs, in the package of its name in `_integration`.
    saves_residual: bool = False  # For backward in 16 bits; see `Outputs.residual`.
    returns_weights: bool = True
    takes_any_score: bool = False  # Else it maps scores of a few forms to a library's kernel.
    has_tangents: bool = False  # Whether it has the function `tangent`, as the last one must.
    knows_bands: bool = False  # Whether it finds a band's tiles with no block mask.
    reads_caches: bool = False  # Whether a Spec gets a `Cache` where that spares a copy.


# The first that supports a call runs it.
LOWERINGS = (
    Entry(
        "triton",
        "cuda",
        "triton",
        "Triton: pip install triton",
        saves_residual=True,
        takes_any_score=True,
        has_tangents=True,
        knows_bands=True,
        reads_caches=True,
    ),
    Entry(
        "npu",
        "npu",
        "torch_npu",
        "Ascend's CANN toolkit, and the release of torch_npu that matches your PyTorch:"
        " pip install torch_npu",
        is_priced=False,
        has_passes=True,
        returns_weights=False,
    ),
    Entry("cpu_library", "cpu"),
    Entry("tiled", None, takes_any_score=True, has_tangents=True, reads_caches=True),
)
BACKENDS = ("auto", "triton", "tiled", "npu")

_MOST_SCANNED_QUERIES, _MOST_SCANNED_PAIRS = 16, 2**14
_unbuildable: set[Hashable] = set()


class BuildError(Exception):
    """Raised where a lowering supports a call, but its compiler fails."""


class Choice(NamedTuple):
    name: str
    unsupported_reason: str | None = None  # Why the device's own kernels do not run the call.


class Lowering(Protocol):
    """The functions that compute write into tensors that they are given.

    One that returns a `Variant` has that run in its place, for all later calls of the same kind.
    """

    def unsupported_reason(self, call: Call | BlockMaskCall) -> str | None: ...

    def work(self, call: Call) -> Work | None:
        """Its work, for the cost model. None if the shapes show that the call is unsupported."""

    def block_mask(self, call: BlockMaskCall, block_mask: Tensor) -> Variant | None: ...

    def forward(self, call: Call, outputs: Outputs) -> Variant | None: ...

    def backward(
        self, call: Call, cotangents: Cotangents, gradients: InputGradients
    ) -> Variant | None: ...


@cache
def entries_for(backend: str, device_type: str) -> tuple[Entry, ...]:
    """The lowerings that a back end tries on a device, in order. The last runs everything."""
    if backend == "auto":
        return tuple(x for x in LOWERINGS if x.device in (device_type, None))
    return tuple(x for x in LOWERINGS if x.name == backend or x.device is None)


def preferred(backend: str, device: torch.device) -> Entry:
    return entries_for(backend, device.type)[0]


def for_tangents(backend: str, device: torch.device) -> str:
    """The back end for a call with tangents. Forward runs there too, to draw the same dropout."""
    return backend if preferred(backend, device).has_tangents else "tiled"


def serves(backend: str, device: torch.device) -> bool:
    """Whether we have a lowering for a device. A vendor's may say that it lacks a card."""
    entry = preferred(backend, device)
    if entry.package and not is_installed(entry.package):
        return True  # The tiled lowering stands in.
    has_card = getattr(_load(entry.name), "serves", lambda _: True)(device)
    return has_card and (backend == "tiled" or any(x.device == device.type for x in LOWERINGS))


def rivals_sdpa(device: torch.device) -> bool:
    """Whether our kernels have been measured against SDPA's on such a device, and can win."""
    return bool(_ask("auto", device, "rivals_sdpa", device))


def needs_alignment(backend: str, call: Call) -> bool:
    """Whether the kernel for this call takes only dense tensors whose rows are aligned."""
    return bool(_ask(backend, call.q.device, "needs_alignment", call))


def _ask(backend: str, device: torch.device, question: str, subject: object) -> object:
    """The preferred lowering's answer. None if it is not installed, or has no such function."""
    entry = preferred(backend, device)
    if not (entry.package and is_installed(entry.package)):
        return None
    return getattr(_load(entry.name), question, lambda _: None)(subject)


def wants_residual(backend: str, values: Tensor, keys: object = None) -> bool:
    """Whether a forward pass that backward follows should store its residual.

    Keys that always fit in one tile need none. Their number is an `int` only if it never varies.
    """
    head_dim = values.shape[-1]
    if isinstance(keys, int) and isinstance(head_dim, int) and keys <= most_short_keys(head_dim):
        return False
    return values.element_size() < 4 and preferred(backend, values.device).saves_residual


def most_short_keys(head_dim: int) -> int:
    """How many keys the kernels for short sequences hold in one tile."""
    return BLOCK if head_dim <= BLOCK // 2 else BLOCK // 2 if head_dim <= BLOCK else 0


def wants_block_mask(
    backend: str, device: torch.device, mask: BlockMaskSpec, step: object, keys: object
) -> bool:
    """Whether a block mask is worth its launch. A length is an `int` only if it never varies.

    `step` counts the queries of a decoding step, whose kernel can scan a small mask by itself.
    """
    is_one_column = isinstance(keys, int) and keys <= BLOCK
    is_scanned = isinstance(step, int) and step <= _MOST_SCANNED_QUERIES
    if isinstance(step, int) and isinstance(keys, int):  # A cache that grows is all filled.
        is_scanned &= keys * (step if "i" in mask.indices else 1) <= _MOST_SCANNED_PAIRS
    is_needless = mask.is_band or is_one_column or is_scanned
    return not (preferred(backend, device).knows_bands and is_needless)


def require(backend: str) -> None:
    """Raise if there is no such back end, or if a package that it needs is missing."""
    if backend not in BACKENDS:
        choices = ", ".join(map(repr, BACKENDS))
        raise ValueError(f"compile_attn has no backend {backend!r}; the choices are {choices}")
    for entry in LOWERINGS:
        if entry.name == backend and entry.package and not is_installed(entry.package):
            raise ImportError(f"compile_attn's backend {backend!r} needs {entry.install}")


@cache
def is_installed(package: str) -> bool:
    return importlib.util.find_spec(package) is not None


def is_priced(call: Call, backend: str) -> bool:
    """Whether the cost model has rates for the lowering that a back end picks."""
    unpriced = (x for x in _usable(backend, call) if not x.is_priced)
    return not any(_load(x.name).work(call) for x in unpriced)


def work_of(call: Call, backend: str = "auto") -> Work:
    """What the lowering that a back end picks would do. It reads only the shapes of the tensors."""
    return next(filter(None, (_load(x.name).work(call) for x in _usable(backend, call))))


def _usable(backend: str, call: Call) -> list[Entry]:
    entries = entries_for(backend, call.q.device.type)
    return [x for x in entries if not x.package or is_installed(x.package)]


def run(
    backend: str, call: Call | BlockMaskCall, step: Callable[[Lowering], Variant | None]
) -> Variant | None:
    """Have the first lowering that can, do `step`."""
    try:
        return step(choose(backend, call))
    except BuildError as error:
        _unbuildable.add(call.spec)
        _warn_of_fallback(f"a kernel did not build: {error}")
        return step(_load("tiled"))


def forward_pass(spec: str, backend: str, inputs: int) -> Callable[..., None]:
    """`dispatch.forward`, for a caller that allocates the results itself."""
    return importlib.import_module(f"{__name__}.dispatch").forward(spec, backend, inputs)


def choose(backend: str, call: Call | BlockMaskCall) -> Lowering:
    if (empty := _load("empty")).unsupported_reason(call) is None:
        return empty
    name, reason = choice(backend, call)
    if reason and backend != "auto":
        _warn_of_fallback(reason)
    return _load(name)


def choice(backend: str, call: Call | BlockMaskCall) -> Choice:
    device = call.device if isinstance(call, BlockMaskCall) else call.q.device
    *entries, last = entries_for(backend, device.type)
    reason = None
    for entry in entries if call.spec not in _unbuildable else ():
        if entry.package and not is_installed(entry.package):
            reason = f"{entry.package} is not installed"
        elif (own := _load(entry.name).unsupported_reason(call)) is None:
            return Choice(entry.name)
        elif entry.package:  # PyTorch's own kernel is only a shortcut, so missing it is no news.
            reason = own
    return Choice(last.name, reason)


def check_cache_lengths(checked: Tensor, tensors: Sequence[Tensor | None], *rest: object) -> bool:
    """Fills `checked` by Triton's kernel for that. False if there is none."""
    if not is_installed("triton") or check_cache_lengths in _unbuildable:
        return False
    try:
        importlib.import_module(f"{__name__}.triton").check_cache_lengths(checked, tensors, *rest)
    except BuildError:
        _unbuildable.add(check_cache_lengths)
    return check_cache_lengths not in _unbuildable


def _warn_of_fallback(cause: str) -> None:
    warnings.warn(f"compile_attn falls back to plain PyTorch: {cause}", stacklevel=2)


@cache
def _load(name: str) -> Lowering:
    return cast(Lowering, importlib.import_module(f"{__name__}.{name}"))
