"""The warp-specialised kernels give eager's results, on calls that are known to reach them."""

import math
import subprocess
import sys
from contextlib import contextmanager
from functools import partial
from unittest import mock

import pytest
import torch
import torch.nn.functional as F

import compile_attn
from compile_attn.functional import flash_attn_func, flash_attn_varlen_func
from compile_attn.lowerings import dispatch
from compile_attn.lowerings.triton import targets
from compile_attn.lowerings.triton.hopper import tiles
from tests.harness import DEVICE, check, observe, run
from tests.lowerings.test_lookup import compare
from tests.programs import BY_NAME
from tests.programs.case import Maker, causal, grid, logits

pytestmark = pytest.mark.skipif(
    not targets.target_of(torch.device(DEVICE)).is_hopper, reason="needs a Hopper GPU"
)
BOTH = {"hopper_forward", "hopper_backward"}
N = 400


@contextmanager
def fast_kernels():
    """Yields the names of the Hopper kernels that are started. A mock would keep their tensors."""
    names, build = set(), targets.build

    def spy(kernel, *args, **options):
        compiled = build(kernel, *args, **options)
        names.update([kernel.__name__] * kernel.__name__.startswith("hopper"))
        return compiled

    dispatch.forget()
    with mock.patch.object(targets, "build", spy):
        yield names


def check_fast(program, inputs, expected=BOTH, dtype=torch.bfloat16, **options):
    with fast_kernels() as names:
        assert check(program, inputs, backend="triton", dtype=dtype, **options).sites == 1
    assert names == expected


