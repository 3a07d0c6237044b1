"""What only shows at lengths of several tiles: skipping, and each way of summing a gradient."""

import math
from unittest import mock

import pytest
import torch

import compile_attn
from compile_attn import lowerings
from compile_attn.lowerings.triton import targets
from tests.harness import DEVICE, KERNEL_DTYPES, check, observe, on_both_lowerings, run, some
from tests.programs import BY_NAME
from tests.programs.case import Maker, causal, grid, logits

N = 300
both_lowerings = pytest.mark.parametrize("backend", ["tiled", "triton"])


def added(q, k, v, bias):
    return (logits(q, k) + bias).softmax(-1) @ v


def filled(q, k, v, keep):
    return logits(q, k).masked_fill(~keep, -math.inf).softmax(-1) @ v


def documents(q, k, v, ids):
    return filled(q, k, v, ids[:, None] == ids)


@both_lowerings
@pytest.mark.parametrize("kind", ["padding", "dense", "finfo.min", "documents"])
def test_tiles_that_a_tensor_masks_are_never_read(kind, backend):
    if backend == "tiled" and DEVICE == "cuda":
        pytest.skip("on an accelerator the tiled lowering does not read the block mask")
    m = Maker(DEVICE, torch.float32)
    (q, k, v), valid = m.qkv(384, b=1, h=1), torch.arange(384, device=DEVICE) < 256
    dense = valid.expand(384, -1).contiguous()
    program, mask = {
        "padding": (filled, valid),
        "dense": (filled, dense),
        "finfo.min": (added, m.additive(dense, torch.finfo(q.dtype).min)),
        "documents": (documents, valid.long()),
    }[kind]
    poisoned = [x.detach().masked_fill(~valid[:, None], math.nan).requires_grad_() for x in (k, v)]
    compile_attn.enable(backend)
    with observe() as observed:
        got = run(torch.compile(program), (q, *poisoned, mask))
    want = run(program, (q, k, v, mask))
    assert observed.lowerings == {backend}
    for name in ("output 0", "gradient of input 0"):
        torch.testing.assert_close(
            got[name][:, :, :256], want[name][:, :, :256], atol=1e-4, rtol=1e-4
        )


@pytest.mark.parametrize("is_table", [False, True], ids=["dense", "table"])
def test_a_large_batch_sums_a_shared_gradient_in_parts(is_table):
    def program(q, k, v, bias):
        i = torch.arange(9, device=q.device)
        return added(q, k, v, bias[:, (i[:, None] * i) % 7] if is_table else bias)

    def inputs(m):
        return *m.qkv(9, b=11, h=2), m.randn(2, 7) if is_table else m.randn(2, 9, 9)

    with mock.patch.object(targets, "build", side_effect=targets.build) as build:
        assert check(program, inputs, backend="triton").sites
    assert "backward_dense" in {call.args[0].__name__ for call in build.call_args_list}


SHAPES = [(), (2, 1, 1), (2, 1, N, 1), (N, N), (1, 2, 1, N), (2, N, N), (2, 1, N, N), (2, 2, N, N)]


@pytest.mark.parametrize(("shape", "backend"), on_both_lowerings(SHAPES), ids=str)
def test_gradient_of_a_learned_scale_of_each_shape(shape, backend):
    def program(q, k, v, scale):
        return causal(logits(q, k) * scale).softmax(-1) @ v

    def inputs(m):
        return *m.qkv(N, h=2, hk=1, d=16), m.randn(*shape, mean=1, std=0.2)

    assert check(program, inputs, backend=backend).sites == 1


@both_lowerings
def test_gradient_of_a_factor_after_the_softmax(backend):
    def program(q, k, v, by_key, by_head):
        return (causal(logits(q, k)).softmax(-1) * by_key / by_head) @ v

    def inputs(m):
        return *m.qkv(N, b=1, h=2, d=16), m.randn(N), m.randn(2, 1, 1, mean=3, std=0.1)

    assert check(program, inputs, backend=backend).sites == 1


@both_lowerings
@pytest.mark.parametrize("dtype", KERNEL_DTYPES, ids=str)
def test_left_padded_rows_see_empty_tiles_and_pass_gradients_to_a_bias(dtype, backend):
    def program(q, k, v, bias, padding):
        i, j = grid(bias)
        mask = torch.where((j > i) | padding[:, None, None], torch.finfo(dtype).min, 0).to(q.dtype)
        return added(q, k, v, bias + mask)

    def inputs(m):
        return *m.qkv(N, h=1, d=16), m.randn(N, N), m.first([0, 140], N)

    compile_attn.enable(backend)
    with observe() as observed:
        got = run(torch.compile(program), inputs(Maker(DEVICE, dtype)))
    # In float64 such rows keep their scores, so eager in the same type is the only reference.
    tolerance = 1e-4 if dtype == torch.float32 else 8e-2
    torch.testing.assert_close(
        got, run(program, inputs(Maker(DEVICE, dtype))), atol=tolerance, rtol=tolerance
    )
    assert observed.lowerings == {backend}


