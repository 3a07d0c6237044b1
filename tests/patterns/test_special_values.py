"""NaN, overflow and aliasing stay as eager has them."""

import pytest
import torch
import torch.nn.functional as F

import compile_attn
from tests.harness import DEVICE, check, observe
from tests.programs.case import INF, Maker, causal, grid, logits

N = 16


def inputs(m):
    padding = torch.zeros(2, 1, 1, N, dtype=torch.bool, device=m.device)
    padding[0, ..., :3] = True
    return *m.qkv(N, d=8), m.randn(N, 3), padding


def a_row_emptied_by_another_mask_than_is_filled(q, k, v, learned, padding):
    s = causal(logits(q, k)).masked_fill(padding, -INF)
    return s.softmax(-1).masked_fill(padding, 0) @ v


def a_slice_divided_by_its_positions(q, k, v, learned, padding):
    s = logits(q, k)
    positions = torch.arange(1, N, device=s.device)
    s[..., 1:] /= positions
    s[..., 1:] += N // positions
    return s.softmax(-1) @ v


def a_root_of_the_only_positive_scores(q, k, v, learned, padding):
    s = logits(q.abs(), k.abs()) * torch.where(torch.arange(N, device=q.device) < 4, -1, 1)
    return torch.cat([s[..., :4], s[..., 4:].sqrt()], -1).softmax(-1) @ v


def a_gain_on_a_slice_beside_masked_keys(q, k, v, learned, padding):
    s = logits(q, k)
    s = s.masked_fill(grid(s)[1] >= 10, -INF)
    s[..., :4] *= learned[0, 0]
    return s.softmax(-1) @ v


def a_row_of_nan_filled_with_zeros(q, k, v, learned, padding):
    weights = logits(q + torch.where(padding.mT, torch.nan, 0).to(q.dtype), k).softmax(-1)
    return weights.masked_fill(padding.mT, 0) @ v


def the_sum_of_an_empty_row(q, k, v, learned, padding):
    s = logits(q, k).masked_fill(padding.mT, -INF)
    exponentials = (s - s.amax(-1, keepdim=True).detach()).exp()
    total = exponentials.sum(-1, keepdim=True)
    return (exponentials / total).nan_to_num() @ v, total


def a_padded_logarithm(q, k, v, learned, padding):
    i, j = grid(s := logits(q, k))
    return (s + F.pad(learned[0, 0] * (i + j[1:]).to(s.dtype).log(), (1, 0))).softmax(-1) @ v


def a_mask_added_to_a_bias_by_grid_row(q, k, v, learned, padding):
    mask = torch.zeros(6 * N, 4, dtype=q.dtype, device=q.device)
    mask[0] = -INF
    bias = torch.addmm(mask, q.reshape(-1, 8), k[0, 0, :4].T).view(2, 3, N, 4, 1)
    return ((q @ k.mT).view(2, 3, N, 4, 4) + bias).flatten(-2).softmax(-1) @ v


def a_hash_that_wraps_in_32_bits(q, k, v, learned, padding):
    i, j = grid(s := logits(q, k))
    return (s + learned[(j - i).int() * 1103515245 % 13].permute(2, 0, 1)).softmax(-1) @ v


def nan_to_num_of_a_division_by_zero(q, k, v, learned, padding):
    s = logits(q, k)
    return (s.softmax(-1).tril(-1) / grid(s)[0]).nan_to_num() @ v


@pytest.mark.parametrize("backend", ["tiled", "triton"])
@pytest.mark.parametrize(
    ("program", "sites"),
    [
        (a_row_emptied_by_another_mask_than_is_filled, 1),
        (a_slice_divided_by_its_positions, 1),
        (a_root_of_the_only_positive_scores, 1),
        (a_gain_on_a_slice_beside_masked_keys, 1),
        (a_row_of_nan_filled_with_zeros, 1),
        (the_sum_of_an_empty_row, 1),
        (a_padded_logarithm, 1),
        (a_mask_added_to_a_bias_by_grid_row, 1),
        (a_hash_that_wraps_in_32_bits, 1),
        (nan_to_num_of_a_division_by_zero, 0),
    ],
)
def test_program(program, sites, backend):
    assert check(program, inputs, backend=backend).sites == sites


