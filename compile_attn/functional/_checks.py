"""Checks of arguments. An error names the argument, and says what was expected."""

from __future__ import annotations

from collections.abc import Sequence
from numbers import Integral, Real
from typing import Any, cast

import torch
from torch import Tensor

from compile_attn._ir.expr import compute_dtype
from compile_attn._torch.operators import assert_async

Shape = Sequence[int | str]  # A name stands for any size.
Window = Sequence[int | Tensor | None] | Tensor | None

FLOATS = (torch.float16, torch.bfloat16, torch.float32, torch.float64)
INTEGERS = (torch.int32, torch.int64)

_DIMENSIONS = {
    "b": "batch",
    "s": "length",
    "t": "tokens",
    "g": "groups",
    "h": "heads",
    "d": "head_dim",
    "p": "pages",
    "r": "rows",
}
_SHARED = "bgd"  # The dimensions in which queries and keys agree.


def check_tensor(
    name: str,
    x: object,
    shapes: Sequence[Shape],
    dtypes: Sequence[torch.dtype],
    device: torch.device | None = None,
) -> Tensor:
    """Raise unless `x` is a tensor of one of these shapes and types, on this device."""
    if not isinstance(x, Tensor):
        raise TypeError(f"{name} must be a tensor, not {type(x).__name__}")
    if torch.jit.is_tracing():  # It would turn every size into a tensor.
        raise RuntimeError("compile_attn's functions do not run under jit.trace: use torch.export")
    if not _has_any_shape(x, shapes):
        raise ValueError(f"{name} must have the shape {_shown(shapes)}, not {_shown([x.shape])}")
    if x.dtype not in dtypes:
        raise ValueError(f"{name} must have the dtype {_either(dtypes)}, not {x.dtype}")
    if device is not None and x.device != device:
        raise ValueError(f"{name} must be on the query's device {device}, not on {x.device}")
    return x


def check_operands(
    layout: str,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    names: tuple[str, str] = ("k", "v"),
    key_layout: str | None = None,
) -> None:
    """Check q, k and v against layouts, which have a letter for each dimension."""
    key_layout = key_layout or layout
    check_tensor("q", q, [[_DIMENSIONS[x] for x in layout]], FLOATS)
    if q.shape[-1] == 0:
        raise ValueError("q must have a head_dim of at least 1")
    shape: Shape = [
        q.shape[layout.index(x)] if x in _SHARED else _DIMENSIONS[x] for x in key_layout
    ]
    check_tensor(names[0], k, [shape], [q.dtype], q.device)
    check_tensor(names[1], v, [(*k.shape[:-1], "head_dim")], [q.dtype], q.device)
    heads, key_heads = q.shape[layout.index("h")], k.shape[key_layout.index("h")]
    if key_heads == 0 or heads % key_heads != 0:
        raise ValueError(f"the {key_heads} heads of {names[0]} must divide the {heads} heads of q")


def check_out(name: str, out: Tensor | None, q: Tensor, v: Tensor) -> None:
    if out is not None:
        check_tensor(name, out, [(*q.shape[:-1], v.shape[-1])], [q.dtype], q.device)
        if any(step == 0 and size > 1 for size, step in zip(out.shape, out.stride(), strict=True)):
            raise ValueError(f"{name} must not be expanded, since each element is written")


def check_boundaries(
    name: str, x: object, device: torch.device | None = None, sequences: int | None = None
) -> Tensor:
    """Check a `cu_seqlens`: the running totals of the lengths of packed sequences."""
    size = "sequences + 1" if sequences is None else sequences + 1
    boundaries = check_tensor(name, x, [(size,)], INTEGERS, device)
    if boundaries.shape[0] < 2:
        raise ValueError(f"{name} must have at least 2 entries, for one sequence")
    return boundaries


def checked_slopes(slopes: Tensor | None, q: Tensor, batch: int, *heads: int) -> Tensor | None:
    """ALiBi's slopes as [batch or 1, heads, 1, 1], for any of these numbers of `heads`."""
    if slopes is None:
        return None
    shapes = [shape for count in heads for shape in ((count,), (batch, count))]
    dtypes = [torch.float32, torch.float64] if q.dtype == torch.float64 else [torch.float32]
    check_tensor("alibi_slopes", slopes, shapes, dtypes, q.device)
    return slopes[None, :, None, None] if slopes.dim() == 1 else slopes[:, :, None, None]


def as_int(x: Any) -> int | None:
    """`x` if it is an integer: Python's, NumPy's, or a size that is being traced. Else None."""
    if isinstance(x, (int, torch.SymInt)):
        return cast(int, x)
    return int(x) if isinstance(x, Integral) else None


