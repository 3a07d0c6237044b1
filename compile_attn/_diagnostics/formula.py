"""Prints a score as a person would write it, without the conversions between types."""

from __future__ import annotations

from collections.abc import Sequence

from compile_attn._ir.expr import LOADS, Expr, walk

_MAX_LENGTH = 400
_TIGHTEST = 9
_INFIX = {  # The sign and its precedence.
    "or": ("or", 1),
    "and": ("and", 2),
    "lt": ("<", 4),
    "le": ("<=", 4),
    "eq": ("==", 4),
    "add": ("+", 5),
    "sub": ("-", 5),
    "mul": ("*", 6),
    "div": ("/", 6),
    "floor_div": ("//", 6),
    "remainder": ("%", 6),
}
_PREFIX = {"not": ("not ", 3), "neg": ("-", 7)}
_NAMES = {"clamp_min": "max", "maximum": "max", "clamp_max": "min", "minimum": "min"}


def formula_of(score: Expr, sizes: Sequence[int]) -> str:
    shown: dict[Expr, tuple[str, int]] = {}
    for x in walk(score):
        text, binding = _show(x, [shown[arg] for arg in x.args], sizes)
        shown[x] = (text if len(text) <= _MAX_LENGTH else text[:_MAX_LENGTH] + "...", binding)
    return shown[score][0]


def _show(x: Expr, args: list[tuple[str, int]], sizes: Sequence[int]) -> tuple[str, int]:
    """The text of one node, and its precedence. `args` are those of its arguments."""

    def operand(n: int, binding: int) -> str:
        return args[n][0] if args[n][1] >= binding else f"({args[n][0]})"

    listed = ", ".join(text for text, _ in args)
    if x.op in ("cast", "narrow", "detach"):
        return args[0]
    if x.op in _INFIX:
        sign, binding = _INFIX[x.op]
        is_associative = x.op in ("and", "or")
        return f"{operand(0, binding)} {sign} {operand(1, binding + (not is_associative))}", binding
    if x.op in _PREFIX:
        sign, binding = _PREFIX[x.op]
        return sign + operand(0, binding), binding
    if x.op in LOADS:
        return f"t{x.value.number}" + (f"[{listed}]" if args else ""), _TIGHTEST
    if x.op == "const":
        return f"{x.value:.4g}" if isinstance(x.value, float) else str(x.value), _TIGHTEST
    if x.op == "size":
        return str(sizes[x.value]), _TIGHTEST
    if x.op == "index":
        return x.value, _TIGHTEST
    return "dot(q, k)" if x.op == "product" else f"{_NAMES.get(x.op, x.op)}({listed})", _TIGHTEST
