"""The kernels compile for each GPU that we support, within its shared memory."""

import pytest
import torch
import torch.nn.functional as F
import triton

from compile_attn.functional import (
    _site,
    flash_attn_func,
    flash_attn_varlen_func,
    flash_attn_with_kvcache,
)
from tests.harness import RUNS_ALL, slow
from tests.lowerings.offline import CARDS, compiling_for, fused, training_step
from tests.programs.case import Maker, causal, grid, logits

pytestmark = pytest.mark.builds
KERNELS = {"forward", "backward_queries", "backward_keys"}
WITH_TMA = {"sm_90", "sm_100", *["sm_120"] * (not triton.__version__.startswith("3.6."))}


def cards(*usual):
    """Each case takes half a minute, so by default the cases share the cards out among them."""
    return list(CARDS) if RUNS_ALL else list(usual)


def plain(q, k, v):
    return causal(logits(q, k)).softmax(-1) @ v


def everything(q, k, v, bias, gate, mask, sink):
    s = 20 * torch.tanh(logits(q, k.repeat_interleave(2, 1)) / 20) + bias
    s = causal(s + (gate[..., None] - gate[..., None, :]) + mask)
    s = torch.cat([s, sink.expand(*s.shape[:-1], 1)], -1)
    return F.dropout(s.softmax(-1)[..., :-1], 0.1) @ v.repeat_interleave(2, 1)


def assert_fits(started, card, names):
    assert {kernel.name for kernel in started} - {"preprocess"} == names
    assert {kernel.target for kernel in started} == {card.target}
    assert max(kernel.shared for kernel in started) <= card.shared_memory


@pytest.mark.parametrize(
    ("card", "dtype", "head_dim"),
    [
        *((card, torch.float16, 64) for card in cards("sm_89", "sm_100", "sm_120", "gfx90a")),
        *((card, torch.bfloat16, 64) for card in cards("gfx1100")),
        *((card, torch.bfloat16, 256) for card in cards()),
        *((card, torch.float32, 256) for card in cards()),
    ],
    ids=str,
)
def test_causal(card, dtype, head_dim):
    with compiling_for(CARDS[card]) as started:
        training_step(plain, Maker("cpu", dtype).qkv(160, d=head_dim))
    assert_fits(started, CARDS[card], KERNELS | ({"row_deltas"} if dtype.itemsize == 4 else set()))
    with_tma = {x.name for x in started if getattr(x, "tensordesc_meta", None)}
    assert with_tma == (KERNELS if card in WITH_TMA and dtype.itemsize == 2 else set())


@pytest.mark.parametrize("card", cards("sm_89", "gfx942"))
def test_short_sequences_with_a_shared_bias(card):
    def program(q, k, v, bias):
        return (logits(q, k) + bias).softmax(-1) @ v

    m = Maker("cpu", torch.float16)
    with compiling_for(CARDS[card]) as started:
        training_step(program, (*m.qkv(49, b=3, h=2, d=128), m.randn(2, 49, 49)))
    assert_fits(started, CARDS[card], {"short_forward", "short_backward"})


@slow
@pytest.mark.parametrize("card", CARDS)
def test_all_features_at_once(card):
    m = Maker("cpu", torch.bfloat16)
    more = (
        m.randn(4, 160, 160),
        m.randn(2, 4, 160),
        m.additive(m.keep(2, 1, 160, 160)),
        m.randn(4, 1, 1),
    )
    with compiling_for(CARDS[card]) as started:
        training_step(everything, (*m.qkv(160, h=4, hk=2, d=128), *more))
    others = {"classify_tiles", "list_runs", "backward_dense", "find_masked_rows"}
    assert_fits(started, CARDS[card], KERNELS | others)


@pytest.mark.parametrize("card", cards("sm_90"))
def test_returned_weights_and_a_learned_table(card):
    def program(q, k, v, table):
        i = torch.arange(q.shape[2])
        weights = (logits(q, k) + table[:, i[:, None] - i + 160]).softmax(-1)
        return torch.cat([weights @ v, weights], -1)

    m = Maker("cpu", torch.bfloat16)
    with compiling_for(CARDS[card]) as started:
        training_step(program, (*m.qkv(160, h=4, d=64), m.randn(4, 320)))
    plain_kernels = KERNELS | {"row_deltas"}
    assert_fits(started, CARDS[card], plain_kernels | {"backward_dense", "write_weights"})


@pytest.mark.parametrize("card", cards("sm_80", "gfx942"))
def test_a_paged_cache(card, monkeypatch):
    m = Maker("cpu", torch.float16)
    q, k, v = m.randn(1, 1, 4, 32), m.randn(1, 512, 1, 32), m.randn(1, 512, 1, 32)
    monkeypatch.setattr(_site, "BACKEND", "triton")
    with compiling_for(CARDS[card]) as started:
        out = flash_attn_with_kvcache(
            q, k, v, cache_seqlens=m.ints([9]), block_table=m.ints([[0, 0]])
        )
        out.backward(torch.ones_like(out))
    packed_gqa = {"packed_gqa_forward", "packed_gqa_backward"}
    assert_fits(started, CARDS[card], packed_gqa | {"classify_patches"})


