"""What a report says of sites and graph breaks."""

import math

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import compile_attn
from compile_attn._diagnostics.places import moved
from tests import zoo
from tests.harness import DEVICE
from tests.programs import BY_NAME
from tests.programs.case import Maker, causal, grid, logits


def qkv(*args, **kwargs):
    return Maker(DEVICE, torch.float32).qkv(*args, **kwargs)


def explain_case(name):
    return compile_attn.explain(BY_NAME[name].fn)(*BY_NAME[name].make_inputs(DEVICE, torch.float32))


def explain_model(name):
    case = zoo.build(name, DEVICE, torch.float32, "eager")
    return compile_attn.explain(case.model)(**case.inputs)


def test_all_that_is_said_of_a_fused_site():
    def program(q, k, v):
        i, j = grid(s := q @ k.repeat_interleave(4, 1).mT / 4)
        weights = s.masked_fill((j > i) | (i - j >= 300), -math.inf).softmax(-1)
        return weights @ v.repeat_interleave(4, 1)

    [site] = compile_attn.explain(program)(*qkv(640, b=1, h=4, hk=1, d=8)).sites
    assert (site.fused, site.reason, site.module, site.dtype) == (True, None, "", "float32")
    assert (site.location.file, site.location.line) == (
        __file__,
        program.__code__.co_firstlineno + 3,
    )
    assert site.shapes == {"query": (1, 4, 640, 8), "key": (1, 1, 640, 8), "value": (1, 1, 640, 8)}
    assert site.features == "causal, window 300, 4 query heads for each key"
    assert site.formula == "where(i < j or 300 <= i - j, -inf, dot(q, k) / 4)"
    assert site.backend == ("triton" if DEVICE == "cuda" else "cpu_library")
    assert site.memory_saved == 4 * 640 * 640 * 4
    assert site.mask.tiles == ("+....", "#+...", "+#+..", "++#+.", ".++#+")
    assert (site.mask.skipped, site.mask.partial, site.mask.full) == (11, 10, 4)
    assert site.mask.pairs[-1] == "." * 25 + "#" * 23


@pytest.mark.parametrize(
    ("name", "features"),
    [
        ("matmul_divide", "plain"),
        ("causal_bottom_right", "causal"),
        ("key_padding", "key padding"),
        ("documents_from_ids", "causal, documents"),
        ("alibi_causal", "causal, bias by distance"),
        ("dense_bias", "causal, learned bias for each pair"),
        ("t5_buckets", "learned bias table"),
        ("sdpa_dense_mask", "mask tensor, 2 query heads for each key"),
        ("dropout_identity_values", "dropout 0.25"),
    ],
)
def test_features_of_programs(name, features):
    assert [site.features for site in explain_case(name).sites] == [features]


