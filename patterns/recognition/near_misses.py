"""Explains the softmaxes that were not fused: which are attention, and what is in the way."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator

from torch import fx, nn

from compile_attn._torch.nodes import (
    break_after,
    calls_linear,
    example_of,
    is_transparent,
    location_of,
)
from compile_attn._torch.transforms import belongs_to_a_transform
from compile_attn.patterns.axes import hint
from compile_attn.patterns.limits import (
    MAX_CHAIN,
    MAX_CHAIN_AFTER_SOFTMAX,
    chain_after_softmax_too_long,
    chain_too_long,
)
from compile_attn.patterns.recognition.candidates import Candidate, is_passable, is_softmax
from compile_attn.patterns.recognition.culprits import with_culprit
from compile_attn.patterns.refusal import Reason, Refusal
from compile_attn.patterns.rules import VIEWS
from compile_attn.patterns.rules.reductions import CONTRACTIONS
from compile_attn.patterns.tracing.by_hand import is_multiplied_and_summed
from compile_attn.patterns.tracing.similarities import DISTANCES
from compile_attn.patterns.values import Trace, Value

_MAX_FOLLOWED = 150  # Past a limit, a search goes on only until it has so many values.
_SMALLEST_SHARE = 16  # A tensor this many times smaller than the weights holds no scores.

_Distances = dict[Value, int]  # In steps, by the shortest way.


def cause_of(candidate: Candidate, refusal: Refusal) -> Refusal:
    """The refusal to report for a candidate, from a search past where the rules reach."""
    if refusal.reason in (Reason.SIZE, Reason.ONE_KEY, Reason.TRANSFORMED, Reason.NOT_ATTENTION):
        return refusal
    behind = _behind_the_weights(candidate)
    products = [x for x in behind if _is_product(x)]
    if all(map(_has_parameter, products)) and (found := _behind_linear_layers(candidate)):
        return found
    if products:
        if mixer := _head_mixer(candidate, behind, refusal):
            return _talking_heads(mixer)
        if any(x.name in CONTRACTIONS and x in candidate.upstream for x in products):
            return with_culprit(candidate, refusal)
        is_far = min(behind[x] for x in products) > MAX_CHAIN
        return _obstacle(behind) or (chain_too_long() if is_far else Refusal(Reason.NOT_A_PRODUCT))
    if _is_cut_short(behind, MAX_CHAIN) and not any(x.name in CONTRACTIONS for x in behind):
        return chain_too_long()
    size = min(softmax.numel for softmax in candidate.softmaxes)
    unseen = [x for x in behind if x.op is None and x.numel >= size and not _is_parameter(x)]
    if any(x.name in CONTRACTIONS for x in behind) or not unseen:
        return Refusal(Reason.NOT_ATTENTION)
    if _meets_a_product_beyond(unseen, _behind):
        return Refusal(Reason.OPAQUE_CODE, "the first product is outside its region")
    otherwise = Refusal(Reason.GRAPH_BREAK, "or the scores come from outside the compiled code")
    return _obstacle(x for x in unseen if not x.memory.placeholder) or otherwise


def loose_ends(trace: Trace, candidates: list[Candidate]) -> Iterator[tuple[Value, Refusal]]:
    """Softmaxes of a product, whose weights reach no second product that the rules can see."""
    claimed = {value for candidate in candidates for value in candidate.upstream}
    for softmax in trace.values:
        if softmax in claimed or not (softmax.is_live and is_softmax(softmax)):
            continue
        if any(map(_is_product, _behind(softmax))) and (refusal := _cause_ahead(softmax, trace)):
            yield softmax, refusal


def products_by_hand(trace: Trace) -> Iterator[fx.Node]:
    """The sums of multiplications that stand where attention has its two products."""
    if not any(map(is_multiplied_and_summed, trace.values)):
        return
    for softmax in (x for x in trace.values if is_softmax(x) or x.name == "exp"):
        first = [x for x in _behind(softmax) if _is_product(x)]
        second = [x for x in _ahead(softmax) if _is_product(x)]
        if first and second:
            yield from (x.step.node for x in first + second if is_multiplied_and_summed(x))


def _head_mixer(candidate: Candidate, behind: _Distances, refusal: Refusal) -> Value | None:
    """The first linear layer between the two products. The candidate may itself end in one."""
    linears = (x for x in behind if x.name in CONTRACTIONS and not _is_product(x))
    if found := next(filter(_mixes_heads, linears), None):
        return found
    last = candidate.contraction
    if refusal.reason is not Reason.NOT_A_SOFTMAX or not _has_parameter(last):
        return None
    onward = (x for user in last.live_users for x in _ahead(user))
    return last if any(map(_is_product, onward)) else None


def _behind_linear_layers(candidate: Candidate) -> Refusal | None:
    """The refusal for scores that layers compute from features of each pair. A router has none."""
    weights = candidate.contraction.inputs[candidate.side]
    sides, size = sorted(map(hint, weights.shape[-2:])), weights.numel

    def sources(value: Value) -> Iterable[Value]:
        is_layer = value.name in CONTRACTIONS and _has_parameter(value)
        is_followed = is_layer or is_passable(value)
        return (x for x in value.inputs if is_followed and x.numel >= size)

    reached = _followed(weights, sources, MAX_CHAIN, is_end=lambda _: False)
    layers = [x for x in reached if x.name in CONTRACTIONS and _has_parameter(x)]
    for x in reached if sides[0] > 1 else ():
        if x.name in CONTRACTIONS and not _has_parameter(x):
            if layers and x.numel == size and sorted(map(hint, x.shape[-2:])) == sides:
                return _talking_heads(layers[-1])
        elif x.numel > size and sorted(x.numel // max(y.numel, 1) for y in x.inputs) == sides:
            detail = "the scores come from features of each pair, as in additive attention"
            return Refusal(Reason.NOT_A_PRODUCT, detail, x.step.location)
    return None


def _talking_heads(linear: Value) -> Refusal:
    detail = "a linear layer mixes several scores or weights, as in talking heads"
    return Refusal(Reason.UNKNOWN_STEP, detail, linear.step.location)


def _cause_ahead(softmax: Value, trace: Trace) -> Refusal | None:
    """What keeps a softmax from its second product. None if it meets no values at all."""
    ahead = _ahead(softmax)
    if products := [x for x in ahead if x.name in CONTRACTIONS or _is_product(x)]:
        is_far = min(ahead[x] for x in products) - 1 > MAX_CHAIN_AFTER_SOFTMAX
        otherwise = chain_after_softmax_too_long() if is_far else Refusal(Reason.NOT_A_PRODUCT)
        return _obstacle(ahead) or otherwise
    if _is_cut_short(ahead, MAX_CHAIN_AFTER_SOFTMAX):
        return chain_after_softmax_too_long()
    if unseen := next(filter(None, map(_unseen_reader, ahead)), None):
        return _out_of_sight(unseen)
    if _meets_a_product_beyond(ahead, _ahead):
        return Refusal(Reason.OPAQUE_CODE, "the second product is outside its region")
    if any(x.escapes for x in ahead) and break_after(trace.module):
        return Refusal(Reason.GRAPH_BREAK)
    return None


def _meets_a_product_beyond(values: Iterable[Value], search: Callable[[Value], _Distances]) -> bool:
    """Whether a search finds one in the graph that calls the region of these values."""
    return any(any(map(_is_product, search(outer))) for x in values for outer in x.beyond)


def _ahead(softmax: Value) -> _Distances:
    """The values that are computed from a softmax."""
    return _followed(softmax, lambda x: x.live_users, MAX_CHAIN_AFTER_SOFTMAX)


def _behind(softmax: Value) -> _Distances:
    """The values that a softmax's scores may come from."""

    def sources(value: Value) -> Iterable[Value]:
        if value is softmax and value.op is None:  # A custom function. Its result has no inputs.
            return value.step.reads
        return (x for x in value.inputs if x.numel * _SMALLEST_SHARE >= softmax.numel)

    return _followed(softmax, sources, MAX_CHAIN)