@pytest.mark.parametrize(
    "keeps",
    [
        lambda distance, number: distance < number,
        lambda distance, number: distance % number == 0,
        lambda distance, number: torch.minimum(distance, number) < 4,
    ],
    ids=["compared", "divided", "bounded"],
)
def test_a_single_number_wraps_beside_32_bits(keeps):
    def program(q, k, v, number):
        i, j = grid(s := logits(q, k))
        return s.masked_fill(~keeps((i - j).abs().int(), number), -INF).softmax(-1) @ v

    def given(m):
        return *m.qkv(N, d=8), m.ints(2**32 + 3)

    assert check(program, given, train=False).sites == 1


def test_an_int_that_varies_wraps_once_it_is_past_32_bits():
    def program(q, k, v, reach):
        j = torch.arange(N, dtype=torch.int32, device=q.device)
        return logits(q, k).masked_fill(j - j[:, None] > reach, -INF).softmax(-1) @ v

    qkv, compiled = Maker(DEVICE, torch.float32).qkv(N, grad=False), torch.compile(program)
    compile_attn.enable("tiled")
    with observe() as observed:
        for reach in (2, 5, 2**32 + 3):
            got, wanted = compiled(*qkv, reach), program(*qkv, reach)
            torch.testing.assert_close(got, wanted, atol=1e-4, rtol=1e-4)
    assert observed.sites == 2


def test_a_large_factor_on_one_of_two_products_does_not_overflow_float16():
    def program(q, k, v):
        return ((q * 256) @ (k / 2**14).mT * 300 + logits(v, v)).softmax(-1) @ v

    assert check(program, dtype=torch.float16, train=False).sites == 1


@pytest.mark.parametrize("train", [False, True])
def test_keys_and_masks_that_are_edited_between_two_sites(train):
    def program(q, k, v, keep):
        def attend():
            s = q @ k.to(q.dtype).repeat(1, 3, 1, 1).mT
            return s.masked_fill(~keep, -INF).softmax(-1) @ v

        first = attend()
        k.mul_(2)
        keep.fill_(True)
        return first, attend()

    def inputs(m):
        q, _, v = m.qkv(140, h=3, d=8)
        keep = torch.arange(140, device=m.device) < 100
        return q, m.randn(2, 1, 140, 8, dtype=torch.bfloat16, grad=False), v, keep

    assert check(program, inputs, train=train).sites == 2


def weights_and_their_copy(q, k, v):
    weights = logits(q, k).softmax(-1)
    copy = weights.clone()
    return copy @ v, weights, copy


def weights_edited_through_the_view_that_was_multiplied(q, k, v):
    weights = logits(k, q).softmax(-2)
    out = (view := weights.mT) @ v
    view[..., 0] = 0
    return out, weights, view


@pytest.mark.parametrize(
    "program", [weights_and_their_copy, weights_edited_through_the_view_that_was_multiplied]
)
def test_returned_weights_alias_as_in_eager(program):
    tensors = Maker(DEVICE, torch.float32).qkv(grad=False)
    compile_attn.enable()
    with observe() as observed:
        got, want = torch.compile(program)(*tensors), program(*tensors)
    for results in (got, want):
        results[1].add_(1)
    torch.testing.assert_close(got, want, atol=1e-4, rtol=1e-4)
    assert observed.sites == 1


def test_weights_need_no_gradient_where_only_the_values_do():
    def program(q, k, v):
        weights = logits(q.detach(), k.detach()).softmax(-1)
        return weights @ v, weights

    compile_attn.enable()
    with observe() as observed:
        results = torch.compile(program)(*Maker(DEVICE, torch.float32).qkv())
    assert ([x.requires_grad for x in results], observed.sites) == ([True, False], 1)
