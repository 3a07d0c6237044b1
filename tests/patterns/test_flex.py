"""A call of `flex_attention` is one more spelling, with the meaning of its compiled kernels."""

import math
from functools import partial

import pytest
import torch
from torch.nn.attention import flex_attention as library
from torch.nn.attention.flex_attention import (
    AuxRequest,
    BlockMask,
    create_block_mask,
    flex_attention,
)

import compile_attn
from compile_attn._ir.calculus import is_per_tile
from compile_attn.lowerings.triton import codegen
from compile_attn.lowerings.triton.hopper.formulas import staged_formulas
from tests.harness import DEVICE, ROUNDING_FLOOR, assert_agree, observe, run, slow, some
from tests.lowerings.test_hopper import fast_kernels
from tests.lowerings.test_hopper import pytestmark as on_hopper
from tests.programs.case import Maker, grid, logits

N = 300


@pytest.fixture(autouse=True)
def with_gradients_on_a_cpu(monkeypatch):
    """PyTorch refuses them there, for want of a kernel."""
    monkeypatch.setattr(library, "_validate_device", lambda *_: None)


def is_causal(b, h, i, j):
    return j <= i


def keeps_all(b, h, i, j):
    return j >= 0


def blocks_of(mask_mod, batch=None, heads=None, length=N, **options):
    return create_block_mask(mask_mod, batch, heads, length, length, DEVICE, **options)