@both_lowerings
def test_huge_scores_in_full_tiles(backend):
    def inputs(m):
        return m.randn(1, 1, N, 64, grad=False), m.randn(1, 1, N, 64)

    check(BY_NAME["logits_near_1e10"].fn, inputs, backend=backend)


@pytest.mark.parametrize("dtype", KERNEL_DTYPES[DEVICE != "cuda" :], ids=str)
@pytest.mark.parametrize(
    ("head_dim", "head_dim_v"),
    some([(1, 3), (64, 64), (40, 72), (128, 128), (256, 136), (60, 28)], interpreted=True),
)
def test_head_dims(head_dim, head_dim_v, dtype):
    def inputs(m):
        return m.qkv(260, b=1, h=2, d=head_dim, dv=head_dim_v)

    check(BY_NAME["causal_top_left"].fn, inputs, backend="triton", dtype=dtype)


def test_gradients_repeat_bit_for_bit():
    compile_attn.enable("triton")
    case = BY_NAME["dense_bias"]
    with observe():
        compiled = torch.compile(case.fn)
        first, second = (run(compiled, case.make_inputs(DEVICE, torch.float32)) for _ in range(2))
    torch.testing.assert_close(first, second, atol=0, rtol=0)


def test_a_known_kernel_is_not_reused_for_other_strides_or_alignment():
    compile_attn.enable("triton")
    case, storage = BY_NAME["causal_top_left"], torch.randn(20_000, device=DEVICE).half()
    with observe(), torch.no_grad():
        compiled = torch.compile(case.fn)
        for offset, row in ((0, 32), (0, 32), (3, 32), (8, 40), (8, 33), (0, 32)):
            x = storage.as_strided((1, 2, 150, 32), (0, 6400, row, 1), offset)
            torch.testing.assert_close(compiled(x, x, x), case.fn(x, x, x), atol=1e-2, rtol=1e-2)


@pytest.mark.parametrize(
    ("name", "cause"), [("float64", "float64"), ("head_dim_576", "in float32")]
)
def test_triton_warns_when_it_falls_back(name, cause):
    compile_attn.enable("triton")
    case = BY_NAME[name]
    with observe() as observed, pytest.warns(UserWarning, match=cause):
        torch.compile(case.fn)(*case.make_inputs(DEVICE, torch.float32))
    assert observed.lowerings == {"tiled"}


def test_a_kernel_that_does_not_build_is_tried_once_and_changes_no_result(monkeypatch):
    build = mock.Mock(side_effect=lowerings.BuildError("ptxas crashed"))
    monkeypatch.setattr("compile_attn.lowerings.triton.targets.build", build)
    monkeypatch.setattr(lowerings, "_unbuildable", set())
    compile_attn.enable("triton")
    case = BY_NAME["matmul_divide"]
    inputs = Maker(DEVICE, torch.float32).qkv(19, 23)
    with observe(), pytest.warns(UserWarning, match="ptxas crashed"):
        got = run(torch.compile(case.fn), inputs)
    torch.testing.assert_close(got, run(case.fn, inputs), atol=1e-4, rtol=1e-4)
    assert build.call_count == 1


def test_auto_picks_by_device():
    compile_attn.enable()
    case = BY_NAME["softcap"]
    for device, lowering in {
        "cpu": "tiled",
        DEVICE: "triton" if DEVICE == "cuda" else "tiled",
    }.items():
        with observe() as observed:
            run(torch.compile(case.fn), case.make_inputs(device, torch.float32))
        assert observed.ran == {(lowering, "forward"): 1, (lowering, "backward"): 1}


def test_memory_on_the_cpu_is_linear_in_the_length():
    def largest_allocation(length):
        inputs = Maker("cpu", torch.float32).qkv(length, b=1, h=1, d=16)
        with observe(), torch.profiler.profile(profile_memory=True) as profiler:
            run(torch.compile(BY_NAME["causal_top_left"].fn), inputs)
        return max(
            event.self_cpu_memory_usage
            for event in profiler.events()
            if event.name.startswith("aten::")
        )

    compile_attn.enable()
    assert largest_allocation(4096) <= 4 * 128 * 4096 * 2 < 4096**2


@pytest.mark.skipif(DEVICE == "cpu", reason="needs a GPU")
def test_under_cuda_graphs():
    compile_attn.enable("triton")
    case = BY_NAME["left_padding_added_min"]
    compiled = torch.compile(case.fn, mode="reduce-overhead")
    for padding in (135, 3, 140, 70):
        m = Maker(DEVICE, torch.float32)
        inputs = (*m.qkv(150), m.first([0, padding], 150))
        torch.testing.assert_close(
            run(compiled, inputs), run(case.fn, inputs), atol=1e-4, rtol=1e-4
        )
