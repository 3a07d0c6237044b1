"""npu_fusion_attention and its gradient, against attention that is written out."""

import math
from itertools import pairwise

import pytest
import torch

from compile_attn.functional import npu_fusion_attention, npu_fusion_attention_grad
from tests.functional.plain import maker
from tests.harness import DEVICE, cotangent, observe

TRIANGLE = torch.ones(2048, 2048, dtype=torch.bool, device=DEVICE).triu(1)
RIGHT_HALF = (torch.arange(2048, device=DEVICE) >= 1024).expand(1024, 2048)
WITH_PREFIX = torch.cat([TRIANGLE, RIGHT_HALF])
HEADS, SCALE = 4, 0.3
ENDS = {"actual_seq_qlen": [3, 3, 8, 12, 0], "actual_seq_kvlen": [5, 6, 13, 19, 0]}


def positions(queries, keys):
    return torch.arange(queries, device=DEVICE)[:, None], torch.arange(keys, device=DEVICE)


def plain(q, k, v, masked=None, bias=0):
    k, v = (x.repeat_interleave(q.shape[1] // x.shape[1], 1) for x in (k, v))
    scores = q @ k.mT * SCALE + bias
    if masked is None:
        return scores.softmax(-1) @ v
    return (scores.masked_fill(masked, -1e30).softmax(-1) * ~masked) @ v


def assert_agrees(wanted, leaves, operands, layout, **options):
    """The result, its gradients by autograd, and those from the gradient function."""
    options["scale"] = SCALE
    out, top, total, _, seed, *_ = npu_fusion_attention(*operands, HEADS, layout, **options)
    d_out = cotangent(wanted, 0)
    gradients = torch.autograd.grad(wanted, leaves, d_out)
    given = {"softmax_max": top, "softmax_sum": total, "attention_in": out, "seed": seed}
    by_call = npu_fusion_attention_grad(*operands, d_out, HEADS, layout, **options, **given)
    got = out, torch.autograd.grad(out, leaves, d_out), by_call[: len(leaves)]
    torch.testing.assert_close(got, (wanted, gradients, gradients), atol=1e-4, rtol=1e-4)
    return top, total


@pytest.mark.parametrize("layout", ["BNSD", "BSND", "BSH", "sbh"])
def test_layouts(layout):
    def packed(x):
        x = torch.einsum(f"BNSD->{layout.upper().replace('H', 'ND')}", x)
        return x.flatten(2) if len(layout) == 3 else x

    q, k, v = maker().qkv(7, 9, h=HEADS, hk=2, d=16, dv=8)
    operands = [packed(x).detach().requires_grad_() for x in (q, k, v)]
    order = layout.upper().replace("H", "ND")
    shapes = (torch.einsum(f"BNSD->{order}", x).shape for x in (q, k, v))
    q, k, v = (torch.einsum(f"{order}->BNSD", x.reshape(s)) for x, s in zip(operands, shapes))
    top, total = assert_agrees(packed(plain(q, k, v)), operands, operands, layout)
    log_sum = (q @ k.repeat_interleave(2, 1).mT * SCALE).logsumexp(-1, keepdim=True)
    torch.testing.assert_close(top + total.log(), log_sum.expand(2, HEADS, 7, 8))


def mask_cases():
    i, j = positions(7, 9)
    random = ~maker().keep(2, 1, 7, 9, empty=(2,))
    prefixed = (j > i + 2) & (j >= torch.tensor([4, 6], device=DEVICE).view(2, 1, 1, 1))
    band = {"pre_tokens": 3, "next_tokens": 1}
    return [
        (0, random, {}, random),
        (0, (j < i - 3) | (j > i + 1), band, (j < i - 3) | (j > i + 1)),
        (1, random.to(torch.uint8), band, random),
        (2, TRIANGLE, {}, j > i),
        (2, None, {}, None),
        (3, TRIANGLE, {}, j > i + 2),
        (4, TRIANGLE, band, (j < i - 1) | (j > i + 3)),
        (5, prefixed, {"prefix": [4, 6]}, prefixed),
        (6, WITH_PREFIX, {"prefix": [4, 6]}, prefixed),
        (6, WITH_PREFIX, {"prefix": [5, 5]}, (j > i + 2) & (j >= 5)),
    ]


@pytest.mark.parametrize(("mode", "mask", "options", "masked"), mask_cases())
def test_sparse_modes(mode, mask, options, masked):
    qkv = maker().qkv(7, 9, h=HEADS, d=16)
    wanted = plain(*qkv, masked)
    assert_agrees(wanted, qkv, qkv, "BNSD", atten_mask=mask, sparse_mode=mode, **options)


@pytest.mark.parametrize("learned", [False, True])
@pytest.mark.parametrize(
    ("pse_type", "shape"),
    [(0, (1, HEADS, 9, 9)), (1, (2, HEADS, 1, 9)), (2, (HEADS,)), (3, (2, HEADS))],
)
def test_pse_types(pse_type, shape, learned):
    qkv, pse = maker().qkv(9, h=HEADS, d=16), maker().randn(*shape, grad=learned)
    i, j = positions(9, 9)
    distance = (j + 1 - i - 3).abs() ** (1 if pse_type == 2 else 0.5)
    bias = -pse[..., None, None] * distance if pse_type > 1 else pse * SCALE**pse_type
    options = {"pse": pse, "pse_type": pse_type, "q_start_idx": [3], "kv_start_idx": [1]}
    assert_agrees(plain(*qkv, bias=bias), [*qkv, *[pse] * learned], qkv, "BNSD", **options)


def test_a_compressed_bias():
    qkv, (i, j) = maker().qkv(1030, b=1, h=HEADS, d=8), positions(1030, 1030)
    bias = maker().randn(1, HEADS, 1, 1, grad=False) * (i - j).abs().log1p()
    options = {"pse": bias[:, :, -1024:], "pse_type": 0, "atten_mask": TRIANGLE, "sparse_mode": 3}
    assert_agrees(plain(*qkv, j > i, bias), qkv, qkv, "BNSD", **options)


@pytest.mark.parametrize("mode", [1, 2, 3, 4, 6, 7, 8])
def test_packed_sequences(mode):
    q, k, v = qkv = [x[0].detach().requires_grad_() for x in maker().qkv(13, 20, h=4, order="blhd")]
    shared, prefix, outs, log_sums = ~maker().keep(5, 7), [3, 0, 6, 4, 0], [], []
    spans = (list(pairwise([0, *ends[:-1]])) for ends in ENDS.values())
    for n, (queries, keys) in enumerate(zip(*spans)):
        parts = [x[slice(*at)].transpose(0, 1)[None] for x, at in zip(qkv, (queries, keys, keys))]
        i, j = positions(parts[0].shape[2], parts[1].shape[2])
        ahead = j - i - (len(j) - len(i))
        band = (ahead < -9) | (ahead > -1)
        masked = {
            1: shared[: len(i), : len(j)],
            2: j > i,
            3: ahead > 0,
            4: band,
            6: (ahead > 0) & (j >= prefix[n]),
            7: band if n == 3 else ahead > 0,
            8: band if n == 0 else j > i,
        }[mode]
        outs.append(plain(*parts, masked)[0].transpose(0, 1))
        scores = (parts[0] @ parts[1].mT * SCALE).masked_fill(masked, -math.inf)
        log_sums.append(scores.logsumexp(-1).flatten())
    options = {"sparse_mode": mode, "pre_tokens": 9, "next_tokens": -1, **ENDS}
    options |= {"atten_mask": {1: shared, 6: WITH_PREFIX}.get(mode, TRIANGLE)}
    options |= {"prefix": prefix} if mode == 6 else {}
    wanted = torch.cat([*outs, torch.zeros_like(q[:1])])
    top, total = assert_agrees(wanted, qkv, (q, k, v), "TND", **options)
    torch.testing.assert_close((top + total.log())[:12, :, 5].flatten(), torch.cat(log_sums))


def test_packed_sequences_with_their_own_slopes():
    qkv, slopes = maker().many(3, 9, HEADS, 16), maker().randn(2, HEADS)
    outs = []
    for slope, span in zip(slopes, (slice(0, 4), slice(4, 9))):
        i, j = positions(*[span.stop - span.start] * 2)
        parts = (x[span].transpose(0, 1)[None] for x in qkv)
        outs.append(plain(*parts, bias=-slope[:, None, None] * (i - j).abs())[0].transpose(0, 1))
    options = {"pse": slopes, "pse_type": 2} | dict.fromkeys(ENDS, (4, 9))
    assert_agrees(torch.cat(outs), [*qkv, slopes], qkv, "TND", **options)


def test_dropout_is_replayed_from_the_returned_seed():
    q, k, _ = maker().qkv(32, h=HEADS)
    v = torch.eye(32, device=DEVICE).repeat(2, HEADS, 1, 1).requires_grad_()
    kept = npu_fusion_attention(q, k, v, HEADS, "BNSD", keep_prob=0.75)[0] != 0
    assert kept.float().mean().item() == pytest.approx(0.75, abs=0.02)
    wanted = (plain(q, k, v.detach()) * kept / 0.75) @ v
    torch.manual_seed(0)
    assert_agrees(wanted, (q, k, v), (q, k, v), "BNSD", keep_prob=0.75)


def test_the_keywords_of_torch_npu_and_a_mask_for_each_head():
    """As diffusers calls it, but for the band."""
    qkv, (i, j) = maker().qkv(7, 9, h=HEADS, order="blhd"), positions(7, 9)
    mask = ~maker().keep(1, HEADS, 7, 9)
    options = {"pse": None, "scale": SCALE, "pre_tockens": 3, "next_tockens": 1, "sync": False}
    out, *_ = npu_fusion_attention(*qkv, HEADS, atten_mask=mask, input_layout="BSND", **options)
    wanted = plain(*(x.transpose(1, 2) for x in qkv), mask | (j < i - 3) | (j > i + 1))
    torch.testing.assert_close(out.transpose(1, 2), wanted, atol=1e-4, rtol=1e-4)


def test_the_positions_of_torch_npu():
    qkv, (i, j) = maker().qkv(7, 9, h=HEADS), positions(7, 9)
    pse = maker().randn(1, HEADS, 7, 9)
    rest = (pse, None, TRIANGLE, SCALE, 1.0, 3, 1, 0, None, None, None, 4, True, False, "", None)
    out, *_ = npu_fusion_attention(*qkv, HEADS, "BNSD", *rest)
    wanted = plain(*qkv, (j < i - 1) | (j > i + 3), pse * SCALE)
    torch.testing.assert_close(out, wanted, atol=1e-4, rtol=1e-4)


def test_a_sink_and_statistics_by_token_as_in_torch_npu():
    qkv, sink = maker().many(3, 9, HEADS, 16), maker().randn(HEADS)
    (q, k, v), (i, j) = (x.transpose(0, 1) for x in qkv), positions(9, 9)
    scores = (q @ k.mT * SCALE).masked_fill((i < 4) != (j < 4), -math.inf)
    scores = torch.cat([scores, sink.view(-1, 1, 1).expand(-1, 9, 1)], -1)
    wanted = (scores.softmax(-1)[..., :-1] @ v).transpose(0, 1)
    d_out = cotangent(wanted, 0)
    gradients = torch.autograd.grad(wanted, [*qkv, sink], d_out)

    options = {"sink": sink, "softmax_layout": "TND"} | dict.fromkeys(ENDS, (4, 9))
    out, top, total, *_ = npu_fusion_attention(*qkv, HEADS, "TND", scale=SCALE, **options)
    options |= {"softmax_max": top, "softmax_sum": total, "attention_in": out, "scale_value": SCALE}
    *by_call, d_pse, d_sink = npu_fusion_attention_grad(*qkv, d_out, HEADS, "TND", **options)
    got = out, torch.autograd.grad(out, [*qkv, sink], d_out), (*by_call, d_sink)
    torch.testing.assert_close(got, (wanted, gradients, gradients), atol=1e-4, rtol=1e-4)
    torch.testing.assert_close((top + total.log())[..., 3], scores.logsumexp(-1).T)
    assert d_pse is None


@pytest.mark.parametrize("dynamic", [False, True])
def test_compiled_without_a_graph_break(dynamic):
    def program(q, k, v, scale):
        options = {"atten_mask": TRIANGLE, "sparse_mode": 4, "next_tockens": 0, "scale": scale}
        out, top, total, *_ = npu_fusion_attention(q, k, v, HEADS, "BSND", **options)
        given = {"softmax_max": top, "softmax_sum": total, "attention_in": out}
        d_q = npu_fusion_attention_grad(q, k, v, out, HEADS, "BSND", **options, **given)[0]
        return out, d_q

    compiled = torch.compile(program, fullgraph=True, dynamic=dynamic)
    with observe():
        for lengths, scale in (((7, 9), 0.3), ((11, 17), 0.2)):
            qkv = maker().qkv(*lengths, h=HEADS, order="blhd")
            results = [function(*qkv, scale) for function in (compiled, program)]
            got, wanted = ((*x, *torch.autograd.grad(x[0].sum(), qkv)) for x in results)
            torch.testing.assert_close(got, wanted)


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"input_layout": "BHSD"}, "input_layout must be"),
        ({"input_layout": "BSH"}, "3-d operands"),
        ({"head_num": 3}, "head_num=3"),
        ({"padding_mask": TRIANGLE}, "padding_mask is reserved"),
        ({"keep_prob": 0}, "keep_prob"),
        ({"sparse_mode": 7}, "takes sparse_mode"),
        ({"sparse_mode": 6}, "prefix needs 2 entries"),
        ({"atten_mask": TRIANGLE}, "atten_mask must have the shape"),
        ({"atten_mask": TRIANGLE.float(), "sparse_mode": 2}, "bool or uint8"),
        ({"pse": torch.ones(5), "pse_type": 2}, "pse must have the shape"),
        ({"pse_type": 4}, "pse_type must be"),
        ({"pre_tokens": 1, "pre_tockens": 2}, "pre_tokens and pre_tockens"),
        ({"softmax_layout": "TND"}, "softmax_layout"),
        ({"sink": torch.ones(3)}, "sink must have the shape"),
        ({"dropout_mask": TRIANGLE}, "dropout_mask"),
        (ENDS, "only with input_layout TND"),
    ],
    ids=lambda x: x if isinstance(x, str) else "",
)
def test_bad_arguments_are_named(options, cause):
    qkv = maker().qkv(7, h=HEADS)
    with pytest.raises(ValueError, match=cause):
        npu_fusion_attention(*qkv, **{"head_num": HEADS, "input_layout": "BNSD"} | options)


@pytest.mark.parametrize("ends", [[5, 3], [5, 12], [0, 0], [9]])
def test_bad_lengths_are_named(ends):
    qkv = maker().many(3, 9, HEADS, 16)
    with pytest.raises(ValueError, match="actual_seq_qlen"):
        npu_fusion_attention(*qkv, HEADS, "TND", actual_seq_qlen=ends, actual_seq_kvlen=[4, 9])
