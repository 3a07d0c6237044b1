"""Each way of building a mask or bias is inlined, and means what it means in eager."""

import pytest
import torch
import torch.nn.functional as F

from tests.harness import check, on_both_lowerings
from tests.programs.case import grid, logits

QUERIES, KEYS = 21, 34


def ones(i, j):
    return torch.ones(len(i), len(j), device=i.device)


def special_values(x):
    return x.nan_to_num(1, 2, -3) + x.isnan() - 2 * x.isinf() + x.isneginf() * 0.5


def edited(x, edit, t):
    edit(x, t)
    return x


def edit_slices(x, t):
    x[:5, 3:-9] = 2
    x[3:, -10:] += t[:10]
    x[1::3, 2:20:4] *= -1


def edit_lines(x, t):
    x[-2] = t[: x.shape[1]]
    x[:, 4] -= t[: x.shape[0]]
    x[3, 7] = 3


def edit_diagonals(x, t):
    x.fill_diagonal_(3)
    x.diagonal(2).mul_(t[: len(x)])
    x.diagonal(-4).zero_()


def edit_permuted(x, t):
    x.T[:4] = 0
    x.view(3, 7, 2, 17).permute(3, 0, 1, 2)[2:5].add_(t[:2])


def stale_view(x, t):
    view = x.T
    x[2:9] = t[: x.shape[1]]
    return view


STEPS = (torch.floor, torch.ceil, torch.trunc, torch.sign)
ACTIVATIONS = (F.softplus, F.silu, F.hardtanh, lambda x: x.abs().log1p())

