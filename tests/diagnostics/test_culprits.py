"""A reason names the step that is in the way, and what it advises does get the site fused."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn, vmap
from torch.utils.checkpoint import checkpoint

import compile_attn
from tests.harness import DEVICE, check, observe
from tests.patterns import test_chunked_bands as bands
from tests.programs.case import Maker

N, REACH = 24, 3
MIX = nn.Parameter(torch.ones(2, 2, device=DEVICE))
MLP = nn.Sequential(nn.Linear(2, 8), nn.ReLU(), nn.Linear(8, 2)).to(DEVICE)


def qkv(m=None):
    return (m or Maker(DEVICE, torch.float32)).many(3, 2, 2, N, 16)


def reason_for(program, inputs=None):
    [site] = compile_attn.explain(program)(*(inputs or qkv())).sites
    assert site.missed
    return site.reason


def same(x):
    return x


def attention(scores=same, weights=same):
    def program(q, k, v):
        s = scores(q @ k.mT)
        w = weights(s.softmax(-1))
        return w @ v

    return program


def power(w):
    return w**2  # Here.


def offset(w):
    return w + MIX[0, 0]  # Here.


def renormalised(w):
    w = w * w.new_ones(N, N).tril()
    return w / w.sum(-1, keepdim=True)  # Here.


def by_the_maximum(s):
    return s / s.amax(-1, keepdim=True)  # Here.


def rolled(w):
    return w.roll(1, -1)  # Here.


def skewed(s):
    return F.pad(s, (1, 0)).view(2, 2, -1, N)[:, :, 1:]  # Here.


def mixed(x):
    return torch.einsum("bhij,hg->bgij", x, MIX)  # Here.


def through_layers(s):
    return MLP(s.movedim(1, -1)).movedim(-1, 1)  # Here.


def additive(q, k, v):
    pairs = q[..., None, :2] + k[..., None, :, :2]  # Here.
    return MLP(pairs.tanh())[..., 0].softmax(-1) @ v


def overwritten(q, k, v):
    k = k / 4
    s = q @ k.mT
    k.zero_()  # Here.
    return s.softmax(-1) @ v, k


def entropy(q, k, v):
    w = (q @ k.mT).softmax(-1)
    spread = torch.special.entr(w).sum()  # Here.
    return F.dropout(w) @ v, spread


def gumbel(q, k, v):
    w = F.gumbel_softmax(q @ k.mT)  # Here.
    return w @ v


def complex_scores(q, k, v):
    s = (torch.complex(q, k) @ torch.complex(k, q).mT).real  # Here.
    return s.softmax(-1) @ v


def mapped_product(q, k, v):
    s = vmap(lambda q, k: vmap(torch.matmul)(q, k.mT).tanh().exp())(q, k)  # Here.
    return s.softmax(-1) @ v


def softmax_before_the_edge(q, k, v):
    def weights(q, k):
        return (q @ k.mT).softmax(-1)  # Here.

    return checkpoint(weights, q, k, use_reentrant=False) @ v


def softmax_after_the_edge(q, k, v):
    def result(s, v):
        return s.softmax(-1) @ v  # Here.

    return checkpoint(result, q @ k.mT, v, use_reentrant=False)


STEPS = {
    "power": ("not-a-softmax", attention(weights=power)),
    "offset": ("not-a-softmax", attention(weights=offset)),
    "renormalised": ("not-a-softmax", attention(weights=renormalised)),
    "by the maximum": ("unknown-step", attention(by_the_maximum)),
    "rolled": ("unknown-step", attention(weights=rolled)),
    "skewed": ("unknown-step", attention(skewed)),
    "mixed scores": ("unknown-step", attention(mixed)),
    "mixed weights": ("unknown-step", attention(weights=mixed)),
    "through layers": ("unknown-step", attention(through_layers)),
    "additive": ("not-a-product", additive),
    "overwritten": ("overwritten", overwritten),
    "entropy": ("weights-used", entropy),
    "gumbel": ("unknown-step", gumbel),
    "complex": ("dtype", complex_scores),
    "mapped product": ("transformed", mapped_product),
    "before the edge": ("opaque-code", softmax_before_the_edge),
    "after the edge": ("opaque-code", softmax_after_the_edge),
}


@pytest.mark.parametrize("name", STEPS)
def test_the_step_in_the_way_is_named(name):
    code, program = STEPS[name]
    reason = reason_for(program)
    assert reason.code == code and reason.source.endswith("# Here.")


def test_noise_in_a_step_of_its_own_is_fused():
    program = attention(lambda s: s - (-torch.rand_like(s).log()).log())
    assert [x.fused for x in compile_attn.explain(program)(*qkv()).sites] == [True]
    with observe() as observed:
        q, k, v = qkv()
        out = torch.compile(program, backend="compile_attn")(q, k, torch.ones_like(v))
    assert observed.sites == 1 and torch.allclose(out, torch.ones_like(out))


def test_scores_under_no_grad_are_not_said_to_be_edited():
    def program(q, k, v):
        with torch.no_grad():
            s = q @ k.mT
        return s.softmax(-1) @ v

    reason = reason_for(program)
    assert "grad mode" in reason.message and "detach" in reason.remedy
    assert [x.fused for x in compile_attn.explain(attention(torch.detach))(*qkv()).sites] == [True]


def test_a_region_that_returns_probabilities_is_no_site():
    def program(q, k, v):
        return checkpoint(lambda: (q @ k.mT).softmax(-1), use_reentrant=False).log(), q @ v.mT

    assert not compile_attn.explain(program)(*qkv()).sites


def one_query(q, k, v):
    return v.T @ (k @ q / 4).softmax(0)


def test_vmap_over_queries_would_copy_the_keys():
    reason = reason_for(vmap(vmap(vmap(one_query, (0, None, None)))))
    assert reason.code == "transformed" and "all the queries" in reason.remedy


@pytest.mark.parametrize("autocast", [False, True])
def test_a_query_with_its_own_keys_is_fused(autocast):
    def program(q, k, v):
        with torch.autocast(DEVICE, enabled=autocast):
            return vmap(vmap(one_query))(q[:, :, 0], k, v), one_query(q[0, 0, 0], k[0, 0], v[0, 0])

    assert check(program, qkv).sites == 2


def test_a_chunked_window_needs_fixed_sizes():
    inputs = bands.inputs(Maker(DEVICE, torch.float32))
    reason = reason_for(torch.compile(bands.result_of(), dynamic=True), inputs)
    assert reason.code == "size" and "dynamic=False" in reason.remedy
    assert reason.source.startswith("rows = F.pad(weights")


def test_a_chunked_window_that_is_no_band():
    reason = reason_for(bands.result_of(skew=0), bands.inputs(Maker(DEVICE, torch.float32)))
    assert reason.code == "unknown-step" and "as a mask" in reason.remedy


def test_relative_values_by_a_skew_are_blamed_for_the_stored_weights():
    def by_a_skew(q, k, v, table):
        w = (q @ k.mT).softmax(-1)
        flat = F.pad(F.pad(w, (0, N - 1)).flatten(2), (N, 0))
        by_distance = flat.unflatten(2, (N, 2 * N))[..., 1:]  # Here.
        return w @ v + by_distance @ F.pad(table, (0, 0, N - 1 - REACH, N - 1 - REACH))

    def looked_up(q, k, v, table):
        w, i = (q @ k.mT).softmax(-1), torch.arange(N, device=q.device)
        rows = F.pad(table, (0, 0, 1, 1))[(i - i[:, None]).clamp(-REACH - 1, REACH + 1) + REACH + 1]
        return w @ v + torch.einsum("bhij,ijd->bhid", w, rows)

    inputs = *qkv(), torch.randn(2 * REACH + 1, 16, device=DEVICE)
    fused, missed = compile_attn.explain(by_a_skew)(*inputs).sites
    assert fused.fused and not fused.memory_saved
    assert missed.reason.source.endswith("# Here.") and "by index" in missed.reason.remedy
    torch.testing.assert_close(looked_up(*inputs), by_a_skew(*inputs))
    sites = compile_attn.explain(looked_up)(*inputs).sites
    assert all(x.fused for x in sites) and any(x.memory_saved for x in sites)


def test_a_size_that_depends_on_data_is_not_given_as_zero():
    def program(q, k, v, keep):
        places = keep.nonzero()[:, 0]
        return attention(lambda s: s.cumsum(-1))(q, k[:, :, places], v[:, :, places])

    keep = torch.ones(N, device=DEVICE)
    [site] = compile_attn.explain(torch.compile(program, fullgraph=True))(*qkv(), keep).sites
    assert site.reason.code == "unknown-step" and not site.shapes
