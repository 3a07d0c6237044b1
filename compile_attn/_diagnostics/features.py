"""Names the features of a Spec for a report, such as "causal, window 128".

No kernel depends on these names.
"""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from functools import reduce
from typing import Any

import torch

from compile_attn._ir.calculus import is_dense, is_per_tile, requires_grad
from compile_attn._ir.call import Call
from compile_attn._ir.expr import COMPARISONS, LOADS, TRUE, Expr, positive_factor, substitute, walk
from compile_attn._ir.masking import MASKED, conjuncts
from compile_attn._ir.ops import DRAWS, RANDOM
from compile_attn._ir.spec import QUANTISED
from compile_attn.lowerings.tiled.evaluate import Evaluator, Window

_FAR = 2**18  # A mask of positions is tried on rows this far down, whatever the length.


def features_of(call: Call) -> str:
    """The features of a fused call, separated by commas."""
    spec = call.spec
    found = [*_masks(call), *_before_softmax(call), *_after_softmax(spec.weight)]
    found += ["sink"] * spec.has_sink + ["returned weights"] * bool(spec.returned_weights)
    found += ["indexed keys"] * bool(spec.lookup) + list(_cache(call))
    return _joined([*found, *_gqa(call.q.shape[1], call.k.shape[1])])


def features_of_library_call(
    arguments: Mapping[str, Any], shapes: Mapping[str, tuple[int, ...]]
) -> str:
    """The features of a call that keeps PyTorch's own attention kernel."""
    found = ["causal"] * bool(arguments.get("is_causal"))
    found += ["mask tensor"] * any(arguments.get(x) for x in ("attn_mask", "attn_bias", "mask"))
    if rate := arguments.get("dropout_p"):
        found.append(f"dropout {rate:.3g}")
    if len(shapes.get("key", ())) == 4:
        found += _gqa(shapes["query"][1], shapes["key"][1])
    return _joined(found)


def _joined(features: list[str]) -> str:
    return ", ".join(dict.fromkeys(features)) or "plain"


def _cache(call: Call) -> Iterator[str]:
    if call.spec.cache and call.spec.cache.is_latent:
        yield "latent cache"
    for x in (call.k, call.v):
        if x.dtype in QUANTISED:
            yield f"{str(x.dtype).removeprefix('torch.')} cache"


def _gqa(heads: int, key_heads: int) -> list[str]:
    return [f"{heads // key_heads} query heads for each key"] * (heads > key_heads)


def _masks(call: Call) -> Iterator[str]:
    """The name of each condition in the call's mask."""
    masking = call.spec.masking
    has_table = any(map(is_per_tile, walk(masking.masked)))
    # One flag for the whole call, as from a bound on the scores, says nothing of the mask's shape.
    flags = (x for x in walk(masking.visible) if x.op == "read" and not x.indices)
    visible = substitute(masking.visible, {x: TRUE for x in flags if x.dtype == torch.bool})
    conditions = masking.conditions if has_table else list(_conditions(visible))
    by_position = [x for x in conditions if x.ops.isdisjoint(LOADS)]
    if biting := [x for x in by_position if is_dense(x) or not _holds_throughout(x, call)]:
        yield from _pattern(reduce(Expr.__and__, biting), call)
    if has_table:
        yield "table of blocks"
    for condition in (x for x in conditions if x not in by_position):
        loads = [x for x in walk(condition) if x.op in LOADS]
        compared = (x.args[0] for x in walk(condition) if x.op == "le")
        is_bias = any(x.dtype.is_floating_point and not _holds_mask(x, call) for x in compared)
        if any(map(is_dense, loads)):
            yield "bias for each pair" if is_bias else "mask tensor"
        elif is_bias:
            continue
        elif not is_dense(condition):
            yield "query padding" if "i" in condition.indices else "key padding"
        elif condition.op == "eq" and all(x.ops & LOADS for x in condition.args):
            yield "chunks" if "floor_div" in condition.ops else "documents"
        else:
            yield "mask from positions and tensors"


def _holds_throughout(condition: Expr, call: Call) -> bool:
    """Whether a condition of positions is true for every pair of the call."""
    whole = Window.whole(call)
    return bool(Evaluator(whole, (), call.sizes, torch.device("cpu"))(condition).all())