def checked_number(name: str, x: Any) -> float:
    """`x` as a number. A tensor is refused: reading it would synchronise, and lose its gradient."""
    if isinstance(x, (int, float, Real)):
        return cast(float, x)
    if not isinstance(x, Tensor) and getattr(x, "ndim", None) == 0:  # Dynamo's NumPy scalar.
        return float(x)
    raise TypeError(f"{name} must be a Python number, not {type(x).__name__}")


def checked_scale(name: str, x: object) -> float | None:
    return None if x is None else checked_number(name, x)


def checked_scale_or_tensor(name: str, x: object, q: Tensor) -> float | Tensor | None:
    """A scale. A tensor of one element becomes [1, 1, 1, 1], and keeps its gradient."""
    if not isinstance(x, Tensor):
        return checked_scale(name, x)
    check_tensor(name, x, [(), (1,)], FLOATS)
    return x.to(q.device, compute_dtype(q.dtype)).view(1, 1, 1, 1)


def checked_window(window: Any, q: Tensor) -> tuple[int | Tensor, int | Tensor]:
    """The sides of a window. One that the host cannot read at once is a tensor with no shape."""
    if window is None:
        return -1, -1
    is_listed = isinstance(window, (tuple, list)) or getattr(window, "ndim", None) == 1
    if is_listed and len(window) == 2:
        left, right = _as_side(window[0], q), _as_side(window[1], q)
        if left is not None and right is not None:
            return left, right
    raise ValueError(f"window_size must be two ints, (left, right), not {window}")


def _as_side(x: Any, q: Tensor) -> int | Tensor | None:
    if x is None:
        return -1
    if (number := as_int(x)) is not None or getattr(x, "ndim", None) != 0:
        return number
    side = torch.as_tensor(x)
    if side.dtype not in INTEGERS:
        return None
    is_at_hand = side.is_cpu and not torch.compiler.is_compiling()
    return int(side) if is_at_hand else side.to(q.device, torch.int64)


def checked_sink(q: Tensor, heads: int, **by_name: Tensor | None) -> Tensor | None:
    """The sinks as [1, heads, 1, 1], from the one of these arguments that is given."""
    given = [name for name, x in by_name.items() if x is not None]
    if len(given) > 1:
        raise ValueError(f"{given[0]} and {given[1]} name the same sinks: give only one")
    if not given:
        return None
    sink = check_tensor(given[0], by_name[given[0]], [(heads,)], FLOATS, q.device)
    return sink.to(compute_dtype(q.dtype))[None, :, None, None]


def checked_dropout(dropout_p: object) -> float:
    rate = checked_number("dropout_p", dropout_p)
    if not 0 <= rate < 1:
        raise ValueError(f"dropout_p must be at least 0 and below 1, not {rate}")
    return rate


def check_flag(name: str, x: Any) -> None:
    """Raise unless `x` is a flag. A mask or a scale in its place would otherwise pass as true."""
    if isinstance(x, (bool, torch.SymBool)):
        return
    is_lone_bool = getattr(x, "ndim", None) == 0 and torch.as_tensor(x).dtype == torch.bool
    if not (x is None or is_lone_bool or as_int(x) in (0, 1)):
        raise TypeError(f"{name} must be True or False, not {type(x).__name__}")


def check_longest(name: str, x: object) -> None:
    """Check a `max_seqlen`: the length of the longest packed sequence."""
    if isinstance(x, Tensor) and x.numel() == 1 and x.dtype in INTEGERS:
        return
    if (length := as_int(x)) is None or length < 0:
        raise ValueError(f"{name} must be an int of at least 0, not {x}")


def assert_all(conditions: Tensor, message: str) -> None:
    assert_async(conditions.all(), message)


def assert_boundaries(name: str, boundaries: Tensor, tokens: int) -> None:
    in_order = boundaries.clamp(0, tokens).cummax(0).values
    assert_all(in_order == boundaries, f"{name} decreases, or is out of range of the tokens")


def _has_any_shape(x: Tensor, shapes: Sequence[Shape]) -> bool:
    actual = x.shape
    for shape in shapes:
        if len(shape) == len(actual):
            for wanted, size in zip(shape, actual, strict=True):
                if not isinstance(wanted, str) and wanted != size:
                    break
            else:
                return True
    return False


def _shown(shapes: Sequence[Shape]) -> str:
    return _either(["[" + ", ".join([f"{size}" for size in shape]) + "]" for shape in shapes])


def _either(choices: Sequence[object]) -> str:
    return " or ".join(dict.fromkeys([f"{x}" for x in choices]))
