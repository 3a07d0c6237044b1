"""The tangent pass: prints the tangents of a Spec's formulas, and launches their kernel."""

from __future__ import annotations

from dataclasses import dataclass
from functools import lru_cache
from typing import Any

from compile_attn._ir.call import Call
from compile_attn._ir.tangents import TangentCall, TangentFormulas
from compile_attn.lowerings.symbolic import cdiv
from compile_attn.lowerings.triton import codegen
from compile_attn.lowerings.triton.kernels import tangent as kernels
from compile_attn.lowerings.triton.launcher import Launcher, strided
from compile_attn.lowerings.triton.launches import Launches
from compile_attn.lowerings.triton.printer import Printer


@dataclass(frozen=True, eq=False, repr=False)
class _Tangents(codegen.Formulas):
    """The kernel's constexpr `T`."""

    tangents: Any = None  # -> of the score, and of the weight
    of_queries: bool = False  # Whether they have a tangent.
    of_keys: bool = False
    of_values: bool = False


def tangent(program: Launches, call: Call, tangents: TangentCall) -> None:
    launcher, (batch, heads, queries, _) = Launcher(program, call), call.q.shape
    # An operand stands in for the tangent that it lacks, and is not read in that place.
    launcher.add_tangents(*(tangents.given.get(n, x) for n, x in enumerate(launcher.operands)))
    are_given = (n in tangents.given for n in range(3))
    printed = _printed(tangents.formulas(call), launcher.formulas.may_use_ptx, *are_given)
    rest = (
        strided(tangents.out),
        None if tangents.residual is None else strided(tangents.residual),
        *map(program.contiguous, (tangents.row_max, tangents.row_sum)),
        strided(tangents.t_out),
        tangents.t_log_sum,
        launcher.arguments._replace(captured=tuple(map(strided, tangents.captured(call)))),
        printed,
    )
    launcher.run(kernels.tangent, lambda size: batch * heads * cdiv(queries, size.rows), rest)


@lru_cache(maxsize=1024)
def _printed(formulas: TangentFormulas, may_use_ptx: bool, q: bool, k: bool, v: bool) -> _Tangents:
    scores = (formulas.unmasked_score, formulas.score)
    body = codegen.by_kind(*(Printer(may_use_ptx).body((x, formulas.weight)) for x in scores))
    source = codegen.function("tangents(product, t_product, at, call, FULL: tl.constexpr)", body)
    return codegen.build(_Tangents, [source], {}, of_queries=q, of_keys=k, of_values=v)