def _holds_mask(term: Expr, call: Call) -> bool:
    """Whether an added tensor is a mask and not a bias, judged by its last row."""
    (batch, _, queries, _), keys = call.q.shape, call.keys
    window = Window(slice(0, batch), slice(0, 1), slice(queries - 1, queries), slice(0, keys))
    row = Evaluator.on(call, window)(term)
    is_given = bool(term.ops & LOADS) and not requires_grad(term)
    return is_given and bool((row <= MASKED).any() or not row.any())


def _conditions(visible: Expr) -> Iterator[Expr]:
    """The conjuncts of `visible`. An additive mask gives those that it was built from."""
    for x in conjuncts(visible):
        compared, inner = x.args[0] if x.op == "not" else x, []
        is_against_number = compared.op in COMPARISONS and compared.args[1].op == "const"
        if is_against_number and compared.args[0].dtype.is_floating_point:
            inner = [y for y in walk(compared.args[0]) if y.dtype == torch.bool]
        yield from _conditions(inner[-1]) if inner else [x]


def _pattern(keep: Expr, call: Call) -> list[str]:
    """The name of a mask of positions, found by evaluating it, so that spelling is ignored."""

    def visible(row: int) -> tuple[int, int] | None:
        """The first and last key, if they and all between them are visible."""
        window = Window(slice(0, 1), slice(0, 1), slice(row, row + 1), slice(0, 2 * _FAR))
        seen = Evaluator(window, (), call.sizes, torch.device("cpu"))(keep).flatten().nonzero()
        is_run = len(seen) and seen[-1] - seen[0] + 1 == len(seen)
        return (int(seen[0]), int(seen[-1])) if is_run else None

    row = _FAR - 3  # This row and the next lie within one chunk, for the usual sizes.
    first, second = (visible(row), visible(row + 1)) if is_dense(keep) else (None, None)
    if not first or not second:
        return ["mask from positions"]
    ends_now = first[1] - row in (0, call.keys - call.q.shape[2]) and second[1] > first[1]
    found = ["causal"] * ends_now
    if first[0] > 0 and second[0] == first[0] + 1 and second[1] == first[1] + 1:
        return [*found, f"window {first[1] - first[0] + 1}"]
    if first[0] > 0 and first[0] == second[0] and (earlier := visible(first[0] - 1)):
        return [*found, f"chunks of {first[0] - earlier[0]}"]
    return found if found and first[0] == 0 else ["mask from positions"]


def _before_softmax(call: Call) -> Iterator[str]:
    """The names of what modifies the score: biases, a soft cap, a learned scale."""
    score = call.spec.masking.unmasked_score
    for x in walk(score):
        if "product" not in x.ops:
            continue
        if x.op == "log_sigmoid":
            yield "sigmoid"
        elif x.op == "tanh":
            cap = next((positive_factor(y) for y in walk(score) if x in y.args), None)
            yield f"soft cap {cap:g}" if cap else "soft cap"
        elif x.op in ("add", "sub"):
            terms = (y for y in x.args if "product" not in y.ops and y.indices & {"i", "j"})
            yield from (_bias(y) for y in terms if not _holds_mask(y, call))
        elif x.op in ("mul", "div") and any(
            "product" not in y.ops and requires_grad(y) for y in x.args
        ):
            yield "learned scale"


def _bias(term: Expr) -> str:
    loads = [x for x in walk(term) if x.op in LOADS and x.indices & {"i", "j"}]
    if any(x.op == "gather" and is_dense(x) for x in loads):
        name = "bias table"
    elif any(map(is_dense, loads)):
        name = "bias for each pair"
    elif loads:
        sides = (side for axis, side in (("i", "query"), ("j", "key")) if axis in term.indices)
        name = f"bias by {' and '.join(sides)}"
    else:
        name = "bias by distance" if is_dense(term) else "bias by position"
    return f"learned {name}" if requires_grad(term) else name


def _after_softmax(weight: Expr) -> Iterator[str]:
    """The names of what multiplies the probabilities, such as dropout."""
    if weight.op == "mul":
        yield from (name for arg in weight.args for name in _after_softmax(arg))
    elif "mix" in weight.ops:
        limits = (x.args[0] for x in walk(weight) if x.op == "le" and x.args[1].op in RANDOM)
        yield f"dropout {next(limits).value / DRAWS:.3g}"
    elif weight.op != "const":
        yield "factor after the softmax"
