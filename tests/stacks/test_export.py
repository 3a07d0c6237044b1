"""An exported program with its attention fused gives the same results, also in a new process."""

import subprocess
import sys
from contextlib import nullcontext
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.export import Dim, export

import compile_attn
from tests import zoo
from tests.harness import DEVICE, ROUNDING_FLOOR, assert_agree, run, some
from tests.programs import BY_NAME, CASES
from tests.programs.case import Maker, causal, logits

ATTENTION = torch.ops.compile_attn.attention.default
NAMES = [x.name for x in CASES if x.sites and not (x.random or x.graph_break)]
# Export puts these into graphs of their own, or cannot take them. See patterns/test_regions.py.
NAMES = [x for x in NAMES if "autocast" not in x and "checkpoint" not in x]


class Wrapped(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, *tensors):
        return self.function(*tensors)


def targets(program):
    return [node.target for node in program.graph.nodes]


def masked(q, k, v, bias):
    return causal(logits(q, k) + bias).softmax(-1) @ v


def inputs(n=20, grad=True):
    m = Maker(DEVICE, torch.float32)
    return *m.qkv(n, grad=grad), m.randn(n, n, grad=grad)


def assert_same(got, wanted):
    torch.testing.assert_close(got, wanted, atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize("name", some(some(NAMES)))
def test_programs(name):
    case = BY_NAME[name]
    program = export(Wrapped(case.fn), tuple(case.make_inputs(DEVICE, torch.float32)))
    fused = compile_attn.fuse_exported(program)
    got, eager = (
        run(f, case.make_inputs(DEVICE, torch.float32)) for f in (fused.module(), case.fn)
    )
    exact = run(case.fn, case.make_inputs(DEVICE, torch.float64))
    assert_agree(got, eager, exact, ROUNDING_FLOOR[torch.float32], name != "nan_in_masked_values")
    assert targets(fused).count(ATTENTION) >= case.sites


@pytest.mark.parametrize("is_loaded", [False, True])
def test_edits_in_place_go_with_the_scores_and_all_others_stay(is_loaded, tmp_path):
    def program(q, k, v, bias):
        s = logits(q, k).float()
        s[..., 3:].add_(bias[:, 3:])
        v[:, :, :5].mul_(2)
        v = v + 1
        v[:, :, 7:].add_(3)
        other = bias + 1
        with nullcontext() if is_loaded else torch.no_grad():  # PyTorch cannot load this region.
            other[0].zero_()
        v = v * other[:, :1]
        return s.masked_fill_(bias > 1, -1e9).softmax(-1) @ v

    original = export(Wrapped(program), inputs(grad=False))
    if is_loaded:
        torch.export.save(original, tmp_path / "x.pt2")
        original = torch.export.load(tmp_path / "x.pt2")
    before, fused = str(original), compile_attn.fuse_exported(original)
    assert_same(*(run(f, inputs(grad=False)) for f in (fused.module(), program)))
    assert torch.ops.aten.matmul.default not in targets(fused)
    assert str(original) == before


def test_an_edit_of_a_shape_stays_and_leaves_the_examples_alone():
    def program(q, k, v, bias):
        return masked(q, k, v, bias).transpose_(1, 2)

    fused = compile_attn.fuse_exported(export(Wrapped(program), inputs(grad=False)), strict=True)
    assert_same(*(f(*inputs(grad=False)) for f in (fused.module(), program)))
    [edit] = fused.graph.find_nodes(op="call_function", target=torch.ops.aten.transpose_.default)
    assert edit.args[0].meta["val"].shape == (2, 3, 20, 32)


def test_inputs_may_get_gradients_that_they_did_not_have_at_export():
    fused = compile_attn.fuse_exported(export(Wrapped(masked), inputs(grad=False)))
    assert_same(run(fused.module(), inputs()), run(masked, inputs()))


def test_a_copy_for_inference_says_that_it_has_no_gradient():
    with torch.no_grad():
        fused = compile_attn.fuse_exported(export(Wrapped(masked), inputs()))
    assert_same(out := fused.module()(*inputs()), masked(*inputs()))
    with pytest.raises(RuntimeError, match="no_grad"):
        out.sum().backward()


def test_it_assumes_nothing_of_a_dynamic_size_that_export_did_not():
    def program(q, k, v, keep):
        return nn.functional.scaled_dot_product_attention(q, k, v, keep)

    def tensors(head_dim):
        m = Maker(DEVICE, torch.float32)
        return *m.qkv(20, d=head_dim, grad=False), m.keep(20, 20)

    shapes = (({3: Dim.AUTO}, {3: Dim.AUTO}, {3: Dim.AUTO}, None),)
    fused = compile_attn.fuse_exported(export(Wrapped(program), tensors(16), dynamic_shapes=shapes))
    assert_same(fused.module()(*tensors(24)), program(*tensors(24)))


@pytest.mark.builds
def test_a_model_is_saved_and_runs_at_another_length_in_a_new_process(tmp_path):
    pytest.importorskip("transformers", "5", "PyTorch cannot save the vmap in its masks")
    case, length = zoo.build("llama", DEVICE), Dim.DYNAMIC

    def logits_of(tokens, mask):
        return case.model(input_ids=tokens, attention_mask=mask, use_cache=False).logits

    model, given = Wrapped(logits_of), (case.inputs["input_ids"], case.inputs["attention_mask"])
    model.model, shorter = case.model, tuple(x[:, :31].contiguous() for x in given)
    with torch.no_grad():
        program = export(model, given, dynamic_shapes=(({1: length}, {1: length}),))
        fused = compile_attn.fuse_exported(program, strict=True)
        torch.save((shorter, model(*shorter)), tmp_path / "wanted.pt")
    assert targets(fused).count(ATTENTION) == 2
    torch.export.save(fused, tmp_path / "fused.pt2")
    script = """
import torch, compile_attn
given, wanted = torch.load("wanted.pt")
got = torch.export.load("fused.pt2").module()(*given)
torch.testing.assert_close(got, wanted, atol=1e-4, rtol=0)
"""
    subprocess.run([sys.executable, "-c", script], cwd=tmp_path, check=True)


def test_a_program_that_release_0_1_saved_gives_its_results_and_gradients():
    """Never write this file again: it stands for those of users. torch 2.11 wrote it, for a CPU."""

    def formula(q, k, v, keep):
        return causal(torch.tanh(q @ k.mT / 4)).masked_fill(~keep, -torch.inf).softmax(-1) @ v

    def tensors():
        m = Maker("cpu", torch.float32)
        return *m.qkv(300, b=1, h=2, d=16), m.keep(300).index_fill(0, m.ints([0]), True)

    saved = torch.export.load(Path(__file__).with_name("exported_v2.pt2"))
    ops = torch.ops.compile_attn
    assert {ATTENTION, ops.tile_plan.default, ops.snapshot.default} <= set(targets(saved))
    assert_same(run(saved.module(), tensors()), run(formula, tensors()))


def test_a_program_that_was_saved_in_version_3():
    """It has a site with a residual, on the back end "triton", and packed sequences."""

    def formula(q, k, v, bias, ends):
        is_second = torch.arange(12) >= ends[1]
        apart = (q @ k.mT / 4).masked_fill(is_second[:, None] != is_second, -torch.inf)
        packed = (apart.softmax(-1) @ v)[0].transpose(0, 1)
        return causal(q @ k.mT / 4 + bias).softmax(-1) @ v, packed

    def tensors():
        m = Maker("cpu", torch.float16)
        return *m.qkv(12, b=1, h=2, d=16), m.randn(12, 12), m.ints([0, 3, 12], torch.int32)

    saved = torch.export.load(Path(__file__).with_name("exported_v3.pt2"))
    assert targets(saved).count(ATTENTION) == 2
    got, wanted = run(saved.module(), tensors()), run(formula, tensors())
    torch.testing.assert_close(got, wanted, atol=1e-2, rtol=1e-2)


def test_a_loaded_program_is_fused_too(tmp_path):
    n = Dim("n")
    shapes = (({2: n}, {2: n}, {2: n}, {0: n, 1: n}),)
    torch.export.save(export(Wrapped(masked), inputs(), dynamic_shapes=shapes), tmp_path / "x.pt2")
    fused = compile_attn.fuse_exported(torch.export.load(tmp_path / "x.pt2"), strict=True)
    assert ATTENTION in targets(fused)
    assert_same(run(fused.module(), inputs(150)), run(masked, inputs(150)))


def test_a_submodule_keeps_its_signature():
    model = Wrapped(Wrapped(masked))
    program = export(model, inputs(), preserve_module_call_signature=("function",))
    fused = compile_attn.fuse_exported(program, strict=True)
    assert ATTENTION in targets(fused)
    assert_same(torch.export.unflatten(fused).function(*inputs()), masked(*inputs()))


def test_a_mask_that_vmap_builds():
    def program(q, k, v, bias):
        i = torch.arange(20, device=DEVICE)
        keep = torch.vmap(torch.vmap(torch.ge, (None, 0)), (0, None))(i, i)
        return logits(q, k).masked_fill(~keep, -torch.inf).softmax(-1) @ v

    fused = compile_attn.fuse_exported(export(Wrapped(program), inputs()), strict=True)
    assert ATTENTION in targets(fused)
    assert_same(run(fused.module(), inputs()), run(program, inputs()))


def test_a_decomposed_program():
    fused = compile_attn.fuse_exported(export(Wrapped(masked), inputs()).run_decompositions())
    assert ATTENTION in targets(fused)
    assert_same(run(fused.module(), inputs()), run(masked, inputs()))


def test_bad_arguments_and_misses_are_named():
    with pytest.raises(TypeError, match="ExportedProgram, not Wrapped"):
        compile_attn.fuse_exported(Wrapped(masked))
    program = export(Wrapped(lambda q, k, v, _: logits(q, k).cumsum(-1).softmax(-1) @ v), inputs())
    with pytest.raises(ValueError, match="the choices are"):
        compile_attn.fuse_exported(program, backend="cuda")
    with pytest.raises(compile_attn.UnfusedAttentionError, match="cumsum"):
        compile_attn.fuse_exported(program, strict=True)


def with_sink(q, k, v, sink):
    s = causal(logits(q, k))
    return torch.cat([s, sink.expand(*s.shape[:3], 1)], -1).softmax(-1)[..., :-1] @ v


def test_the_second_derivative_of_a_sink():
    m = Maker(DEVICE, torch.float32)
    given = (*m.qkv(20, grad=False), sink := m.randn(1))
    fused = compile_attn.fuse_exported(export(Wrapped(with_sink), given))

    def curvature(function):
        [slope] = torch.autograd.grad(function(*given).square().sum(), sink, create_graph=True)
        return torch.autograd.grad(slope, sink)

    assert ATTENTION in targets(fused)
    assert_same(curvature(fused.module()), curvature(with_sink))


@pytest.mark.parametrize("is_buffer", [False, True])
def test_a_decomposed_program_that_overwrites_its_bias(is_buffer):
    class Decaying(nn.Module):
        def __init__(self):
            super().__init__()
            self.own = nn.Buffer(inputs(grad=False)[3])

        def forward(self, q, k, v, bias):
            bias = self.own if is_buffer else bias
            out = masked(q, k, v, bias)
            bias.mul_(0.5)
            return out

    def given():
        return *inputs()[:3], inputs(grad=False)[3]

    fused = compile_attn.fuse_exported(export(Decaying(), given()).run_decompositions())
    assert ATTENTION in targets(fused)
    assert_same(run(fused.module(), given()), run(Decaying(), given()))


def test_a_mask_from_inference_mode():
    fused = compile_attn.fuse_exported(export(Wrapped(masked), inputs())).module()
    with torch.inference_mode():
        bias = inputs(grad=False)[3]
    assert_same(*(run(f, (*inputs()[:3], bias)) for f in (fused, masked)))


@pytest.mark.parametrize("program", [masked, with_sink])
def test_dynamic_sizes_may_be_zero(program):
    def given(batch, queries, keys):
        m = Maker(DEVICE, torch.float32)
        return *m.qkv(queries, keys, b=batch), m.randn(1)

    sizes = (*[{0: Dim.AUTO, 2: Dim.AUTO}] * 3, None)
    exported = export(Wrapped(program), given(5, 20, 30), dynamic_shapes=(sizes,))
    fused = compile_attn.fuse_exported(exported)
    assert ATTENTION in targets(fused)
    for shape in ((0, 7, 9), (2, 0, 9), (2, 7, 0)):
        assert_same(run(fused.module(), given(*shape)), run(program, given(*shape)))


@pytest.mark.filterwarnings("ignore:compile_attn falls back.*head_dim is zero")
@pytest.mark.parametrize("backend", ["auto", "triton"])
def test_a_dense_mask_and_a_head_dim_may_be_empty(backend):
    def program(q, k, keep):
        by_channel = (k.mT @ k / 9).softmax(-1) @ k.mT
        return F.scaled_dot_product_attention(q, k, k, keep), by_channel

    def given(keys):
        m = Maker(DEVICE, torch.float32)
        return *m.qkv(4, keys)[:2], m.keep(2, 1, 4, 14)[..., :keys].clone()

    keys = Dim("keys")
    exported = export(Wrapped(program), given(14), dynamic_shapes=((None, {2: keys}, {3: keys}),))
    fused = compile_attn.fuse_exported(exported, backend)
    assert targets(fused).count(ATTENTION) == 2
    assert_same(run(fused.module(), given(0)), run(exported.module(), given(0)))


def test_a_bias_by_distance_with_no_token():
    def program(q, table):
        i = torch.arange(q.shape[2], device=q.device)
        bias = table[(i[:, None] - i).abs().float().log1p().long()]
        return (logits(q, q) + bias).softmax(-1) @ q

    def given(length):
        m = Maker(DEVICE, torch.float32)
        return m.qkv(length)[0], m.randn(3)

    sizes = ({2: Dim("length", max=20)}, None)
    fused = compile_attn.fuse_exported(export(Wrapped(program), given(12), dynamic_shapes=(sizes,)))
    assert ATTENTION in targets(fused)
    for length in (0, 1, 20):  # One more token would pass the table.
        assert_same(run(fused.module(), given(length)), run(program, given(length)))


def joined_mask(q, past, bias):
    k, future = torch.cat([past, q], 2), q.new_ones(6, 6, dtype=torch.bool).triu(1)
    return logits(q, k).masked_fill(torch.cat([bias > 1, future], 1), -1e9).softmax(-1) @ k


def padded_bias(q, past, bias):
    k = torch.cat([past, q], 2)
    return (logits(q, k) + F.pad(bias, (0, 6))).softmax(-1) @ k


def edited_bias(q, past, bias):
    k = torch.cat([past, q], 2)
    whole = q.new_zeros(6, k.shape[2])
    whole[:, : past.shape[2]] = bias
    return (logits(q, k) + whole).softmax(-1) @ k


def joined_scores(q, past, bias):
    scores = torch.cat([logits(q, past), logits(q, past * 2) + bias], -1)
    return scores.softmax(-1) @ torch.cat([past, past], 2)


def sinks(q, past, bias):
    return torch.cat([logits(q, q), bias[0].expand(2, 3, 6, -1)], -1).softmax(-1)[..., :6] @ q


@pytest.mark.parametrize("program", [joined_mask, padded_bias, edited_bias, joined_scores, sinks])
def test_the_past_may_be_empty(program):
    def given(past):
        m = Maker(DEVICE, torch.float32)
        return *m.qkv(6, past)[:2], m.randn(6, past)

    past = Dim("past", max=4096)
    exported = export(Wrapped(program), given(5), dynamic_shapes=((None, {2: past}, {1: past}),))
    fused = compile_attn.fuse_exported(exported)
    assert (ATTENTION in targets(fused)) == (program is not sinks)
    for length in (0, 9):
        assert_same(run(fused.module(), given(length)), run(program, given(length)))
