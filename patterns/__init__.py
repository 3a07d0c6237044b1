"""A Dynamo graph goes in, and comes out with a call and a Spec for each attention site.

Nothing here knows of devices or kernels. Read `rewrite` below, then the stages: `tracing`, `rules`,
`recognition` and `emission`. They share these:

values      the recorded program
axes        named axes, and places along them
describe    says what one element of a value is, by the `rules`
sources     the tensors that such a formula reads
diagonals   finds formulas of the distance from query to key
site        what recognition hands to emission
layout      sorts the axes into batch, head, query and key
lookups     spares the copies of keys that are taken by their indices
caches      spares those of a latent or quantised KV cache
meshes      stands in for the operator on DTensors, and shares out a split length
mapped_masks writes a mask that `vmap` builds with broadcasting
region_masks copies the nodes of a mask into the regions that read it
originals   counts the original program's work for a site
policy      what the caller decides
refusal     why a site is left alone, such as for one of the `limits`
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, replace

from torch import fx

from compile_attn._torch.fakes import GuardOnDataDependentSymNode
from compile_attn._torch.nodes import location_of
from compile_attn._torch.regions import bodies_of
from compile_attn.patterns.emission.builder import Builder
from compile_attn.patterns.emission.dead_code import needed_by_the_result
from compile_attn.patterns.emission.emit import emit
from compile_attn.patterns.mapped_masks import unmap_masks
from compile_attn.patterns.originals import original_of
from compile_attn.patterns.policy import Estimate, Policy
from compile_attn.patterns.recognition.candidates import Candidate, find_candidates
from compile_attn.patterns.recognition.near_misses import loose_ends, products_by_hand
from compile_attn.patterns.recognition.recognise import Recogniser
from compile_attn.patterns.refusal import Reason, Refusal, falling_back
from compile_attn.patterns.region_masks import copy_masks
from compile_attn.patterns.site import Site
from compile_attn.patterns.tracing.derivatives import check_order
from compile_attn.patterns.tracing.library_calls import (
    is_library_kernel,
    is_still_needed,
    library_kernels,
    mask_of,
)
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
    estimate: Estimate | None = None
    # Whether the program stored the call's weights and no longer does. Shared ones count once.
    saves_weights: bool = False

    @property
    def location(self) -> str:
        return location_of(self.node)


def rewrite(module: fx.GraphModule, policy: Policy) -> Iterator[Outcome]:
    """Replace each attention site, all or nothing."""
    with ExitStack() as afterwards:
        yield from _rewrite(module, policy, afterwards)


def _rewrite(module: fx.GraphModule, policy: Policy, afterwards: ExitStack) -> Iterator[Outcome]:
    try:
        traces = trace(module, policy) if may_hold_attention(module) else []
        if unmap_masks(traces):
            traces = trace(module, policy)
        if products := {node for each in traces for node in products_by_hand(each)}:
            traces = trace(module, policy, products)
        while [afterwards.callback(mask.settle) for mask in copy_masks(traces)]:
            traces = trace(module, policy, products)
        traced = {each.module for each in traces}
        rewriters = [_Rewriter(each, policy, traced) for each in traces]
    except Exception as error:
        nodes = softmax_calls(module)
        if not nodes and not isinstance(error, Refusal):
            nodes = all_calls(module)[:1]  # An error of ours is reported all the same.
        yield from (_refused(node, None, error, policy) for node in nodes)
        return
    for rewriter in rewriters:
        yield from rewriter.run()
    for rewriter in rewriters:
        yield from rewriter.unrecognised


class _Rewriter:
    """Rewrites one graph: the root, or the body of a region."""

    def __init__(self, trace: Trace, policy: Policy, traced: set[fx.GraphModule]) -> None:
        self._policy, self._builder, self._kernels = policy, Builder(trace), library_kernels(trace)
        self._trace = trace
        self._candidates = find_candidates(trace)
        self._recogniser = Recogniser(self._candidates, policy.reads_caches)
        self._priced: set[Value] = set()  # Work that several sites share counts for the first.
        found = _unrecognised(trace, self._candidates, policy, traced)
        self.unrecognised = list(map(self._kept_if_unmasked, found))

    def run(self) -> list[Outcome]:
        groups = _by_softmax(self._candidates)
        found = [list(map(self._kept_if_unmasked, self._compete(group))) for group in groups]
        self._builder.finish()
        live = needed_by_the_result(self._trace.module.graph)
        outcomes = [
            x for pair in zip(groups, found, strict=True) for x in self._counted(*pair, live)
        ]
        return list({x.call or id(x): x for x in outcomes}.values())  # Sites may share a call.

    def _counted(
        self, group: Sequence[Candidate], outcomes: list[Outcome], live: set[fx.Node]
    ) -> Iterator[Outcome]:
        """The outcomes for one softmax, with `saves_weights`. SDPA's kernels never stored any."""
        softmaxes, first = group[0].softmaxes, next((x.node for x in outcomes if x.call), None)
        is_gone = live.isdisjoint(x.step.node for x in softmaxes)
        for x in outcomes:
            is_own = x.node not in self._kernels and x.node is first
            yield replace(x, saves_weights=is_gone and is_own)

    def _compete(self, group: Sequence[Candidate]) -> list[Outcome]:
        """Fuse the sites of one softmax, and undo that if the original is the better choice."""
        outcomes: list[Outcome] = []
        try:
            with self._builder.transaction() as changes:
                outcomes = [x for candidate in group for x in self._fuse(candidate)]
                if not any(x.call for x in outcomes):
                    return outcomes
                kernel = self._kernels.get(group[0].contraction.step.node)
                if kernel and is_still_needed(kernel):
                    raise Refusal(Reason.WEIGHTS_USED)
                own = set(changes.bypassed()) - self._priced
                self._priced |= own
                original = original_of(group, own, kernel)
                estimate = self._policy.estimate(original, changes.added())
                outcomes = [replace(x, estimate=estimate) if x.call else x for x in outcomes]
                if estimate and self._policy.only_if_worth_it and not estimate.is_worth_fusing:
                    raise Refusal(Reason.FASTER_AS_WRITTEN)
                return outcomes
        except Exception as error:
            softmax = next(reversed(group[0].softmaxes), None)
            left = {
                x.node: replace(_refused(x.node, softmax, error, self._policy), estimate=x.estimate)
                for x in outcomes
                if x.call
            }
            return [*left.values(), *(x for x in outcomes if not x.call)]

    def _fuse(self, candidate: Candidate) -> list[Outcome]:
        node, policy = candidate.contraction.step.node, self._policy
        try:
            if not (sites := self._recogniser.recognise(candidate)):
                return []
            if policy.excludes(node):
                raise Refusal(Reason.EXCLUDED)
            if not policy.serves(device := candidate.contraction.device):
                raise Refusal(Reason.DEVICE, str(device))
            entered = candidate.contraction.step.modes.entered
            check_order(entered, may_be_slow=policy.backend != "auto")
            return [Outcome(node, call=call) for call in self._emit_first(sites)]
        except Exception as error:
            return [_refused(node, next(reversed(candidate.softmaxes), None), error, policy)]

    def _emit_first(self, sites: list[Site]) -> list[fx.Node]:
        """Emit the first that the graph has all the tensors for."""
        builder = self._builder
        for site in sites[:-1]:
            with falling_back("write a call that looks keys up"), builder.transaction():
                return emit(site, builder, self._policy)
        with builder.transaction():
            return emit(sites[-1], builder, self._policy)

    def _kept_if_unmasked(self, outcome: Outcome) -> Outcome:
        """FlexAttention, and SDPA with no mask, are fused already. To leave them is no miss."""
        kernel, refusal = self._kernels.get(outcome.node), outcome.refusal
        if kernel is None or mask_of(kernel) is not None or refusal is None:
            return outcome
        is_error = refusal.reason is Reason.INTERNAL_ERROR
        return outcome if is_error else replace(outcome, value=kernel, refusal=None)


