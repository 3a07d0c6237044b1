"""Softmaxes over joined scores, edits through views, and what is done to rows afterwards."""

import math

import pytest
import torch
import torch.nn.functional as F

import compile_attn
from tests.harness import DEVICE, check, observe, slow
from tests.programs.case import INF, Maker, grid, logits

QUERIES, KEYS, CUT = 21, 34, 13


def inputs(m):
    keep = m.keep(2, 1, QUERIES, KEYS, empty=(3,))
    keep[..., 5, :CUT] = False
    return *m.qkv(QUERIES, KEYS, d=8), m.randn(3, 1, 4), keep


def joined_scores(q, k):
    return torch.cat([logits(q * 2, k[:, :, :CUT]), logits(q, k[:, :, CUT:]).tanh()], -1)


def joined(q, k, v, learned, keep):
    return joined_scores(q, k).masked_fill(~keep, -INF).softmax(-1) @ v


def joined_under_a_finite_mask(q, k, v, learned, keep):
    return joined_scores(q, k).masked_fill(~keep, torch.finfo(q.dtype).min).softmax(-1) @ v


def joined_and_cut_again(q, k, v, learned, keep):
    s = joined_scores(q, k)
    first, second = (s - s.amax(-1, keepdim=True)).softmax(-1).split([CUT, KEYS - CUT], -1)
    return first @ v[:, :, :CUT] + second @ v[:, :, CUT:]


def joined_after_separate_softmaxes(q, k, v, learned, keep):
    halves = [logits(q, x).softmax(-1) for x in k.split([CUT, KEYS - CUT], 2)]
    return torch.cat(halves, -1) @ v


def some_weights_dropped(q, k, v, learned, keep):
    return logits(q, k).softmax(-1)[..., 4:-6] @ v[:, :, 4:-6]


def several_sinks(q, k, v, learned, keep):
    s = logits(q, k).masked_fill(~keep, -INF)
    return torch.cat([learned.expand(2, -1, QUERIES, -1), s], -1).softmax(-1)[..., 4:] @ v


def scaled_sink(q, k, v, learned, keep):
    s = q @ k.mT
    sink = learned[..., :1].expand(*s.shape[:-1], 1)
    return (torch.cat([s, sink], -1) * 0.3).softmax(-1)[..., :-1] @ v


def one_key_edited(q, k, v, learned, keep):
    s = logits(q, k)
    s[..., 3] += learned[..., 0]
    return torch.cat([s[..., :-1], s[..., -1:] * 2], -1).softmax(-1) @ v


def scores_cut(q, k, v, learned, keep):
    return logits(q, k)[..., 2:, :-3].softmax(-1) @ v[:, :, 3:]


def slices_of_one_product_joined(q, k, v, learned, keep):
    s = logits(q, k)
    return torch.cat([s[..., :4] + learned, s[..., 4:] * 2], -1).softmax(-1) @ v


def edited_through_slices(q, k, v, learned, keep):
    s = logits(q, k)
    s[..., 1:, 2:6] += learned
    s[:, :, :3, 20:] = -INF
    s[..., -4:] = s[..., -4:] * 2 - learned
    return s.softmax(-1) @ v


def edited_as_a_grid(q, k, v, learned, keep):
    s = logits(q, k)
    patches = s[..., 1:, 2:].view(2, 3, 4, 5, 8, 4) + learned[:, None, None]
    s[..., 1:, 2:] = patches.view(2, 3, 20, 32)
    return s.softmax(-1) @ v


def edited_through_a_view_with_heads(q, k, v, learned, keep):
    s = torch.bmm(q.flatten(0, 1), k.flatten(0, 1).mT)
    s.view(2, 3, QUERIES, KEYS).masked_fill_(~keep, -1e4)
    return s.softmax(-1) @ v.flatten(0, 1)


def masked(q, k, keep):
    return logits(q, k).masked_fill(~keep, -INF)


def nan_to_num(q, k, v, learned, keep):
    return masked(q, k, keep).softmax(-1).nan_to_num() @ v


def nan_filled(q, k, v, learned, keep):
    p = masked(q, k, keep).softmax(-1)
    return p.masked_fill(p.isnan(), 0) @ v


def rows_filled(q, k, v, learned, keep):
    p = masked(q, k, keep).softmax(-1)
    return p.masked_fill(grid(p)[0] % 3 == 0, 0) @ v


def other_rows_filled(q, k, v, learned, keep):
    p = masked(q, k, keep).softmax(-1)
    return p.masked_fill(grid(p)[0] % 3 == 1, 0) @ v


def mask_built_twice(q, k, v, learned, keep):
    valid = keep[:, :, 3:4] | keep[:1, :, 4:5]
    s = logits(q, k).masked_fill(valid == False, -INF)  # noqa: E712
    return s.softmax(-1).masked_fill(valid == False, 0) @ v  # noqa: E712


