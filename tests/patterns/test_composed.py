"""Attention programs that are composed at random are fused, and give eager's results."""

import os
from dataclasses import dataclass

import torch
import torch.nn.functional as F
from hypothesis import Phase, assume, example, given, settings
from hypothesis import strategies as st

from tests.harness import KERNEL_DTYPES, check
from tests.programs.case import INF, grid

EXAMPLES = int(os.environ.get("COMPOSED_EXAMPLES", 8))

ORDERS = ["bhld", "blhd", "lbhd"]
GROUPINGS = {
    "repeat_interleave": lambda x, n: x.repeat_interleave(n, 1),
    "expand": lambda x, n: x[:, :, None].expand(-1, -1, n, -1, -1).flatten(1, 2),
    "repeat": lambda x, n: x.repeat(1, n, 1, 1),
}
PRODUCTS = {
    "matmul": lambda q, k: q @ k.mT,
    "transposed": lambda q, k: (k @ q.mT).mT,
    "einsum": lambda q, k: torch.einsum("bhid,bhjd->bhij", q, k),
    "bmm": lambda q, k: torch.bmm(q.flatten(0, 1), k.flatten(0, 1).mT).unflatten(0, q.shape[:2]),
    "halves": lambda q, k: q[..., :4] @ k[..., :4].mT + q[..., 4:] @ k[..., 4:].mT,
    "scaled halves": lambda q, k: q[..., :4] @ k[..., :4].mT * 0.7 - q[..., 4:] @ k[..., 4:].mT,
}


def edited(s, x):
    s[..., 1:] -= x[:, :1, 1:]
    return s


# Each takes the scores, and `x` with one learned number for each head, query and key.
BIASES = {
    "none": lambda s, x: s,
    "soft cap": lambda s, x: 3 * torch.tanh(s / 3),
    "dense": lambda s, x: s + x,
    "by key": lambda s, x: s - x[:, :1],
    "scale by query": lambda s, x: s * x[..., :1].sigmoid(),
    "alibi": lambda s, x: (
        s - (x[:, :1, :1].abs() * 0.1 * (grid(s)[0] - grid(s)[1]).abs()).to(s.dtype)
    ),
    "in place": lambda s, x: s.add_(x[0], alpha=0.5),
    "table": lambda s, x: s + x[:, 0, (grid(s)[1] - grid(s)[0]).clamp(-2, 1)],
    "first keys": lambda s, x: torch.cat([s[..., :1] + x[..., :1], s[..., 1:]], -1),
    "edited": edited,
}
# Each takes the indices and a random [batch, keys] mask. All keep the first key.
MASKS = {
    "causal": lambda i, j, valid: j <= i,
    "window": lambda i, j, valid: (j == 0) | ((i - j).abs() < 50),
    "chunks": lambda i, j, valid: (j == 0) | ((i - 3) // 130 == (j - 3) // 130),
    "padding": lambda i, j, valid: (j == 0) | valid[:, None, None],
    "long padding": lambda i, j, valid: j <= valid.sum(-1)[:, None, None, None] // 2,
}
MASKINGS = {
    "fill": lambda s, keep: s.masked_fill(~keep, -INF),
    "finite fill": lambda s, keep: torch.where(keep, s, -1e4),
    "add": lambda s, keep: s + torch.where(keep, 0, -INF).to(s.dtype),
    "add min": lambda s, keep: s + (1 - keep.to(s.dtype)) * torch.finfo(s.dtype).min,
    "clamp": lambda s, keep: (s + torch.where(keep, 0, -INF).to(s.dtype)).clamp(min=-6e4),
    "none": lambda s, keep: s,
}


def by_hand(s):
    e = (s - s.amax(-1, keepdim=True)).exp()
    return e / e.sum(-1, keepdim=True)


SOFTMAXES = {
    "plain": lambda s: s.softmax(-1),
    "float32": lambda s: s.softmax(-1, dtype=torch.promote_types(s.dtype, torch.float32)).to(
        s.dtype
    ),
    "by hand": by_hand,
    "log": lambda s: s.log_softmax(-1).exp(),
    "zero sink": lambda s: F.pad(s, (1, 0)).softmax(-1)[..., 1:],
    "two sinks": lambda s: F.pad(s, (0, 2), value=0.5).softmax(-1)[..., :-2],
    "nan_to_num": lambda s: s.softmax(-1).nan_to_num(),
}
ENDINGS = {
    "matmul": lambda p, v: p @ v,
    "transposed": lambda p, v: (v.mT @ p.mT).mT,
    "merged heads": lambda p, v: (p @ v).transpose(1, 2).flatten(2),
    "einsum": lambda p, v: torch.einsum("bhij,bhjd->ibhd", p, v).contiguous(),
    "with weights": lambda p, v: (p @ v, p),
}


@dataclass(frozen=True)
class Recipe:
    order: str
    grouping: str
    product: str
    bias: str
    mask: str
    masking: str
    softmax: str
    ending: str
    batch: int
    key_heads: int
    group: int
    queries: int
    keys: int

    def inputs(self, m):
        heads = self.key_heads * self.group
        shape = {"b": self.batch, "h": heads, "hk": self.key_heads, "d": 12, "dv": 16}
        qkv = m.qkv(self.queries, self.keys, order=self.order, **shape)
        return *qkv, m.randn(heads, self.queries, self.keys), m.keep(self.batch, self.keys)

    def program(self, q, k, v, learned, valid):
        q, k, v = (x.permute([self.order.index(axis) for axis in "bhld"]) for x in (q, k, v))
        k, v = (GROUPINGS[self.grouping](x, self.group) for x in (k, v))
        s = BIASES[self.bias](PRODUCTS[self.product](q, k) * 0.3, learned)
        s = MASKINGS[self.masking](s, MASKS[self.mask](*grid(s), valid))
        return ENDINGS[self.ending](SOFTMAXES[self.softmax](s), v)


TABLES = (ORDERS, GROUPINGS, PRODUCTS, BIASES, MASKS, MASKINGS, SOFTMAXES, ENDINGS)
SIZES = ([2, 1], [2, 1], [1, 3], [140, 1, 5, 256], [270, 2, 33, 128])
recipes = st.builds(Recipe, *(st.sampled_from(list(choices)) for choices in (*TABLES, *SIZES)))
SPLITS_AN_AXIS_LATE = Recipe(
    *("bhld", "repeat", "matmul", "dense", "causal", "fill", "by hand", "matmul"), 2, 2, 3, 5, 33
)
runs = st.sampled_from([("tiled", torch.float32), *(("triton", dtype) for dtype in KERNEL_DTYPES)])


@settings(max_examples=EXAMPLES, phases=[Phase.explicit, Phase.generate])
@example(SPLITS_AN_AXIS_LATE, ("tiled", torch.float32), False, True)
@given(recipes, runs, st.sampled_from([False, False, False, True]), st.sampled_from([True, False]))
def test_composed_programs(recipe, run, dynamic, train):
    backend, dtype = run
    options = {"backend": backend, "dtype": dtype, "dynamic": dynamic, "train": train}
    assume(recipe.ending != "with weights" or recipe.softmax != "nan_to_num")
    assert check(recipe.program, recipe.inputs, **options).sites == 1
