"""The operators `attention` and `snapshot` under `torch.func`, and on dual tensors.

`vmap` and first derivatives of both modes run fused. A second derivative goes through the Spec as
plain PyTorch.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor

from compile_attn import lowerings
from compile_attn._integration import autograd
from compile_attn._integration.autograd import Saved
from compile_attn._integration.batching import Folding
from compile_attn._ir.call import Call, Outputs
from compile_attn._ir.expr import LOADS, walk
from compile_attn._ir.serial import dumps, load_spec
from compile_attn._ir.spec import Spec
from compile_attn._torch.transforms import (
    in_forward_mode,
    is_legacy_batched,
    needs_gradient,
    running_transforms,
)
from compile_attn.lowerings.tiled.whole import differentiable

_Dims = Sequence[int | None]
_Tensors = tuple[Tensor, ...]


def attention(text: str, backend: str, tensors: list[Tensor], sizes: list[int]) -> list[Tensor]:
    call = Call.unpack(spec := load_spec(text), tensors, sizes)
    if not _can_fuse(call):
        return differentiable(call).listed()
    if _has_tangents():
        backend = lowerings.for_tangents(backend, call.q.device)
    if _has_tangents() or (torch.is_grad_enabled() and any(map(needs_gradient, tensors))):
        keeps_residual = spec.keeps_residual or lowerings.wants_residual(backend, call.v)
        spec = replace(spec, wants_statistics=True, keeps_residual=keeps_residual)
    site = _Site(spec, backend, sizes, len(tensors))
    listed = _Attention.apply(site, *tensors)
    if not torch.is_grad_enabled():  # Below a `jvp`, PyTorch turns gradients on for a Function.
        listed = [x.clone() if needs_gradient(x) else x for x in listed]
    outputs = Outputs.unlisted(spec, listed)
    return (outputs if call.spec.keeps_residual else outputs._replace(residual=None)).listed()


def snapshot(x: Tensor) -> Tensor:
    return x.clone() if "Functionalize" in running_transforms() else _Snapshot.apply(x)


def _has_tangents() -> bool:
    return "Jvp" in running_transforms() or in_forward_mode()


def _can_fuse(call: Call) -> bool:
    spec, transforms = call.spec, running_transforms()
    if "Functionalize" in transforms or len(transforms) - transforms.count("Vmap") > 1:
        return False
    if spec.cache:  # Its kernels have no derivative.
        return False
    if _has_tangents() and spec.returned_weights:  # Their tangent is as large as they are.
        return False
    # Under vmap, whoever wrote the Spec may not have seen that a tensor needs a gradient.
    loads = (x.value for x in walk(spec.score, spec.weight) if x.op in LOADS)
    constants = (call.captured[slot.number] for slot in loads if not slot.requires_grad)
    return not (torch.is_grad_enabled() and any(map(needs_gradient, constants)))


@dataclass(frozen=True)
class _Site:
    """All of a call but its tensors."""

    spec: Spec
    backend: str
    sizes: Sequence[int]
    count: int  # Of its tensors.

    def call(self, tensors: Sequence[Tensor]) -> Call:
        return Call.unpack(self.spec, tensors[: self.count], self.sizes)

    def folded(
        self, info: Any, tensors: Sequence[Tensor], dims: _Dims, apart: Sequence[int] = ()
    ) -> tuple[_Site, Folding]:
        call = self.call(tensors)
        folding = Folding(call, self.backend, info.batch_size, dims[: self.count], apart)
        return replace(self, spec=folding.call.spec, sizes=folding.call.sizes), folding

    def plain(self, tensors: Sequence[Tensor], places: Sequence[int]) -> Callable[..., _Tensors]:
        """The listed outputs by plain PyTorch, as a function of the tensors at these places."""

        def outputs(*own: Tensor) -> _Tensors:
            given = dict(enumerate(tensors)) | dict(zip(places, own, strict=True))
            return tuple(differentiable(self.call([*given.values()])).listed())

        return outputs


class _Snapshot(torch.autograd.Function):
    @staticmethod
    def forward(x: Tensor) -> Tensor:
        return torch.ops.compile_attn.snapshot.default(x)

    @staticmethod
    def setup_context(ctx: Any, inputs: Sequence[Any], output: Tensor) -> None:
        """It saves nothing."""

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> Tensor:
        return gradient

    @staticmethod
    def jvp(ctx: Any, tangent: Tensor) -> Tensor:
        return tangent.clone()

    @staticmethod
    def vmap(info: Any, dims: _Dims, x: Tensor) -> tuple[Tensor, int | None]:
        return _Snapshot.apply(x), dims[0]


class _Attention(torch.autograd.Function):
    @staticmethod
    def forward(site: _Site, *tensors: Tensor) -> _Tensors:
        operator = torch.ops.compile_attn.attention.default
        return tuple(operator(dumps(site.spec), site.backend, [*tensors], [*site.sizes]))

    @staticmethod
    def setup_context(ctx: Any, inputs: Sequence[Any], output: _Tensors) -> None:
        ctx.site, *tensors = inputs
        ctx.save_for_forward(*autograd.keep(ctx, ctx.site.spec, tensors, output))

    @staticmethod
    def backward(ctx: Any, *d_outputs: Tensor) -> tuple[Tensor | None, ...]:
        site, (saved, tensors) = ctx.site, autograd.kept_by(ctx)
        reached = [*site.call(tensors).differentiable, *[3] * site.spec.has_sink]
        wanted = [n for n in sorted(reached) if ctx.needs_input_grad[1 + n]]
        given = {n: x for n, x in enumerate(d_outputs) if x is not None}
        rule = _Gradients(site, [*given], wanted)
        is_plain = _has_tangents() or any(map(is_legacy_batched, given.values()))
        if is_plain or not _can_fuse(site.call(tensors)):
            found = rule.plain(tensors, [*given.values()])
        else:
            found = _Derivative.of(rule, tensors, [*given.values()], saved)
        gradients = dict(zip(wanted, found, strict=True))
        return None, *map(gradients.get, range(site.count))

    @staticmethod
    def jvp(ctx: Any, _: None, *t_inputs: Tensor) -> tuple[Tensor | None, ...]:
        site, (saved, tensors) = ctx.site, autograd.kept_by(ctx)
        read = site.call(tensors).first_captured + site.spec.captures
        given = {
            n: x.to(tensors[n].dtype)
            for n, x in enumerate(t_inputs[:read])
            if x is not None and x.is_floating_point()
        }
        rule, seeds = _Tangents(site, [*given]), [*given.values()]
        if any(map(is_legacy_batched, seeds)):
            t_out, t_row_sum = rule.plain(tensors, seeds)
        else:
            t_out, t_row_sum = _Derivative.of(rule, tensors, seeds, saved)
        outs = (t_out, t_out.clone()) if site.spec.writes_twice else (t_out,)
        return *outs, *[None] * (1 + site.spec.keeps_residual), t_row_sum

    @staticmethod
    def vmap(info: Any, dims: _Dims, site: _Site, *tensors: Tensor) -> tuple[_Tensors, int]:
        site, folding = site.folded(info, tensors, dims[1:])
        outputs = _Attention.apply(site, *folding.call.listed())
        return tuple(map(folding.result_by_sample, outputs)), 0


@dataclass(frozen=True)
class _Gradients:
    """Reverse mode: the gradients at the places `wanted`, from those of some outputs."""

    site: _Site
    places: Sequence[int]  # Of the given gradients, among the listed outputs.
    wanted: Sequence[int]

    def fused(self, tensors: Sequence[Tensor], seeds: Sequence[Tensor], saved: Saved) -> _Tensors:
        site, given = self.site, dict(zip(self.places, seeds, strict=True))
        count = len(Outputs((saved.out,), *saved[1:]).listed()) + site.spec.writes_twice
        d_outputs = Outputs.unlisted(site.spec, [*map(given.get, range(count))])
        found = autograd.fused_gradients(
            site.call(tensors), site.backend, saved, d_outputs, self.wanted
        )
        return tuple(found[n] for n in self.wanted)

    def plain(self, tensors: Sequence[Tensor], seeds: Sequence[Tensor]) -> _Tensors:
        outputs = self.site.plain(tensors, self.wanted)

        def seeded(*own: Tensor) -> _Tensors:
            found = outputs(*own)
            return tuple(found[n] for n in self.places)

        return torch.func.vjp(seeded, *(tensors[n] for n in self.wanted))[1](tuple(seeds))

    def apart(self, seed_dims: _Dims) -> Sequence[int]:
        return self.wanted

    def fold(self, folding: Folding, seeds: Sequence[Tensor], dims: _Dims) -> list[Tensor]:
        return list(map(folding.like_result, seeds, dims))

    def unfold(self, folding: Folding, found: _Tensors) -> _Tensors:
        return tuple(map(folding.gradient_by_sample, self.wanted, found))


@dataclass(frozen=True)
class _Tangents:
    """Forward mode: the tangents of the result and of the row sums, from those of some inputs."""

    site: _Site
    places: Sequence[int]  # Of the given tangents, among the operator's tensors.

    def fused(self, tensors: Sequence[Tensor], seeds: Sequence[Tensor], saved: Saved) -> _Tensors:
        site, given = self.site, dict(zip(self.places, seeds, strict=True))
        sink = site.call(tensors).sink
        t_sink = None if sink is None else given.pop(3, None)
        t_out, t_log_sum = torch.ops.compile_attn.attention_tangent(
            dumps(site.spec),
            site.backend,
            [*tensors],
            [*site.sizes],
            [x for x in saved if x is not None],
            [*given.values()],
            [*given],
        )
        if sink is not None and t_sink is not None:
            by_sink = autograd.share_of(sink, saved) * t_sink
            t_out = (t_out - by_sink * saved.out).to(t_out.dtype)
            t_log_sum = t_log_sum + by_sink[..., 0]
        return t_out, t_log_sum * saved.row_sum

    def plain(self, tensors: Sequence[Tensor], seeds: Sequence[Tensor]) -> _Tensors:
        outputs = self.site.plain(tensors, self.places)

        def moved(*own: Tensor) -> _Tensors:
            found = outputs(*own)
            return found[0], found[-1]

        # As the transpose of reverse mode: the caller's dual level may be open, and none nests.
        found, pull_back = torch.func.vjp(moved, *(tensors[n] for n in self.places))[:2]
        push_forward = torch.func.vjp(pull_back, tuple(map(torch.zeros_like, found)))[1]
        return push_forward(tuple(seeds))[0]

    def apart(self, seed_dims: _Dims) -> Sequence[int]:
        return [n for n, dim in zip(self.places, seed_dims, strict=True) if dim is not None]

    def fold(self, folding: Folding, seeds: Sequence[Tensor], dims: _Dims) -> list[Tensor]:
        return list(map(folding.like_input, self.places, seeds, dims))

    def unfold(self, folding: Folding, found: _Tensors) -> _Tensors:
        return tuple(map(folding.result_by_sample, found))


_Rule = _Gradients | _Tangents


class _Derivative(torch.autograd.Function):
    """A first derivative. It takes the call's tensors, the seeds, and what forward saved."""

    @classmethod
    def of(
        cls, rule: _Rule, tensors: Sequence[Tensor], seeds: Sequence[Tensor], saved: Sequence[Any]
    ) -> _Tensors:
        # A second derivative computes these again from the tensors.
        return cls.apply(rule, *tensors, *seeds, *(x if x is None else x.detach() for x in saved))

    @staticmethod
    def forward(rule: _Rule, *given: Tensor) -> _Tensors:
        tensors, seeds, saved = _split(rule, given)
        return rule.fused(tensors, seeds, Saved(*saved))

    @staticmethod
    def setup_context(ctx: Any, inputs: Sequence[Any], output: _Tensors) -> None:
        ctx.rule, *given = inputs
        ctx.save_for_backward(*given[: -len(Saved._fields)])

    @staticmethod
    def backward(ctx: Any, *d_outputs: Tensor) -> tuple[Tensor | None, ...]:
        given = dict(enumerate(ctx.saved_tensors))
        places = [n for n in given if ctx.needs_input_grad[1 + n]]

        def derivative(*own: Tensor) -> _Tensors:
            listed = [*(given | dict(zip(places, own, strict=True))).values()]
            return ctx.rule.plain(*_split(ctx.rule, listed)[:2])

        found = torch.func.vjp(derivative, *(given[n] for n in places))[1](d_outputs)
        gradients = dict(zip(places, found, strict=True))
        return None, *map(gradients.get, range(len(given) + len(Saved._fields)))

    @staticmethod
    def vmap(info: Any, dims: _Dims, rule: _Rule, *given: Tensor) -> tuple[_Tensors, int]:
        (tensors, seeds, saved), (_, seed_dims, saved_dims) = (
            _split(rule, given),
            _split(rule, dims[1:]),
        )
        site, folding = rule.site.folded(info, tensors, dims[1:], rule.apart(seed_dims))
        pairs = zip(saved, saved_dims, strict=True)
        found = _Derivative.of(
            replace(rule, site=site),
            folding.call.listed(),
            rule.fold(folding, seeds, seed_dims),
            [x if x is None else folding.like_result(x, dim) for x, dim in pairs],
        )
        return rule.unfold(folding, found), 0


def _split(rule: _Rule, given: Sequence[Any]) -> tuple[Sequence[Any], ...]:
    """The parts of `given` for the call's tensors, for the seeds, and for what forward saved."""
    count, stop = rule.site.count, rule.site.count + len(rule.places)
    return given[:count], given[count:stop], given[stop:]