def written_out(q, k, v, score_mod=None, mask=None, return_aux=None, **_):
    """The same by broadcasting, with the lists of blocks read one by one."""
    k, v = (x.repeat_interleave(q.shape[1] // x.shape[1], 1) for x in (k, v))
    s = logits(q, k)
    b, h = (torch.arange(n, device=DEVICE) for n in s.shape[:2])
    at = (b.view(-1, 1, 1, 1), h.view(-1, 1, 1), *grid(s))
    s = score_mod(s, *at) if score_mod else s
    if mask is not None:
        full = listed(mask, mask.full_kv_num_blocks, mask.full_kv_indices)
        partly = listed(mask, mask.kv_num_blocks, mask.kv_indices)
        s = s.masked_fill(~(full | (partly & mask.mask_mod(*at))), -math.inf)
    is_empty = s.isneginf().all(-1, keepdim=True)
    s = s.masked_fill(is_empty, 0)
    out = s.softmax(-1).masked_fill(is_empty, 0).to(v.dtype) @ v
    lse = s.logsumexp(-1).masked_fill(is_empty[..., 0], -math.inf)
    return (out, library.AuxOutput(lse=lse)) if return_aux else out


def listed(mask, counts, columns):
    found = torch.zeros(mask.shape, dtype=torch.bool, device=DEVICE)
    height, width = mask.BLOCK_SIZE
    for b, h, row in [] if counts is None else counts.nonzero().tolist():
        for column in columns[b, h, row, : counts[b, h, row]].tolist():
            found[b, h, row * height :, column * width :][:height, :width] = True
    return found


def check(program, inputs=lambda m: m.qkv(N, h=2, d=16), backend="tiled", sites=1, **options):
    """`program` takes the function to attend with, and then its tensors."""
    dtype, train = options.pop("dtype", torch.float32), options.pop("train", True)
    compile_attn.enable(backend)
    with observe(options.pop("codegen", False)) as observed:
        compiled = torch.compile(partial(program, flex_attention), fullgraph=True, **options)
        got = run(compiled, inputs(Maker(DEVICE, dtype)), train)
    eager, exact = (
        run(partial(program, written_out), inputs(Maker(DEVICE, x)), train)
        for x in (dtype, torch.float64)
    )
    assert_agree(got, eager, exact, ROUNDING_FLOOR[dtype])
    assert observed.sites == sites
    assert not any("flex" in str(x.target) for graph in observed.graphs for x in graph.nodes)
    return observed


def disagreeing(size=128, length=N, mask_mod=is_causal):
    """Blocks are left out that `mask_mod` keeps, and listed as full that it masks."""
    count = -(-length // size)
    kinds = torch.randint(3, (2, 1, count, count), generator=torch.Generator().manual_seed(3))
    kinds[0, 0, 0] = 0
    lists = [
        (x.sum(-1).int(), x.int().argsort(descending=True).int())
        for x in (kinds.to(DEVICE) == n for n in (1, 2))
    ]
    return BlockMask.from_kv_blocks(*lists[0], *lists[1], size, mask_mod, (length, length))


@slow
def test_a_call_with_no_functions():
    observed = check(lambda attend, *qkv: attend(*qkv))
    assert observed.specs[0].block_mask is None


def test_both_functions_are_computed_in_the_kernel():
    ids = torch.arange(2 * N, device=DEVICE).view(2, N) // 140
    mask = blocks_of(lambda b, h, i, j: (j <= i) & (ids[b, i] == ids[b, j]), 2)

    def program(attend, q, k, v, slopes, table):
        def score_mod(s, b, h, i, j):
            return 5 * torch.tanh(s / 5) + slopes[h] * (j - i) + table[h, (i - j).clamp(0, 8)]

        return attend(q, k, v, score_mod, mask, enable_gqa=True)

    observed = check(
        program, lambda m: (*m.qkv(N, h=4, hk=2, d=16), m.randn(4, std=0.01), m.randn(4, 9))
    )
    assert not observed.stores(N, N) and not observed.specs[0].block_mask.reads_whole_tiles


@pytest.mark.parametrize(
    ("size", "backend"), [(128, "triton"), (32, "tiled"), pytest.param(256, "tiled", marks=slow)]
)
def test_the_block_mask_has_the_last_word(size, backend):
    mask = disagreeing(size)
    observed = check(
        lambda attend, *qkv: attend(*qkv, None, mask), lambda m: m.qkv(N, h=1, d=16), backend
    )
    assert is_per_tile(observed.specs[0].masking.masked.args[0].args[0]) == (size >= 128)


def is_near(b, h, i, j):
    return (j <= i) & (i - j < 200)


def test_a_band_beside_the_table_costs_the_hopper_kernels_no_test_of_a_pair():
    mask = blocks_of(is_near)
    [spec] = check(lambda attend, *qkv: attend(*qkv, None, mask), train=False).specs
    formulas, (low, high, _) = staged_formulas(spec), codegen.band_of(spec)
    assert (low.value, high.value) == (-199, 0)
    assert formulas.selects and formulas.has_table and not formulas.has_rest


@on_hopper
@pytest.mark.parametrize(
    ("length", "mask_mod"), [(520, is_near), (1100, lambda b, h, i, j: (j <= i) & (j % 3 > 0))]
)
def test_it_has_the_last_word_in_the_hopper_kernels(length, mask_mod):
    mask = disagreeing(length=length, mask_mod=mask_mod)
    with fast_kernels() as names:
        check(
            lambda attend, *qkv: attend(*qkv, None, mask),
            lambda m: m.qkv(length, h=2, d=64),
            "triton",
            dtype=torch.bfloat16,
        )
    assert names == {"hopper_forward", "hopper_backward"}


def test_a_step_with_no_block_mask_visits_a_full_block_beyond_its_band():
    counts, columns = (torch.ones(*[1] * n, dtype=torch.int32, device=DEVICE) for n in (3, 4))
    mask = BlockMask.from_kv_blocks(counts, columns - 1, counts, columns, 128, is_causal, (2, 256))
    [spec] = check(
        lambda attend, *qkv: attend(*qkv, None, mask),
        lambda m: m.qkv(2, 256, b=1, h=1, d=16),
        "triton",
        train=False,
    ).specs
    assert not spec.has_block_mask


@pytest.mark.parametrize("size", [128, 2])
def test_only_short_lists_are_searched_and_the_others_scattered(size):
    mask = blocks_of(is_causal, length=330, BLOCK_SIZE=size)
    observed = check(lambda attend, *qkv: attend(*qkv, None, mask), lambda m: m.qkv(330, h=1))
    assert any("scatter" in str(x.target) for x in observed.graphs[0].nodes) == (size == 2)


@pytest.mark.skipif(DEVICE != "cuda", reason="its CPU kernel needs the vectorised C++")
def test_that_is_what_the_compiled_kernels_of_pytorch_mean():
    qkv, mask = Maker(DEVICE, torch.float32).qkv(384, h=1, grad=False), disagreeing(length=384)
    stock = torch.compile(flex_attention)(*qkv, None, mask)
    torch.testing.assert_close(stock, written_out(*qkv, None, mask), atol=1e-4, rtol=1e-4)


def test_the_log_sum_exp_has_its_gradient_also_beside_empty_rows():
    mask = disagreeing()

    def program(attend, q, k, v, sink):
        out, aux = attend(q, k, v, None, mask, return_aux=AuxRequest(lse=True))
        return out * torch.sigmoid(aux.lse - sink)[..., None], aux.lse.detach().exp()

    observed = check(program, lambda m: (*m.qkv(N, h=2, d=16), m.randn(2, 1)))
    assert not observed.stores(N, N) and not observed.specs[0].wants_true_maxima


def test_layers_share_their_block_mask_and_keep_their_layout():
    mask = blocks_of(is_causal)

    def program(attend, *qkv):
        q, k, v = (x.transpose(1, 2) for x in qkv)
        out = attend(attend(q, k, v, None, mask), k, v, None, mask).transpose(1, 2)
        return (out if attend is flex_attention else out.contiguous()).view(2, N, -1)

    observed = check(program, lambda m: m.qkv(N, h=2, d=16, order="blhd"), sites=2)
    assert len(observed.calls("tile_plan")) == 1


def test_keys_that_all_batch_entries_share_and_a_learned_bias_in_16_bits():
    mask = blocks_of(keeps_all, 2, 2, 40)

    def program(attend, q, k, v, bias):
        return attend(q, k[:1], v[:1], lambda s, b, h, i, j: s + bias[h, i, j], mask)

    check(program, lambda m: (*m.qkv(40, h=2), m.randn(2, 40, 40)), dtype=torch.bfloat16)


def test_lengths_may_vary():
    compile_attn.enable("tiled")
    with observe() as observed:
        compiled = torch.compile(lambda mask, *qkv: flex_attention(*qkv, None, mask), dynamic=True)
        for length in (N, 400):
            mask = disagreeing(length=length)
            got, wanted = (
                run(f, Maker(DEVICE, torch.float32).qkv(length, h=1, d=16))
                for f in (partial(compiled, mask), partial(written_out, mask=mask))
            )
            torch.testing.assert_close(got, wanted, atol=1e-4, rtol=1e-4)
    assert len(observed.graphs) == observed.sites <= 2


def test_a_table_may_be_as_short_as_the_visible_distances():
    mask = blocks_of(lambda b, h, i, j: (j <= i) & (i - j < 8))

    def program(attend, q, k, v, table):
        def score_mod(s, b, h, i, j):
            return s + table[i - j if attend is flex_attention else (i - j).clamp(0, 7)]

        return attend(q, k, v, score_mod, mask)

    check(program, lambda m: (*m.qkv(N, h=1, d=16), m.randn(8)))


def test_a_tensor_that_is_indexed_by_the_positions_is_read_where_it_lies():
    def program(attend, q, k, v, slopes, gate):
        return attend(q, k, v, lambda s, b, h, i, j: s * slopes[h] + gate[b, h, i] * gate[b, h, j])

    observed = check(program, lambda m: (*m.qkv(20, h=2), m.randn(2), m.randn(2, 2, 20)))
    assert not any("index" in str(x.target) for x in observed.graphs[0].nodes)


def test_a_captured_tensor_may_be_indexed_by_a_number():
    def program(attend, q, k, v, offset, bias):
        return attend(q, k, v, lambda s, b, h, i, j: s + bias[1, j] * (i + offset[0] - j))

    check(program, lambda m: (*m.qkv(2, 20, h=1), m.ints([18]), m.randn(2, 20, std=0.1)))


KEPT = {
    "a function with no rule": lambda *x: flex_attention(*x, lambda s, *_: s.atan()),
    "a bias with no rule": lambda *x: flex_attention(*x, lambda s, b, h, i, j: s + (i ^ j)),
    "a score of no product": lambda *x: flex_attention(*x, lambda s, b, h, i, j: (i - j) / 9),
}


@pytest.mark.parametrize("name", some(KEPT))
def test_a_call_that_cannot_be_fused_keeps_its_kernel_and_is_no_miss(name):
    report = compile_attn.explain(KEPT[name])(*Maker(DEVICE, torch.float32).qkv(grad=False))
    [site] = report.sites
    assert (site.fused, site.missed, site.backend) == (False, False, "pytorch")


def test_explain_describes_a_fused_call():
    mask = blocks_of(is_causal)
    qkv = Maker(DEVICE, torch.float32).qkv(N, grad=False)
    [site] = compile_attn.explain(lambda *x: flex_attention(*x, None, mask))(*qkv).sites
    assert site.fused and site.features == "causal, table of blocks" and site.memory_saved == 0


@slow
def test_through_inductor():
    mask = disagreeing()
    check(lambda attend, *qkv: attend(*qkv, None, mask), codegen=True, train=False)


@slow
def test_an_exported_program_no_longer_calls_it():
    mask, qkv = blocks_of(is_causal), Maker(DEVICE, torch.float32).qkv(N, h=1, grad=False)

    class Layer(torch.nn.Module):
        def forward(self, *qkv):
            return flex_attention(*qkv, None, mask)

    fused = compile_attn.fuse_exported(torch.export.export(Layer(), qkv), "tiled").module()
    assert "higher_order.flex_attention" not in fused.code
    torch.testing.assert_close(fused(*qkv), written_out(*qkv, None, mask), atol=1e-4, rtol=1e-4)
