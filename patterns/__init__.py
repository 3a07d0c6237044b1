"""From a Dynamo graph to Specs. Nothing here knows of devices or kernels.

The stages are `tracing`, `recognition` and `emission`. They share these:

values      the recorded program
axes        named axes, and places along them
describe    says what one element of a value is, by the `rules`
sources     the tensors that such a formula reads
diagonals   finds formulas of the distance from query to key
site        what recognition hands to emission
layout      sorts the axes into batch, head, query and key
lookups     spares the copies of keys that are taken by their indices
meshes      stands in for the operator on DTensors
policy      what the caller decides
refusal     why a site is left alone, such as for one of the `limits`
"""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass

from torch import fx

from compile_attn._torch.nodes import hidden_bodies, location_of
from compile_attn.patterns.emission.builder import Builder
from compile_attn.patterns.emission.emit import emit
from compile_attn.patterns.policy import Policy
from compile_attn.patterns.recognition.candidates import Candidate, find_candidates
from compile_attn.patterns.recognition.near_misses import loose_ends, products_by_hand
from compile_attn.patterns.recognition.recognise import Recogniser
from compile_attn.patterns.refusal import Reason, Refusal, falling_back
from compile_attn.patterns.site import Site
from compile_attn.patterns.tracing.library_calls import is_library_kernel
from compile_attn.patterns.tracing.names import (
    all_calls,
    may_hold_attention,
    product_calls,
    softmax_calls,
)
from compile_attn.patterns.tracing.trace import trace
from compile_attn.patterns.values import Trace, Value


@dataclass(frozen=True)
class Outcome:
    """What became of one site. With no call and no refusal, it keeps PyTorch's own kernel."""

    node: fx.Node
    value: Value | None = None  # The softmax of a refusal, or the result of PyTorch's kernel.
    call: fx.Node | None = None
    refusal: Refusal | None = None

    @property
    def location(self) -> str:
        return location_of(self.node)


def rewrite(module: fx.GraphModule, policy: Policy) -> Iterator[Outcome]:
    """Replace each attention site, all or nothing."""
    try:
        traces = trace(module) if may_hold_attention(module) else []
        if products := {node for each in traces for node in products_by_hand(each)}:
            traces = trace(module, products)
        work = [(each, Builder(each), find_candidates(each)) for each in traces]
        unrecognised = [x for each, _, found in work for x in _unrecognised(each, found, policy)]
    except Exception as error:
        nodes = softmax_calls(module)
        if not nodes and not isinstance(error, Refusal):
            nodes = all_calls(module)[:1]  # An error of ours is reported all the same.
        yield from (_refused(node, None, error, policy) for node in nodes)
        return
    for _, builder, found in work:
        recogniser = Recogniser(found)
        outcomes = [x for each in found for x in _fuse(each, recogniser, builder, policy)]
        builder.finish()
        yield from {x.call or id(x): x for x in outcomes}.values()  # Sites may share a call.
    yield from unrecognised


def _fuse(
    candidate: Candidate, recogniser: Recogniser, builder: Builder, policy: Policy
) -> list[Outcome]:
    node = candidate.contraction.step.node
    try:
        if not (sites := recogniser.recognise(candidate)):
            return []
        if policy.excludes(node):
            raise Refusal(Reason.EXCLUDED)
        if not policy.serves(device := candidate.contraction.device):
            raise Refusal(Reason.DEVICE, str(device))
        return [Outcome(node, call=call) for call in _emit_first(sites, builder, policy)]
    except Exception as error:
        return [_refused(node, next(reversed(candidate.softmaxes), None), error, policy)]


def _emit_first(sites: list[Site], builder: Builder, policy: Policy) -> list[fx.Node]:
    """The first that the graph has all it takes for."""
    for site in sites[:-1]:
        with falling_back("write a call that looks keys up"), builder.transaction():
            return emit(site, builder, policy)
    with builder.transaction():
        return emit(sites[-1], builder, policy)


def _unrecognised(trace: Trace, candidates: list[Candidate], policy: Policy) -> Iterator[Outcome]:
    yield from (Outcome(x.step.node, x) for x in trace.values if is_library_kernel(x))
    for softmax, refusal in loose_ends(trace, candidates):
        yield _refused(softmax.step.node, softmax, refusal, policy)
    for step in trace.steps:
        for body in hidden_bodies(step.node):
            if product_calls(body):
                refusal = Refusal(Reason.OPAQUE_CODE, location=step.location)
                yield from (_refused(node, None, refusal, policy) for node in softmax_calls(body))


def _refused(node: fx.Node, softmax: Value | None, error: Exception, policy: Policy) -> Outcome:
    if not isinstance(error, Refusal):
        refusal = Refusal(Reason.INTERNAL_ERROR, repr(error))
        refusal.__cause__ = error
    elif error.reason.is_miss and policy.excludes(node):
        refusal = Refusal(Reason.EXCLUDED)
    else:
        refusal = error
    if softmax is not None and refusal.reason is Reason.NOT_ATTENTION:  # The product is far off.
        node = softmax.step.node
    return Outcome(node, softmax, refusal=refusal)