@pytest.mark.parametrize(
    ("keep", "features"),
    [
        (lambda i, j: (i - j).abs() <= 4096, "window 8193"),
        (lambda i, j: (i // 16 == j // 16) & (j <= i), "causal, chunks of 16"),
        (lambda i, j: (i - j) % 2 == 0, "mask from positions"),
    ],
)
def test_masks_are_named_by_what_they_do(keep, features):
    def program(q, k, v):
        s = 30 * torch.tanh(logits(q, k) / 30)
        return (s + (1 - keep(*grid(s)).float()) * -1e9).softmax(-1) @ v

    [site] = compile_attn.explain(program)(*qkv()).sites
    assert site.features == f"{features}, soft cap 30"


@zoo.needs_release_5
def test_layers_have_their_paths_and_a_router_is_no_miss():
    sites = explain_model("gpt_oss").sites
    shared = "key padding, sink, 2 query heads for each key"
    assert [(x.module, x.features) for x in sites if x.fused] == [
        ("model.layers.0.self_attn", f"causal, window {zoo.WINDOW}, {shared}"),
        ("model.layers.1.self_attn", f"causal, {shared}"),
    ]
    assert not any(site.missed for site in sites)


def test_a_call_that_keeps_pytorchs_kernel_is_neither_fused_nor_missed():
    def program(q, k, v):
        return F.scaled_dot_product_attention(q, k, v, is_causal=True)

    [site] = compile_attn.explain(program)(*qkv()).sites
    assert (site.backend, site.features) == ("pytorch", "causal")
    assert not (site.fused or site.missed)


def test_a_fallback_says_why():
    compile_attn.enable("triton")
    [site] = explain_case("head_dim_576").sites
    assert (site.backend, "in float32" in site.fallback) == ("tiled", True)


def test_a_site_in_a_pytorch_layer_is_placed_at_its_caller():
    layer = nn.MultiheadAttention(32, 4, device=DEVICE)
    [site] = compile_attn.explain(lambda x: layer(x, x, x)[0])(qkv()[0][0]).sites
    assert (site.fused, site.location.file, site.module) == (True, __file__, "layer")


def half_a_site_in_cond(q, k, v):
    return torch.cond(q.sum() > 0, torch.sin, torch.cos, (q @ k.mT,)).softmax(-1) @ v


def sorted_weights(q, k, v):
    return logits(q, k).softmax(-1).sort(-1).values @ v


def by_hand_over_the_queries(q, k, v):
    e = logits(q, k).exp()
    return (e / e.sum(-2, keepdim=True)) @ v


def two_dimensional(q, k, v):
    return (q[0, 0] @ k[0, 0].T).softmax(-1).cumsum(-1) @ v[0, 0]


@pytest.mark.parametrize(
    ("program", "culprit"),
    [
        (half_a_site_in_cond, "torch.cond"),
        (sorted_weights, ".sort("),
        (by_hand_over_the_queries, "e.sum("),
        (two_dimensional, ".cumsum("),
        (BY_NAME["topk_on_scores"].fn, "topk"),
        (BY_NAME["talking_heads"].fn, "einsum"),
    ],
)
def test_a_near_miss_points_at_the_line_to_change(program, culprit):
    case = BY_NAME.get(program.__name__)
    inputs = case.make_inputs(DEVICE, torch.float32) if case else qkv(grad=False)
    [site] = compile_attn.explain(program)(*inputs).sites
    assert site.missed and culprit in site.reason.source


def test_a_contrastive_loss_is_no_site():
    def loss(q, k, v):
        return F.cross_entropy(q[0, 0] @ k[0, 0].T, torch.arange(45, device=q.device))

    assert compile_attn.explain(loss)(*qkv()).sites == ()


def test_breaks_that_cut_come_first_then_those_that_hide_a_mask():
    def program(q, k, v):
        q = q * 2
        torch._dynamo.graph_break("harmless")
        mask = causal(q.new_zeros(45, 45))
        torch._dynamo.graph_break("after the mask")
        out = (logits(q, k) + mask).softmax(-1) @ v
        weights = logits(out, k).softmax(-1)
        torch._dynamo.graph_break("after the softmax")
        return weights @ v

    report = compile_attn.explain(program)(*qkv())
    assert [(x.source.split('"')[1], x.cuts_site, x.hides_mask) for x in report.graph_breaks] == [
        ("after the softmax", True, False),
        ("after the mask", False, True),
        ("harmless", False, False),
    ]
    assert [site.fused for site in report.sites] == [True, False]
    assert report.sites[1].reason.location == report.graph_breaks[0].location


def test_a_break_in_a_loop_leaves_no_graph_and_is_still_named():
    def program(q, k, v):
        for _ in range(2):
            s = q @ k.mT
            if s.max() > 1:
                s = s / 2
            q = s.softmax(-1) @ v
        return q

    report = compile_attn.explain(program)(*qkv())
    assert [(x.source, x.skips_site) for x in report.graph_breaks] == [("if s.max() > 1:", True)]
    [reason] = [site.reason for site in report.sites]
    assert (reason.code, reason.source) == ("not-compiled", "if s.max() > 1:")
    assert "loop" in reason.remedy and "first product" not in str(report)


@pytest.mark.parametrize("mode", [torch.enable_grad, torch.inference_mode])
def test_a_branch_on_the_scores(mode):
    with mode():
        [found] = explain_case("branch_on_scores").graph_breaks
    assert (found.source, found.cuts_site) == ("if s.max() > 1.0:", True)


def test_deberta_is_cut_in_each_layer():
    report = explain_model("deberta")
    assert [site.module for site in report.sites] == [
        f"encoder.layer.{n}.attention.self" for n in range(2)
    ]
    assert "att_span" in report.graph_breaks[0].source and report.graph_breaks[0].cuts_site


@pytest.mark.parametrize(
    ("path", "old", "wanted"),
    [
        ("layers.1", "layers.1", "layers.2"),
        ("layers.1.attn", "layers.1", "layers.2.attn"),
        ("attn", "", "layers.2.attn"),
        ("layers.10.attn", "layers.1", "layers.10.attn"),
    ],
)
def test_only_paths_within_a_layer_move_when_another_runs_its_graph(path, old, wanted):
    assert moved(path, old, "layers.2") == wanted


def test_generate_is_explained_as_if_the_model_were_compiled_in_place():
    case = zoo.build("gpt2", DEVICE)
    generate = torch.compile(case.model).generate
    report = compile_attn.explain(generate)(case.inputs["input_ids"], max_new_tokens=1)
    assert "model.compile()" in report.warnings[0]
    assert [site.fused for site in report.sites] == [True] * case.sites
    assert case.model._compiled_call_impl is None


def test_generate_within_a_compiled_function_is_compiled_with_it():
    class Model(nn.Linear):
        def generate(self, x):
            return (self(x) @ x.mT).softmax(-1) @ x

    model = torch.compile(Model(8, 8))
    report = compile_attn.explain(lambda x: model.generate(x))(torch.ones(2, 5, 8))
    assert ([site.fused for site in report.sites], report.warnings) == ([True], ())


def test_what_is_no_model_is_refused():
    with pytest.raises(TypeError, match="a module or a function"):
        compile_attn.explain("gpt2")


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
@pytest.mark.parametrize("layout", [torch.jagged, torch.strided])
def test_attention_on_nested_tensors_beside_a_plain_site(layout, mode):
    def program(x, parts):
        out = (x @ x.mT).softmax(-1) @ x
        torch._dynamo.graph_break()
        nested = torch.nested.nested_tensor(parts, layout=layout).transpose(1, 2)
        nested = nested if layout == torch.jagged else nested.contiguous()
        return out, F.scaled_dot_product_attention(nested, nested, nested)

    with mode():
        x = torch.randn(2, 5, 8, device=DEVICE)
        parts = [torch.randn(n, 2, 8, device=DEVICE) for n in (3, 7)]
        report = compile_attn.explain(program)(x, parts)
    ours = [site for site in report.sites if site.fused and site.backend != "pytorch"]
    assert [site.shapes["query"][-2:] for site in ours] == [(5, 8)]