def _behind_the_weights(candidate: Candidate) -> _Distances:
    """`_behind` for all the candidate's softmaxes, counted from the second product."""
    found: _Distances = {}
    for softmax in candidate.softmaxes:
        for value, steps in _behind(softmax).items():
            distance = candidate.upstream[softmax] + steps
            found[value] = min(distance, found.get(value, distance))
    return found


def _is_next_matmul(value: Value) -> bool:
    return _is_product(value) or (value.name in CONTRACTIONS and not _mixes_heads(value))


def _followed(
    start: Value,
    neighbours: Callable[[Value], Iterable[Value]],
    limit: int,
    is_end: Callable[[Value], bool] = _is_next_matmul,
) -> _Distances:
    """A breadth-first search. It misses no end within `limit` steps."""
    distances, queue = {start: 0}, [start]
    for value in queue:
        if not is_end(value) and (distances[value] <= limit or len(queue) < _MAX_FOLLOWED):
            unseen = (x for x in neighbours(value) if x not in distances)
            new = dict.fromkeys(unseen, distances[value] + 1)
            distances |= new
            queue += new
    return distances


def _is_cut_short(distances: _Distances, limit: int) -> bool:
    return len(distances) >= _MAX_FOLLOWED and max(distances.values()) > limit


def _obstacle(values: Iterable[Value]) -> Refusal | None:
    """The refusal for the first of these values that no rule can pass."""
    for value in values:
        if value.op is None and value.memory.placeholder is None:
            return _out_of_sight(value.step.node)
        if any(x.dtype.is_complex for x in value.inputs):
            remedy = "Compute the real and imaginary parts apart: a sum of products is fused."
            return Refusal(Reason.DTYPE, "some are complex", value.step.location, remedy)
        if _is_distance(value):
            detail = "the scores are distances, which only cdist's matmul outside autocast gives"
            return Refusal(Reason.NOT_A_PRODUCT, detail, value.step.location)
        if value.name == "sum" and _is_product(value):
            detail = "a product is written as a multiplication and a sum"
            return Refusal(Reason.NOT_A_PRODUCT, detail, value.step.location)
        if value.op is not None and not is_passable(value) and value.name not in ("mm", "bmm"):
            return Refusal(Reason.UNKNOWN_STEP, value.name, value.step.location)
    return None


