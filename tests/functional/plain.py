"""Attention written out for one sequence, in float64, and what it takes to compare with it."""

import math
from itertools import accumulate, product

import pytest
import torch
import torch.nn.functional as F

from tests.harness import DEVICE, cotangent
from tests.programs.case import Maker

HEADS, KEY_HEADS, HEAD_DIM = 4, 2, 16
TOLERANCES = {torch.float64: 1e-9, torch.float32: 1e-4, torch.float16: 8e-3, torch.bfloat16: 6e-2}


def maker(dtype=torch.float32):
    return Maker(DEVICE, dtype)


def ints(values):
    return torch.tensor(values, dtype=torch.int32, device=DEVICE)


def boundaries(lengths, start=0):
    return ints(list(accumulate(lengths, initial=start)))


def slopes_of(*shape):
    return (torch.rand(shape) * 0.3).to(DEVICE).requires_grad_()


def grid(**choices):
    """Parametrises a test over every combination."""
    cases = list(product(*choices.values()))
    ids = ["-".join(f"{name}={x}" for name, x in zip(choices, case)) for case in cases]
    return pytest.mark.parametrize(list(choices), cases, ids=ids)


def attention(
    q,
    k,
    v,
    softmax_scale=None,
    causal=False,
    window_size=(-1, -1),
    softcap=0.0,
    alibi_slopes=None,
    bias=0,
    sink=None,
    factor=1,
    empty_lse=math.inf,
    alibi_by_key=False,
):
    """[length, heads, head_dim] gives the result, the log-sum-exp and the probabilities."""
    k, v = (x.repeat_interleave(q.shape[1] // x.shape[1], 1) for x in (k, v))
    scores = torch.einsum("ihd,jhd->hij", q.double(), k.double())
    scores = scores * (q.shape[2] ** -0.5 if softmax_scale is None else softmax_scale)
    if softcap > 0:
        scores = softcap * (scores / softcap).tanh()
    i, j = (torch.arange(len(x), device=DEVICE) for x in (q, k))
    ahead = j - (i[:, None] + len(k) - len(q))
    scores = scores + bias
    if alibi_slopes is not None:
        scores = scores + alibi_slopes.double()[:, None, None] * (
            j if alibi_by_key else -ahead.abs()
        )
    left, right = (math.inf if side < 0 else side for side in window_size)
    is_seen = (ahead >= -left) & (ahead <= (0 if causal else right))
    weights = scores.exp() * is_seen
    total = weights.sum(-1) + (0 if sink is None else sink.double().exp()[:, None])
    is_empty = total == 0
    total = total.masked_fill(is_empty, 1)
    probs = weights / total[..., None]
    out = torch.einsum("hij,jhd->ihd", probs * factor, v.double())
    return out, total.log().masked_fill(is_empty, empty_lse), probs


def as_flash(options):
    """With no window, FlashAttention's causal kernel adds slope * j. The log-sum-exp shows it."""
    left, right = options.get("window_size", (-1, -1))
    return options | {"alibi_by_key": left < 0 and (right == 0 or options.get("causal", False))}


def each_sequence(qs, ks, vs, alibi_slopes=None, **options):
    """Three tuples, of what `attention` gives for each. Slopes are [heads] or [batch, heads]."""
    slopes = [None] * len(qs) if alibi_slopes is None else alibi_slopes.expand(len(qs), -1)
    found = (attention(*x[:3], alibi_slopes=x[3], **options) for x in zip(qs, ks, vs, slopes))
    return zip(*found)


def padded(probs):
    """Stacked, with zeros up to the most queries and keys."""
    rows, columns = (max(x.shape[n] for x in probs) for n in (1, 2))
    return torch.stack([F.pad(x, (0, columns - x.shape[2], 0, rows - x.shape[1])) for x in probs])


def batched(q, k, v, **options):
    outs, lses, probs = each_sequence(q, k, v, **options)
    return torch.stack(outs), torch.stack(lses), padded(probs)


def packed(q, ks, vs, queries, **options):
    outs, lses, probs = each_sequence(q.split(queries), ks, vs, **options)
    return torch.cat(outs), torch.cat(lses, 1), padded(probs)


def assert_agree(got, wanted, leaves=()):
    """The results, and the gradients that random cotangents of all of them give the leaves."""
    tolerance = TOLERANCES[got[0].dtype]
    leaves = [x for x in leaves if x is not None]

    def with_gradients(results):
        if not leaves:
            return [x.double() for x in results]
        seeds = [cotangent(x, n) for n, x in enumerate(results)]
        gradients = torch.autograd.grad(results, leaves, seeds, materialize_grads=True)
        return [x.double() for x in (*results, *gradients)]

    for n, (x, y) in enumerate(zip(with_gradients(got), with_gradients(wanted), strict=True)):
        size = y[y.isfinite()].square().mean().sqrt().nan_to_num().item()
        torch.testing.assert_close(
            x, y, atol=tolerance * max(size, 1), rtol=tolerance, msg=lambda s, n=n: f"item {n}: {s}"
        )


def shuffled_table(sequences, columns):
    """Page 0 belongs to nobody."""
    return (torch.randperm(sequences * columns) + 1).view(-1, columns).to(DEVICE, torch.int32)


def paged(sequences, table, page_size, page_count=None):
    """Pages that hold these sequences, and NaN in every other slot."""
    shape = (page_count or table.numel() + 1, page_size, *sequences[0].shape[1:])
    pages = sequences[0].new_full(shape, math.nan)
    for row, sequence in zip(table, sequences):
        slots = torch.arange(len(sequence), device=DEVICE)
        pages[row[slots // page_size], slots % page_size] = sequence
    return pages