def attend(s, v):
    return s.softmax(-1).to(v.dtype) @ v.repeat_interleave(s.shape[1] // v.shape[1], 1)


def scores(q, k):
    return logits(q, k.repeat_interleave(q.shape[1] // k.shape[1], 1))


def unmasked(q, k, v):
    return attend(scores(q, k), v)


def masked(q, k, v):
    return attend(causal(scores(q, k)), v)


def added(q, k, v, bias):
    return attend(scores(q, k) + bias, v)


def filled(q, k, v, keep):
    return attend(scores(q, k).masked_fill(~keep, -math.inf), v)


def softcap(q, k, v):
    return attend(causal(5 * torch.tanh(scores(q, k) / 5)), v)


def window(q, k, v):
    i, j = grid(s := scores(q, k))
    return attend(s.masked_fill((i - j).abs() > 150, -math.inf), v)


def alibi(q, k, v, slopes):
    i, j = grid(s := scores(q, k))
    return attend(causal(s + slopes[:, None, None] * (j - i)), v)


def gated(q, k, v, gate):
    return attend(causal(scores(q, k) + (gate[..., None] - gate[..., None, :])), v)


def scaled_by_query(q, k, v, temperature):
    return attend(scores(q, k) * temperature, v)


def documents(q, k, v, ids):
    return filled(q, k, v, ids[:, None, :, None] == ids[:, None, None, :])


def between(q, k, v, first, last):
    _, j = grid(s := scores(q, k))
    return attend(s.masked_fill((j < first[:, None]) | (j > last[:, None]), -math.inf), v)


def limits(m):
    """Some are far beyond 32 bits."""
    rows = m.ints(range(N))
    return torch.where(rows % 3 == 0, 7 - 2**32, rows - 90), torch.where(rows % 5 == 0, 2**32, rows)


def sinks(q, k, v, sink):
    s = causal(scores(q, k))
    weights = torch.cat([s, sink.expand(*s.shape[:-1], 1)], -1).softmax(-1)[..., :-1]
    return weights @ v.repeat_interleave(2, 1)


def table(q, k, v, by_distance):
    i, j = grid(s := scores(q, k))
    return attend(s + by_distance[:, (i - j).clamp(-20, 20) + 20], v)


def weighted(q, k, v, by_key):
    return (causal(scores(q, k)).softmax(-1) * by_key) @ v.repeat_interleave(2, 1)


def two_dense(q, k, v, bias, keep):
    return attend((scores(q, k) + bias).masked_fill(~keep, -math.inf), v)


def no_keys_for_some(q, k, v, keep):
    return F.scaled_dot_product_attention(q, k, v, keep, enable_gqa=True)


VARIANTS = {
    "softcap": (softcap, lambda m: ()),
    "window": (window, lambda m: ()),
    "alibi": (alibi, lambda m: (m.randn(4, std=0.01, mean=0.02),)),
    "gate": (gated, lambda m: (m.randn(2, 4, N),)),
    "temperature": (scaled_by_query, lambda m: (m.randn(2, 4, N, 1, mean=1, std=0.1),)),
    "documents": (documents, lambda m: (m.ints([range(N), range(100, N + 100)]) // 170,)),
    "limits": (between, limits),
    "sinks": (sinks, lambda m: (m.randn(4, 1, 1),)),
    "table": (table, lambda m: (m.randn(4, 41),)),
    "factor": (weighted, lambda m: (m.randn(N),)),
    "bias": (added, lambda m: (m.randn(4, N, N),)),
    "added_mask": (added, lambda m: (m.additive(m.keep(2, 1, N, N)),)),
    "padding": (filled, lambda m: (m.first([N, 130], N)[:, None, None],)),
    "mask_by_head": (filled, lambda m: (m.keep(1, 4, N, N),)),
    "empty_blocks": (no_keys_for_some, lambda m: (m.keep(2, 1, N, N).tril(-200),)),
}


@pytest.mark.parametrize("head_dim", [64, 128, 192])  # The last takes several backward passes.
@pytest.mark.parametrize("name", VARIANTS)
def test_variants(name, head_dim):
    program, more = VARIANTS[name]
    dtype = torch.float16 if (len(name) + head_dim // 64) % 2 else torch.bfloat16
    expected = {"hopper_backward"} if name == "table" else BOTH
    check_fast(program, lambda m: (*m.qkv(N, h=4, hk=2, d=head_dim), *more(m)), expected, dtype)


@pytest.mark.parametrize("program", [unmasked, masked])
@pytest.mark.parametrize(
    ("queries", "keys", "head_dim", "head_dim_v"),
    [
        (65, 131, 8, 16),
        (256, 256, 64, 64),
        (130, 701, 40, 64),
        (515, 129, 96, 72),
        (300, 300, 256, 136),
        (300, 260, 192, 128),
        (200, 300, 64, 256),
        (200, 260, 160, 200),
        (200, 260, 136, 8),
    ],
)
def test_sizes(program, queries, keys, head_dim, head_dim_v):
    def inputs(m):
        return m.qkv(queries, keys, h=3, hk=1, d=head_dim, dv=head_dim_v)

    check_fast(program, inputs)


@pytest.mark.parametrize(
    ("program", "head_dim", "head_dim_v"),
    [
        (masked, 96, 96),
        (unmasked, 72, 40),
        (masked, 128, 64),
        (unmasked, 128, 96),
        (masked, 64, 32),
        (softcap, 80, 80),
        (masked, 104, 16),
        (unmasked, 8, 24),
    ],
)
def test_one_backward_pass_in_pieces(program, head_dim, head_dim_v):
    def inputs(m):
        return m.qkv(1150, 1100, h=20, hk=10, d=head_dim, dv=head_dim_v)

    with mock.patch.object(tiles, "in_rounds", side_effect=AssertionError("several passes")):
        check_fast(program, inputs)


@pytest.mark.parametrize("head_dim", [64, 128, 160])  # Steps of 128, 64 and 32 queries.
def test_gradients_by_query_and_by_key_at_odd_lengths(head_dim):
    def program(q, k, v, by_query, by_key):
        return attend(scores(q, k) * by_query + by_key, v)

    def inputs(m):
        reads = m.randn(2, 4, 331, 1, mean=1, std=0.1), m.randn(2, 4, 1, 525)
        return *m.qkv(331, 525, h=4, hk=2, d=head_dim), *reads

    check_fast(program, inputs)


@pytest.mark.parametrize("program", [unmasked, masked])
@pytest.mark.parametrize("head_dim", [64, 128, 256])
def test_each_program_takes_many_blocks(program, head_dim):
    check_fast(program, lambda m: m.qkv(700, b=11, h=13, d=head_dim), dynamic=True)


def test_strided_operands_and_merged_heads():
    def program(packed):
        return masked(*packed.permute(2, 0, 3, 1, 4)).transpose(1, 2).flatten(2)

    check_fast(program, lambda m: (m.randn(2, N, 3, 4, 64),), codegen=True)


def test_two_dense_tensors():
    def inputs(m):
        return *m.qkv(N, h=4, d=64), m.randn(4, N, N), m.keep(2, 1, N, N)

    check_fast(two_dense, inputs)


@pytest.mark.parametrize(
    ("dtype", "head_dim"),
    [(torch.float16, 64), (torch.bfloat16, 128), (torch.bfloat16, 256)],
    ids=str,
)
def test_left_padded_rows_see_empty_tiles(dtype, head_dim):
    def program(q, k, v, padding):
        i, j = grid(s := scores(q, k))
        mask = torch.where((j > i) | padding[:, None, None], torch.finfo(dtype).min, 0)
        return attend(s + mask.to(dtype), v)

    def inputs():
        m = Maker(DEVICE, dtype)
        return *m.qkv(N, b=3, h=48, hk=24, d=head_dim), m.first([0, 140, 300], N)

    compile_attn.enable("triton")
    with fast_kernels() as names, observe():
        got = run(torch.compile(program), inputs())
    # In float64 such rows keep their scores, so eager in the same type is the only reference.
    torch.testing.assert_close(got, run(program, inputs()), atol=8e-2, rtol=8e-2)
    assert names == BOTH


@pytest.mark.parametrize("head_dim", [64, 128, 192])
def test_huge_scores(head_dim):
    def inputs(m):
        return m.randn(1, 1, N, head_dim, grad=False), m.randn(1, 1, N, head_dim)

    check_fast(BY_NAME["logits_near_1e10"].fn, inputs)


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16], ids=str)
@pytest.mark.parametrize("rise", [30, 80, 200, 9_000, -9_000])
def test_scores_far_from_those_of_the_first_tile(rise, dtype):
    def inputs(m):
        q, k, v = (x.detach() for x in m.qkv(512, d=64, std=0.3))
        q[..., 0], k[..., 0], k[:, :, 300:, 0] = 1, 0, rise
        if rise < 0:
            k = k.flip(2)
        return q, k, v.requires_grad_()

    check_fast(lambda q, k, v: attend(q @ k.mT, v), inputs, dtype=dtype)


@pytest.mark.parametrize("keys", [N, 1100])  # Several backward passes, and one.
def test_a_nan_in_the_values_does_not_reach_their_gradient(keys):
    def inputs():
        q, k, v = Maker(DEVICE, torch.bfloat16).qkv(N, keys, d=64)
        v.detach()[0, 1, 7, 3], v.detach()[1, 0, 200, 5] = math.nan, math.inf
        return q, k, v

    def d_v(program):
        out = program(*(operands := inputs()))
        return torch.autograd.grad(out, operands, torch.ones_like(out))[2]

    compile_attn.enable("triton")
    with fast_kernels() as names, observe():
        got = d_v(torch.compile(unmasked))
    torch.testing.assert_close(got, d_v(unmasked), atol=2e-2, rtol=2e-2)
    assert names == BOTH


@pytest.mark.parametrize("scale", [2.0**-70, 2.0**-40, 2.0**40])
def test_a_scale_far_from_one(scale):
    def program(q, k, v):
        return attend(q @ k.mT * scale, v)

    def inputs(m):
        q, k, v = m.qkv(N, d=64, std=0.4)
        return q.detach() * scale**-0.5, k.detach() * scale**-0.5, v

    check_fast(program, inputs, dtype=torch.bfloat16)


def test_row_statistics_are_the_true_ones():
    def program(q, k, v):
        s = scores(q, k)
        weights = (s - (top := s.amax(-1, keepdim=True).detach())).exp()
        return weights / weights.sum(-1, keepdim=True) @ v, top

    check_fast(program, lambda m: m.qkv(512, d=64))


def test_a_negative_scale():
    check_fast(lambda q, k, v: attend(causal(q @ k.mT * -0.2), v), lambda m: m.qkv(N, d=64))


@pytest.mark.parametrize("deterministic", [False, True])
def test_the_drop_in_function(deterministic):
    q, k, v = Maker(DEVICE, torch.float16).qkv(N, d=64, order="blhd")

    def plain(*operands):
        return masked(*(x.transpose(1, 2) for x in operands)).transpose(1, 2)

    with fast_kernels() as names:
        got = run(partial(flash_attn_func, causal=True, deterministic=deterministic), (q, k, v))
    torch.testing.assert_close(got, run(plain, (q, k, v)), atol=1e-2, rtol=1e-2)
    assert names == BOTH


@pytest.mark.parametrize("head_dim", [64, 128])
def test_many_packed_sequences(head_dim):
    """So many that the heads go together in greater numbers than the host chose."""
    lengths = [300, 0, 1, 700, 128, 129, 55, 1000] * 5
    ends = torch.tensor([0, *lengths], device=DEVICE).cumsum(0).int()
    inputs = [Maker(DEVICE, torch.float16).randn(3, sum(lengths), 12, head_dim)]

    def packed(operands):
        return flash_attn_varlen_func(*operands, ends, ends, 1000, 1000, causal=True)

    def one_by_one(operands):
        sequences = zip(*(x.transpose(0, 1)[None].split(lengths, 2) for x in operands))
        return torch.cat([masked(*x) for x in sequences], 2)[0].transpose(0, 1)

    with fast_kernels() as names:
        got = run(packed, inputs)
    torch.testing.assert_close(got, run(one_by_one, inputs), atol=1e-2, rtol=1e-2)
    assert names == BOTH


@pytest.mark.parametrize(
    ("dtype", "heads", "by_query", "queries", "keys"),
    [
        (torch.bfloat16, 64, True, 150, 200),
        (torch.float16, 128, False, 150, 64),
        (torch.bfloat16, 64, True, 3, 700),  # Split along the keys.
    ],
    ids=str,
)
def test_wide_keys_that_many_heads_share(monkeypatch, dtype, heads, by_query, queries, keys):
    shape = {"key_heads": 1, "head_dims": (512, 512), "lengths": (300, 20), "are_keys": True}
    with fast_kernels() as names:
        compare(
            monkeypatch,
            "triton",
            dtype,
            by_query=by_query,
            queries=queries,
            keys=keys,
            heads=heads,
            **shape,
        )
    assert names == {"hopper_mla_forward", "hopper_mla_backward"}


def test_an_unaligned_tensor_takes_the_portable_kernels():
    check_fast(added, lambda m: (*m.qkv(131, d=64), m.randn(3, 131, 131)), set())


@pytest.mark.parametrize("head_dim", [64, 128])
def test_dropout_drops_the_pairs_that_the_tiled_lowering_drops(head_dim):
    def program(q, k, v):
        return F.dropout(causal(scores(q, k)).softmax(-1), 0.3) @ v

    def results(backend):
        compile_attn.enable(backend)
        torch.manual_seed(1)
        with observe():
            return run(torch.compile(program), Maker(DEVICE, torch.float16).qkv(N, d=head_dim))

    with fast_kernels() as names:
        torch.testing.assert_close(results("triton"), results("tiled"), atol=1e-2, rtol=1e-2)
    assert names == BOTH


@pytest.mark.parametrize("value", [0.25, -1.5])
def test_weights_that_are_one_value_or_zero(value):
    def program(q, k, v):
        i, j = grid(s := causal(scores(q, k)))
        return (s.softmax(-1) * torch.where((i + j) % 4 == 1, value, 0.0)).to(v.dtype) @ v

    check_fast(program, lambda m: m.qkv(N, d=64))


def test_deterministic_gradients_repeat_bit_for_bit():
    compile_attn.enable("triton")
    torch.use_deterministic_algorithms(True)
    try:
        with fast_kernels() as names, observe():
            compiled = torch.compile(masked)
            first, second = (
                run(compiled, Maker(DEVICE, torch.bfloat16).qkv(1500, d=64)) for _ in range(2)
            )
    finally:
        torch.use_deterministic_algorithms(False)
    torch.testing.assert_close(first, second, atol=0, rtol=0)
    assert names == BOTH


def test_results_survive_while_another_process_uses_the_card():
    """The card switches between processes every two milliseconds, so the kernel takes longer."""
    busy = "import torch; x = torch.ones(8192, 8192).cuda(); print(flush=True)"
    busy += "\nwhile True: (x @ x).sum().item()"
    compile_attn.enable("triton")
    inputs = [torch.randn(8, 32, 4096, 64, device=DEVICE).half().requires_grad_() for _ in "qkv"]
    with fast_kernels() as names:
        compiled, seed = torch.compile(masked), torch.randn_like(inputs[0])

        def gradients():
            return torch.autograd.grad(compiled(*inputs), inputs, seed)

        want = gradients()
        with subprocess.Popen([sys.executable, "-c", busy], stdout=subprocess.PIPE) as other:
            try:
                assert other.stdout.readline()
                for _ in range(20):
                    torch.testing.assert_close(gradients(), want, atol=2e-3, rtol=2e-3)
            finally:
                other.kill()
    assert names == BOTH


def test_under_cuda_graphs():
    compile_attn.enable("triton")
    with fast_kernels() as names:
        compiled = torch.compile(masked, mode="reduce-overhead")
        for size in (1.0, 0.5, 0.8, 0.3):
            inputs = Maker(DEVICE, torch.float16).qkv(N, b=8, h=16, d=64, std=size)
            torch.testing.assert_close(
                run(compiled, inputs), run(masked, inputs), atol=1e-2, rtol=1e-2
            )
    assert names == BOTH


def test_on_several_streams_at_once():
    compile_attn.enable("triton")
    m, streams = Maker(DEVICE, torch.float16), [torch.cuda.Stream() for _ in range(4)]
    inputs = [m.qkv(2000, b=4, h=8, d=64, grad=False) for _ in streams]
    with fast_kernels() as names, observe():
        compiled = torch.compile(masked)
        want, got = [compiled(*x) for x in inputs], []
        torch.cuda.synchronize()
        for stream, x in [*zip(streams, inputs)] * 5:
            with torch.cuda.stream(stream):
                got.append(compiled(*x))
        torch.cuda.synchronize()
    torch.testing.assert_close(got, want * 5, atol=0, rtol=0)
    assert names == {"hopper_forward"}
