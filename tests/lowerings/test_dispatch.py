"""A call that looks like an earlier one gives what it would have given as the first."""

import gc
import random
import re
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from unittest import mock

import pytest
import torch
from torch._inductor.utils import run_and_get_code

import compile_attn
from compile_attn._ir.block_mask import FULL, PARTIAL, BlockMaskShape
from compile_attn._ir.expr import index, node
from compile_attn._ir.serial import dumps
from compile_attn._ir.spec import BlockMaskSpec
from compile_attn.functional import _site, flash_attn_func
from compile_attn.lowerings import dispatch
from compile_attn.lowerings import triton as lowering
from compile_attn.lowerings.tiled.block_masks import kinds_of
from compile_attn.lowerings.triton import driver, targets
from tests.harness import DEVICE, run
from tests.lowerings.offline import fused
from tests.lowerings.test_offline import everything
from tests.programs.case import Maker, causal, logits

DTYPE = torch.float16
on_gpu = pytest.mark.skipif(DEVICE != "cuda", reason="needs a GPU")


def scaled(tensors, factor):
    return [
        (x.detach() * factor).requires_grad_(x.requires_grad)
        if x.is_floating_point()
        else x.clone()
        for x in tensors
    ]


def test_new_contents_at_new_addresses():
    m, n = Maker(DEVICE, DTYPE), 400 if DEVICE == "cuda" else 20
    more = (m.randn(2, n, n), m.randn(1, 2, n), m.additive(m.keep(1, 1, n, n)), m.randn(2, 1, 1))
    compiled = torch.compile(everything, backend=fused)
    inputs = (*m.qkv(n, b=1, h=2, hk=1, d=64), *more)

    def step(tensors):
        torch.manual_seed(0)
        return run(compiled, tensors)

    first, second = scaled(inputs, 0.5), scaled(inputs, 0.75)
    with mock.patch.object(lowering, "forward", side_effect=lowering.forward) as forward:
        found = [step(x) for x in (inputs, first, second)]
        calls = forward.call_count
        dispatch.forget()
        want = step(second)
    torch.testing.assert_close(found[2], want, atol=2e-3, rtol=2e-3)
    assert calls < 3


def test_what_was_one_tensor_may_be_two_the_next_time(monkeypatch):
    q, k, v = Maker(DEVICE, DTYPE).qkv(20, grad=False)
    spec = _site.Spec(_site.node("product", torch.float32), _site.const(1, torch.float32))
    monkeypatch.setattr(_site, "BACKEND", "triton")
    _site.run(spec, [q, k, k], [], [])
    got = _site.run(spec, [q, k, v], [], []).outs[0]
    torch.testing.assert_close(got, (q @ k.mT).softmax(-1) @ v, atol=2e-2, rtol=2e-2)


def test_a_program_keeps_no_tensor_alive(monkeypatch):
    monkeypatch.setattr(_site, "BACKEND", "triton")
    inputs = Maker(DEVICE, DTYPE).qkv(70, order="blhd", grad=False)
    memory = torch.multiprocessing.reductions.StorageWeakRef(inputs[1].untyped_storage())
    for _ in range(2):
        flash_attn_func(*inputs, causal=True)
    del inputs
    gc.collect()
    assert memory.expired()


def masked(q, k, v):
    return causal(logits(q, k)).softmax(-1) @ v


def assert_near_float32(got, program, inputs, **options):
    wanted = run(program, [x.detach().float().requires_grad_() for x in inputs], **options)
    torch.testing.assert_close(got, wanted, atol=3e-2, rtol=3e-2, check_dtype=False)


def test_a_new_length_is_not_planned():
    compile_attn.enable("triton")
    compiled, first = torch.compile(masked, dynamic=True), 259 if DEVICE == "cuda" else 19
    with (
        mock.patch.object(lowering, "forward", side_effect=lowering.forward) as forward,
        mock.patch.object(lowering, "backward", side_effect=lowering.backward) as backward,
    ):
        for length in (first, first + 2, first + 8):
            inputs = Maker(DEVICE, DTYPE).qkv(length, b=2, h=3, d=64)
            assert_near_float32(run(compiled, inputs), masked, inputs)
    assert (forward.call_count, backward.call_count) == (1, 1)


def test_calls_of_many_kinds_in_any_order(monkeypatch):
    draw, on_card = random.Random(0), DEVICE == "cuda"
    lengths = (1, 16, 17, 200, 256, 1100) if on_card else (0, 1, 17, 70)

    def operand(batch, heads, length):
        offset, is_transposed = draw.choice([(0, False), (0, True), (0, True), (1, False)])
        flat = torch.randn(batch * heads * length * 64 + offset, device=DEVICE).to(DTYPE)[offset:]
        if is_transposed:
            return flat.view(batch, heads, length, 64).transpose(1, 2)
        return flat.view(batch, length, heads, 64)

    for _ in range(30 if on_card else 12):
        batch, queries, keys = draw.choice([1, 2]), draw.choice(lengths), draw.choice(lengths)
        inputs = [operand(batch, 2, length) for length in (queries, keys, keys)]
        found = []
        for backend in ("triton", "tiled"):
            monkeypatch.setattr(_site, "BACKEND", backend)
            found.append(flash_attn_func(*inputs, causal=True))
        torch.testing.assert_close(*found, atol=5e-3, rtol=5e-3)