def epsilon_in_the_sum(q, k, v, learned, keep):
    s = logits(q, k)
    e = (s - s.amax(-1, keepdim=True).detach()).exp()
    return e / (e.sum(-1, keepdim=True) + 0.3) @ v


def epsilon_with_no_shift(q, k, v, learned, keep):
    e = masked(q, k, keep).exp()
    return e @ v / (e.sum(-1, keepdim=True) + 0.3)


def sum_clamped(q, k, v, learned, keep):
    s = logits(q, k)
    e = (s - s.amax(-1, keepdim=True)).exp()
    return e / e.sum(-1, keepdim=True).clamp(min=1e-9) @ v


def products_scaled_apart(q, k, v, learned, keep):
    return (q[..., :4] @ k[..., :4].mT / 2 + q[..., 4:] @ k[..., 4:].mT / 2).softmax(-1) @ v


def products_scaled_differently(q, k, v, learned, keep):
    s = q[..., :4] @ k[..., :4].mT / 3 - learned[0, 0, 0] * (q[..., 4:] @ k[..., 4:].mT)
    return s.softmax(-1) @ v


def filled_under_another_mask(q, k, v, learned, keep):
    return masked(q, k, keep).softmax(-1).masked_fill(~keep.roll(1, 0) | (q[..., :1] > 1), 0) @ v


PROGRAMS = [
    joined,
    joined_under_a_finite_mask,
    joined_and_cut_again,
    joined_after_separate_softmaxes,
    some_weights_dropped,
    several_sinks,
    scaled_sink,
    one_key_edited,
    scores_cut,
    slices_of_one_product_joined,
    edited_through_slices,
    edited_as_a_grid,
    edited_through_a_view_with_heads,
    nan_to_num,
    nan_filled,
    rows_filled,
    other_rows_filled,
    mask_built_twice,
    epsilon_in_the_sum,
    epsilon_with_no_shift,
    sum_clamped,
    products_scaled_apart,
    products_scaled_differently,
    filled_under_another_mask,
]


def check_fused(program, **options):
    observed = check(program, inputs, **options)
    computed = {str(x.target) for graph in observed.graphs for x in graph.nodes}
    assert observed.sites
    assert not computed & {"aten.bmm.default", "aten.mm.default"}


@pytest.mark.parametrize("program", PROGRAMS)
def test_fused_exactly(program):
    check_fused(program)


@pytest.mark.parametrize(
    "program", [joined, joined_and_cut_again, nan_to_num, edited_through_slices]
)
@pytest.mark.parametrize(
    "options",
    [{"backend": "triton", "dtype": torch.float16}, {"dynamic": True}, {"train": False}],
    ids=["kernels", "dynamic", "inference"],
)
@slow
def test_in_other_modes(program, options):
    check_fused(program, **options)


@pytest.mark.parametrize("backend", ["tiled", "triton"])
def test_nan_to_num_also_erases_a_row_with_a_nan_score(backend):
    def poisoned(m):
        q, *rest = inputs(m)
        q.detach()[0, 0, 7, 0] = torch.nan
        return q, *rest

    assert check(nan_to_num, poisoned, backend=backend, train=False).sites == 1


def test_stretches_of_keys_draw_their_own_dropout():
    def program(q, k, v):
        s = torch.cat([logits(q, x) for x in k.chunk(2, 2)], -1)
        return F.dropout(s.softmax(-1), 0.5) @ v

    m = Maker(DEVICE, torch.float32)
    q, k, _ = m.qkv(64, grad=False)
    compile_attn.enable()
    with observe(codegen=True) as observed:
        kept = torch.compile(program)(q, k, torch.eye(64, device=DEVICE).expand(2, 3, -1, -1)) != 0
    assert observed.sites == 2
    assert 0.45 < (kept[..., :32] == kept[..., 32:]).float().mean() < 0.55


def through_detach(s):
    s.detach()[..., :4].mul_(3)


def through_data(s):
    s.data[..., :4] *= 3


def under_no_grad(s):
    with torch.no_grad():
        s[..., :4].mul_(3)


@pytest.mark.parametrize("edit", [through_detach, through_data, under_no_grad])
def test_edits_that_autograd_does_not_see(edit):
    def program(q, k, v, learned, keep):
        s = logits(q, k)
        edit(s)
        return s.softmax(-1) @ v

    compile_attn.enable()
    with observe() as observed:
        torch.compile(program)(*inputs(Maker(DEVICE, torch.float32)))
    assert observed.graphs and not observed.sites


def test_keys_of_each_querys_own_are_a_bias_and_copy_nothing():
    def program(q, k, v, relative):
        return (q @ k.mT + torch.einsum("bhid,ijd->bhij", q, relative)).softmax(-1) @ v

    with torch._inductor.config.patch(shape_padding=False):  # On a GPU it copies `relative`.
        observed = check(program, lambda m: (*m.qkv(QUERIES, KEYS, d=8), m.randn(QUERIES, KEYS, 8)))
    assert observed.sites == 1
    assert max(map(math.prod, observed.shapes())) <= QUERIES * KEYS * 8