@pytest.mark.parametrize("card", cards("sm_90"))
def test_packed_sequences(card, monkeypatch):
    m = Maker("cpu", torch.bfloat16)
    qkv, ends = m.many(3, 160, 2, 32), m.ints([0, 70, 160])
    monkeypatch.setattr(_site, "BACKEND", "triton")
    with compiling_for(CARDS[card]) as started:
        out = flash_attn_varlen_func(*qkv, ends, ends, 90, 90, 0.1)
        out.backward(torch.ones_like(out))
    recompute = {"recompute_forward", "recompute_backward_queries", "recompute_backward_keys"}
    assert_fits(started, CARDS[card], KERNELS | recompute | {"classify_patches"})


@pytest.mark.parametrize("card", cards("sm_89"))
def test_packed_queries_on_pages_in_float32(card, monkeypatch):
    m = Maker("cpu", torch.float32)
    q, pages, ends = m.randn(4, 2, 32), m.many(2, 2, 16, 1, 32), m.ints([0, 1, 4])
    monkeypatch.setattr(_site, "BACKEND", "triton")
    with compiling_for(CARDS[card]) as started:
        out = flash_attn_varlen_func(q, *pages, ends, ends, 3, 3, block_table=m.ints([[0], [1]]))
        out.backward(torch.ones_like(out))
    packed_gqa = {"packed_gqa_forward", "packed_gqa_deltas", "packed_gqa_backward"}
    assert_fits(started, CARDS[card], packed_gqa | {"classify_patches"})


@pytest.mark.parametrize("card", cards("gfx950", "gfx1201"))
def test_decoding_splits_its_keys(card):
    def decode(q, k, v):
        return logits(q, k.repeat_interleave(4, 1)).softmax(-1) @ v.repeat_interleave(4, 1)

    m = Maker("cpu", torch.bfloat16)
    q, k, v = m.randn(1, 4, 1, 128), m.randn(1, 1, 2048, 128), m.randn(1, 1, 2048, 128)
    with compiling_for(CARDS[card]) as started, torch.no_grad():
        torch.compile(decode, backend=fused)(q, k, v)
    assert_fits(started, CARDS[card], {"packed_gqa_forward"})


@pytest.mark.parametrize("card", cards("sm_80", "sm_90"))
def test_a_masked_step_on_a_quantised_cache_is_one_kernel(card):
    def decode(q, k, v, scale, keep):
        k, v = (x.to(q.dtype) * scale for x in (k, v))
        return F.scaled_dot_product_attention(q, k, v, keep, enable_gqa=True)

    m = Maker("cpu", torch.bfloat16)
    q, k, v = m.qkv(1, 1024, b=1, h=4, hk=1, d=64, grad=False)
    cache = (k.to(torch.float8_e4m3fn), v.to(torch.int8), m.randn(1024, 1, grad=False))
    with compiling_for(CARDS[card]) as started:
        torch.compile(decode, backend=fused)(q, *cache, m.keep(1, 1, 1, 1024))
    assert_fits(started, CARDS[card], {"packed_gqa_forward"})


@slow
def test_a_padding_mask_does_not_send_scores_through_shared_memory():
    def padded(q, k, v, keep):
        return logits(q, k).masked_fill(~keep, -torch.inf).softmax(-1) @ v

    m = Maker("cpu", torch.bfloat16)
    with compiling_for(CARDS["sm_90"]) as started:
        training_step(plain, m.qkv(256, d=64))
        training_step(padded, (*m.qkv(256, d=64), m.keep(2, 1, 1, 256)))
    without, with_mask = (kernel.shared for kernel in started if kernel.name == "forward")
    assert with_mask - without < 64 * 128


@slow
def test_a_run_time_size_of_one():
    def program(q, k, v, table):
        i, j = grid(s := logits(q, k))
        return causal(s + table[(i - j).clamp(0, 1)]).softmax(-1) @ v

    m = Maker("cpu", torch.float16)
    with compiling_for(CARDS["sm_90"]) as started:  # The size is the table's last index.
        training_step(program, (*m.qkv(40, b=3), m.randn(2, grad=False)), dynamic=True)
    assert_fits(started, CARDS["sm_90"], KERNELS | {"find_masked_rows"})


@slow
def test_twenty_shapes_share_a_few_kernels():
    """Triton tells apart only lengths that are multiples of 16 and those that are not."""
    with compiling_for(CARDS["sm_90"]) as started:
        for n in range(20):
            training_step(plain, Maker("cpu", torch.float16).qkv(40 + 28 * n, b=2 + n % 5, d=64))
    started = [kernel for kernel in started if kernel.name != "preprocess"]
    assert len(started) == 20 * len(KERNELS)
    assert len({kernel.hash for kernel in started}) == 2 * len(KERNELS)


@slow
@pytest.mark.parametrize("card", CARDS)
def test_tangents(card, monkeypatch):
    monkeypatch.setattr(_site, "BACKEND", "triton")
    qkv = Maker("cpu", torch.bfloat16).qkv(160, d=128, order="blhd", grad=False)
    with compiling_for(CARDS[card]) as started:
        torch.func.jvp(lambda *x: flash_attn_func(*x, causal=True, softcap=20.0), qkv, qkv)
    assert_fits(started, CARDS[card], {"forward", "tangent"})