@on_gpu
def test_threads_with_a_stream_each():
    def work(length):
        with torch.cuda.stream(torch.cuda.Stream()):
            inputs = Maker(DEVICE, DTYPE).qkv(length, order="blhd", d=64, grad=False)
            found = [flash_attn_func(*inputs, causal=True) for _ in range(20)]
            wanted = masked(*(x.transpose(1, 2).float() for x in inputs)).transpose(1, 2)
            return max((x - wanted).abs().max().item() for x in found)

    with ThreadPoolExecutor(4) as pool:
        assert max(pool.map(work, range(301, 317, 2))) < 1e-2


@on_gpu
@pytest.mark.skipif(bool(torch.version.hip), reason="needs NVIDIA's driver")
@pytest.mark.parametrize("has_driver", [True, False])
def test_tritons_launcher_is_only_a_fallback(monkeypatch, has_driver):
    if not has_driver:
        monkeypatch.setattr(driver, "_module", lambda: None)
    compile_attn.enable("triton")
    inputs = Maker(DEVICE, DTYPE).qkv(300, d=64)
    with mock.patch.object(targets, "start", side_effect=targets.start) as start:
        assert_near_float32(run(torch.compile(masked), inputs), masked, inputs)
    assert start.called != has_driver


def test_layers_share_the_block_mask_of_a_mask_that_each_spells_out():
    def layers(q, k, v, valid):
        masks = [valid[:, None, None].clone() for _ in range(3)]
        for _ in masks:
            q = torch.nn.functional.scaled_dot_product_attention(q, k, v, valid[:, None, None])
        return q, *masks

    compile_attn.enable("tiled")
    m = Maker(DEVICE, torch.float32)
    inputs = (*m.qkv(20, b=2, grad=False), m.keep(2, 20))
    got, [code] = run_and_get_code(torch.compile(layers), *inputs)
    torch.testing.assert_close(got, layers(*inputs), atol=1e-4, rtol=1e-4)
    assert len(re.findall(r"tile_plan_\w+\(\[", code)) == 1
    assert len({x.data_ptr() for x in got}) == len(got)


def test_layers_read_one_copy_of_a_mask_that_the_graph_computes():
    def layers(q, k, v, ages):
        bias = (-ages.abs())[:, None, None]
        for _ in range(3):
            q = (logits(q, k) + bias).softmax(-1) @ v
        return q

    compile_attn.enable("tiled")
    m = Maker(DEVICE, torch.float32)
    inputs = (*m.qkv(20, b=2, grad=False), torch.randn(2, 20, device=DEVICE))
    got, [code] = run_and_get_code(torch.compile(layers), *inputs)
    torch.testing.assert_close(got, layers(*inputs), atol=1e-4, rtol=1e-4)
    assert len(re.findall(r"empty_strided_\w+\(\(2, (1, 1, )?20\)", code)) == 1


@pytest.mark.parametrize(
    "options",
    [{}, {"causal": True}, {"window_size": (3, 2), "softcap": 2.0, "softmax_scale": 0.3}],
    ids=str,
)
def test_the_short_way_of_an_eager_call_gives_what_the_long_way_does(monkeypatch, options):
    monkeypatch.setattr(_site, "BACKEND", "triton")
    for queries, keys in ((20, 30), (1, 30), (23, 2)):
        inputs = Maker(DEVICE, DTYPE).qkv(queries, keys, b=1, h=2, hk=1, order="blhd", grad=False)
        with mock.patch.object(_site, "run", side_effect=_site.run) as long_way:
            got = flash_attn_func(*inputs, **options)
            assert not long_way.called
            wanted = flash_attn_func(*inputs, **options, out=torch.empty_like(got))
            assert long_way.called
        assert torch.equal(got, wanted) and got.is_contiguous()
    assert flash_attn_func(*inputs[:2], inputs[2].clone().requires_grad_(), **options).requires_grad
    with pytest.raises(TypeError, match="causal must be True or False"):
        flash_attn_func(*inputs, causal=1.0)


def test_one_mask_serves_calls_that_have_more_sizes_or_fewer():
    keep = index("j") % 3 < node("size", torch.int64, value=0)
    build = partial(
        torch.ops.compile_attn.tile_plan, dumps(BlockMaskSpec(~keep, keep)), "triton", []
    )
    shape = BlockMaskShape(1, 1, 200, 200)
    found = [build(sizes, shape, torch.device(DEVICE)) for sizes in ([3], [3, 7], [3])]
    assert [kinds_of(x, shape).flatten().tolist() for x in found] == [[FULL, *[PARTIAL] * 3]] * 3