def _by_softmax(candidates: Sequence[Candidate]) -> list[list[Candidate]]:
    """The candidates in groups that share a softmax. Fusing only some of one would save nothing."""
    groups: list[list[Candidate]] = []
    group_of: dict[Value, list[Candidate]] = {}
    for candidate in candidates:
        last = [x.stands_for or x for x in candidate.softmaxes[-1:]]
        if not (last and last[0] in group_of):
            groups.append([])
        group = group_of.setdefault(last[0], groups[-1]) if last else groups[-1]
        group.append(candidate)
    return groups


def _unrecognised(
    trace: Trace, candidates: list[Candidate], policy: Policy, traced: set[fx.GraphModule]
) -> Iterator[Outcome]:
    yield from (Outcome(x.step.node, x) for x in trace.values if is_library_kernel(x))
    for softmax, refusal in loose_ends(trace, candidates):
        yield _refused(softmax.step.node, softmax, refusal, policy)
    for step in trace.steps:
        for body in bodies_of(step.node):
            if body not in traced and product_calls(body):
                refusal = Refusal(Reason.OPAQUE_CODE, location=step.location)
                yield from (_refused(node, None, refusal, policy) for node in softmax_calls(body))


def _refused(node: fx.Node, softmax: Value | None, error: Exception, policy: Policy) -> Outcome:
    if isinstance(error, GuardOnDataDependentSymNode):
        error = Refusal(Reason.SIZE, "a choice depends on a size that depends on data")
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
