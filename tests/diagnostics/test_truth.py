"""What a report says is so: the line that it blames, the memory saved, and its warnings."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import compile_attn
from tests.harness import DEVICE
from tests.programs.case import Maker

WEIGHTS = 2 * 2 * 24 * 24 * 4  # Bytes.


def qkv():
    return Maker(DEVICE, torch.float32).many(3, 2, 2, 24, 16)


def attend(q, k, v):
    return (q @ k.mT).softmax(-1) @ v


def masked_sdpa(q, k, v):
    return F.scaled_dot_product_attention(q, k, v, q.new_ones(24, 24).tril().bool())


def test_moving_a_break_out_of_its_loop_is_the_fix():
    def before(q, k, v):
        for _ in range(2):
            if q.isnan().any():
                raise ValueError
            q = F.scaled_dot_product_attention(q, k, v)
        return q

    def after(q, k, v):
        if q.isnan().any():
            raise ValueError
        return masked_sdpa(q, k, v)

    [site] = compile_attn.explain(before)(*qkv()).sites
    assert site.missed and site.shapes == {"weights": (2, 2, 24, 24)}
    assert site.reason.source == "if q.isnan().any():" and "loop" in site.reason.remedy
    assert [x.fused for x in compile_attn.explain(after)(*qkv()).sites] == [True]


def test_backward_of_uncompiled_sdpa_is_no_second_site():
    def step(q, k, v):
        torch.compiler.disable(masked_sdpa)(q, k, v).sum().backward()

    assert [x.reason.code for x in compile_attn.explain(step)(*qkv()).sites] == ["not-compiled"]


def test_nn_transformer_must_be_told_that_its_mask_is_causal():
    model = nn.Transformer(16, 2, 1, 1, 16, 0.0, batch_first=True, device=DEVICE)
    x, mask = qkv()[0][0], model.generate_square_subsequent_mask(24, DEVICE)
    report = compile_attn.explain(model)(x, x, tgt_mask=mask)
    assert [x.missed and "tgt_is_causal=True" in x.reason.remedy for x in report.sites] == [
        True
    ] * 3
    assert [x.skips_site for x in report.graph_breaks] == [True]
    sites = compile_attn.explain(model)(x, x, tgt_mask=mask, tgt_is_causal=True).sites
    assert [(x.missed, x.location.file) for x in sites] == [(False, __file__)] * 3


@pytest.mark.parametrize(("before", "after"), [(True, True), (True, False), (False, True)])
def test_talking_heads_are_blamed_on_a_linear_layer(before, after):
    early, late = nn.Linear(2, 2, device=DEVICE), nn.Linear(2, 2, device=DEVICE)

    def program(q, k, v):
        s = q @ k.mT
        s = early(s.permute(0, 2, 3, 1)).permute(0, 3, 1, 2) if before else s
        w = s.softmax(-1)
        w = late(w.permute(0, 2, 3, 1)).permute(0, 3, 1, 2) if after else w
        return w @ v

    [site] = compile_attn.explain(program)(*qkv()).sites
    assert site.missed and ("early(" if before else "late(") in site.reason.source


def shared_weights(q, k, v):
    weights = (q @ k.mT).softmax(-1)
    return weights @ v, weights @ k


def joined(q, k, v, returns=False):
    weights = torch.cat([q @ k.mT, q @ v.mT], -1).softmax(-1)
    return weights[..., :24] @ v + weights[..., 24:] @ k, weights if returns else None


@pytest.mark.parametrize(
    ("program", "matrices"),
    [(masked_sdpa, 0), (shared_weights, 1), (joined, 2), (lambda *x: joined(*x, True), 0)],
)
def test_only_weights_that_are_gone_count_as_saved(program, matrices):
    sites = compile_attn.explain(program)(*qkv()).sites
    assert {x.fused for x in sites} == {True}
    assert sum(x.memory_saved for x in sites) == matrices * WEIGHTS


class Generating(nn.Module):
    def forward(self, x):
        return attend(x, x, x)

    def generate(self, x):
        return self(x)


def test_generate_is_only_warned_of_where_it_runs_uncompiled():
    model, x = Generating(), qkv()[0]
    compiled = torch.compile(model)
    assert not compile_attn.explain(compiled)(x).warnings
    for use, count in ((hasattr, 0), (lambda *y: getattr(*y)(x), 1)):
        script = torch.compiler.disable(lambda use=use: use(compiled, "generate"))
        assert len(compile_attn.explain(lambda script=script: script())().warnings) == count
    model.forward = torch.compile(model.forward)
    report = compile_attn.explain(model.generate)(x)
    assert not report.warnings and [site.fused for site in report.sites] == [True]


@pytest.mark.parametrize(
    ("backend", "warns"),
    [("inductor", False), ("compile_attn", False), ("aot_eager", True), (lambda x, _: x, True)],
)
def test_a_back_end_that_enable_does_not_reach(backend, warns):
    report = compile_attn.explain(torch.compile(Generating(), backend=backend))(qkv()[0])
    assert ['backend="compile_attn"' in x for x in report.warnings] == [True] * warns


def test_what_fullgraph_captures_is_no_break():
    def program(q, k, v):
        return (q @ k.mT / (q > 0).sum().item()).softmax(-1) @ v

    report = compile_attn.explain(torch.compile(program, fullgraph=True))(*qkv())
    assert [x.fused for x in report.sites] == [True] and not report.graph_breaks
    assert [x.cuts_site for x in compile_attn.explain(program)(*qkv()).graph_breaks] == [True]


def test_a_break_under_fullgraph_is_said_to_raise():
    def program(q, k, v):
        return attend(q if q.sum() > 0 else -q, k, v)

    [warning] = compile_attn.explain(torch.compile(program, fullgraph=True))(*qkv()).warnings
    assert "fullgraph=True" in warning