# Each takes the indices, as a column and a row, and a table of 64 numbers.
BIASES = {
    "negative floor division": lambda i, j, t: (j - i) // 3 + (i - j) % -4,
    "wrapped number": lambda i, j, t: (i * j % 4 + 252).to(torch.uint8) == -1,
    "eye": lambda i, j, t: torch.eye(len(i), len(j), device=i.device),
    "flip": lambda i, j, t: ones(i, j).tril(2).flip(-1),
    "triangles": lambda i, j, t: ones(i, j).triu(-3) - 2 * ones(i, j).tril(-5),
    "stepped slice": lambda i, j, t: (i > torch.arange(2 * len(j) + 1, device=i.device))[:, 1::2],
    "negative slice": lambda i, j, t: (i + 9 > torch.arange(50, device=i.device))[:, -len(j) :],
    "concatenation": lambda i, j, t: torch.cat([i > j[:10], t[:24] * (i < 7)], -1),
    "padding": lambda i, j, t: F.pad((i[2:] > j[:-3]).to(t.dtype), (3, 0, 0, 2), value=-2),
    "negative indices": lambda i, j, t: t[j - i],
    "embedding": lambda i, j, t: F.embedding((j - i).abs(), t.view(-1, 1))[..., 0],
    "gather": lambda i, j, t: t.expand(len(i), -1).gather(1, (i + j).clamp(max=40)),
    "blocks": lambda i, j, t: t.view(8, 8)[i // 4, j // 5],
    "repeat": lambda i, j, t: (i[:7] > j[:17]).repeat(3, 2),
    "uneven reshape": lambda i, j, t: (j[:, None] > i.T).reshape(len(i), len(j)),
    "logic": lambda i, j, t: (i > j).logical_xor(t[: len(j)] > 0) | (i == j) & (j != 3),
    "booleans as numbers": lambda i, j, t: (i > j) + (j > 20) * (i > 3),
    "wrap-around": lambda i, j, t: (i * j).to(torch.int8) / 64,
    "fractional threshold": lambda i, j, t: i - j > -2.5,
    "cut to integer": lambda i, j, t: (t[: len(j)] * (i - 10)).long().clamp(-2, 2),
    "powers": lambda i, j, t: ((i - j) / 9) ** 2 - ((i + j + 1) / 9).rsqrt() + (i + j + 1).log2(),
    "in place": lambda i, j, t: ones(i, j).mul_(t[: len(j)]).clamp_(-1, 1).masked_fill_(i < j, 2),
    "split": lambda i, j, t: (i * 2 > torch.arange(68, device=i.device)).chunk(2, -1)[1],
    "select": lambda i, j, t: (t[:3, None, None] * (i > j))[-1],
    "stack": lambda i, j, t: torch.stack([i > j[:17], i < j[17:] - 9], -1).flatten(-2),
    "roll": lambda i, j, t: (i > j).roll((3, -5), (0, 1)),
    "windows": lambda i, j, t: t[:54].unfold(0, len(j), 1).flip(0),
    "diagonal": lambda i, j, t: (t[:3, None, None, None] * (i > j) * t[3:7, None, None]).diagonal(
        1
    )[..., 2],
    "division towards zero": lambda i, j, t: (j - i).div(-4, rounding_mode="trunc"),
    "steps": lambda i, j, t: sum(f(t[: len(j)] * (i - 10)) for f in STEPS) * 0.1,
    "waves": lambda i, j, t: (i * t[: len(j)]).sin() + (i - j).cos(),
    "real powers": lambda i, j, t: (
        (i - j).abs() ** 0.7 * -0.1 + 0.9 ** (i + j) + ((i - j) / 20) ** 5
    ),
    "activations": lambda i, j, t: sum(f(t[: len(j)] * (i - 10)) for f in ACTIVATIONS) * 0.1,
    "special values": lambda i, j, t: special_values(t[: len(j)] * (j % 3) / (i % 2)),
    "logarithmic buckets": lambda i, j, t: t[((j - i).abs() + 1).log2().mul(3).long()],
    "rounded threshold": lambda i, j, t: (j - i) / 10 > 0.3,
    "edited slices": lambda i, j, t: edited(ones(i, j), edit_slices, t),
    "edited lines": lambda i, j, t: edited(ones(i, j), edit_lines, t),
    "edited diagonals": lambda i, j, t: edited(ones(i, j), edit_diagonals, t),
    "edited through permuted views": lambda i, j, t: edited(ones(i, j), edit_permuted, t),
    "view from before the edit": lambda i, j, t: stale_view(ones(j, i), t),
}


@pytest.mark.parametrize(("name", "backend"), on_both_lowerings(BIASES))
def test_bias(name, backend):
    def program(q, k, v, table):
        s = logits(q, k)
        return (s + BIASES[name](*grid(s), table)).softmax(-1).to(v.dtype) @ v

    def inputs(m):
        return *m.qkv(QUERIES, KEYS, b=1, h=1, d=8), m.randn(64, grad=False)

    observed = check(program, inputs, backend=backend, train=False)
    assert observed.sites == 1
    assert not observed.stores(QUERIES, KEYS)


@pytest.mark.parametrize("bound", ["number", "tensor"])
def test_a_score_at_the_bound_of_a_clamp_has_eagers_gradient(bound):
    """PyTorch 2.14 changed it."""

    def program(q, k, v, limit):
        bounds = (-1, 1) if bound == "number" else (-limit, limit)
        return (q @ k.mT).clamp(*bounds).softmax(-1) @ v

    def inputs(m):
        whole = (x.detach().round() for x in (*m.qkv(9, d=4), m.randn(3, 1, 1, mean=2, std=0.3)))
        return tuple(x.requires_grad_() for x in whole)

    assert check(program, inputs).sites == 1


def test_a_clamp_whose_bounds_meet_or_cross_has_eagers_gradient():
    def program(q, k, v, low, high):
        return (q @ k.mT).clamp(low, high).softmax(-1) @ v

    def inputs(m):
        whole = (x.detach().round() for x in (*m.qkv(9, d=4), *m.many(2, 3, 9, 9)))
        return tuple(x.requires_grad_() for x in whole)

    assert check(program, inputs).sites == 1
