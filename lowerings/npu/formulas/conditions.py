"""Reasoning about conditions, with each comparison taken as an unknown."""

from __future__ import annotations

from compile_attn._ir.expr import FALSE, TRUE, Expr, apply, substitute, walk, where, with_args

_CONNECTIVES = ("and", "or", "not")
_MOST_UNKNOWNS = 12


def implies(premise: Expr, conclusion: Expr) -> bool:
    """Whether the conclusion follows from the premise. False where that cannot be shown."""
    claim = ~premise | conclusion
    unknowns = list(dict.fromkeys(_unknowns(claim)))
    return len(unknowns) <= _MOST_UNKNOWNS and _always_holds(claim, unknowns)


def assuming(fact: Expr, x: Expr) -> Expr:
    """`x` without the choices that `fact` settles."""
    if not x.dtype.is_floating_point:
        return x
    if x.op != "where":
        return with_args(x, *(assuming(fact, arg) for arg in x.args))
    condition, chosen, other = x.args
    if implies(fact, condition):
        return assuming(fact, chosen)
    if implies(fact, ~condition):
        return assuming(fact, other)
    return where(condition, assuming(fact & condition, chosen), assuming(fact & ~condition, other))


def without_round_trips(root: Expr) -> Expr:
    """`root`, where a condition that was turned into numbers and compared again is itself."""
    done: dict[Expr, Expr] = {}
    for x in walk(root):
        done[x] = y = with_args(x, *(done[arg] for arg in x.args))
        if y.op == "eq" and y.args[0].op == "where" and y.args[1].op == "const":
            condition, *branches = y.args[0].args
            if all(branch.op == "const" for branch in branches):
                done[x] = where(condition, *(apply("eq", z, y.args[1]) for z in branches))
    return done[root]


def _unknowns(x: Expr) -> list[Expr]:
    if x.op in _CONNECTIVES:
        return [unknown for arg in x.args for unknown in _unknowns(arg)]
    return [] if x.op == "const" else [x]


def _always_holds(claim: Expr, unknowns: list[Expr]) -> bool:
    if claim.op == "const" or not unknowns:
        return claim is TRUE
    first, *rest = unknowns
    untouched = {x: x for x in rest}
    cases = (substitute(claim, untouched | {first: truth}) for truth in (TRUE, FALSE))
    return all(_always_holds(case, rest) for case in cases)