def _out_of_sight(node: fx.Node) -> Refusal:
    if not belongs_to_a_transform(node):
        return Refusal(Reason.OPAQUE_CODE, location=location_of(node))
    detail = "it starts or ends between the two products"
    remedy = "Apply the transform to both products together, or use a matmul in its place."
    return Refusal(Reason.TRANSFORMED, detail, location_of(node), remedy)


def _unseen_reader(value: Value) -> fx.Node | None:
    users = value.holder.node.users if value.holder and value.escapes else ()
    return next((x for x in users if x.op != "output" and not is_transparent(x)), None)


def _is_product(value: Value) -> bool:
    """Whether `value` is a product of two activations, unlike a linear layer."""
    if _is_distance(value):
        return True
    if value.name == "sum":  # If its terms go on too, it is a total that they are divided by.
        return is_multiplied_and_summed(value) and value.source.sole_user is value
    # A linear layer becomes a `bmm` if its input is not contiguous.
    is_matrix = value.name in ("mm", "addmm") or calls_linear(value.step.node)
    return value.name in CONTRACTIONS and not (is_matrix and _has_parameter(value))


def _is_distance(value: Value) -> bool:
    """Whether `value` is a distance of each row of one activation to each row of another."""
    if value.name in ("sum", "mean", "linalg_vector_norm"):
        value = value.source
        while value.name in ("pow", "abs", "mul") and len(set(value.inputs)) == 1:
            value = value.source
        if value.name != "sub" or any(x.numel >= value.numel for x in value.inputs):
            return False
    elif value.name not in DISTANCES:
        return False
    return not any(map(_is_parameter, value.inputs))


def _mixes_heads(linear: Value) -> bool:
    """Whether a linear layer acts on a product that was at most scaled, as in talking heads."""
    value = linear.inputs[-2]
    while value.inputs and (value.name in (*VIEWS, "mul", "div") or value.is_float_cast):
        value = max(value.inputs, key=lambda x: x.numel)
    return value.name in CONTRACTIONS and _is_product(value) and value.numel == linear.numel


def _has_parameter(product: Value) -> bool:
    return any(map(_is_parameter, product.inputs[-2:]))


def _is_parameter(value: Value) -> bool:
    while value.name in VIEWS or value.is_float_cast:
        value = value.source
    given = value.memory.placeholder
    return given is not None and isinstance(example_of(given), nn.Parameter)
