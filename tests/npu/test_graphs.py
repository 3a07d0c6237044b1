"""Calls wait for the card as seldom as they can, and those that do stay out of device graphs."""

import gc
import math
import weakref

import pytest
import torch
import torch.nn.functional as F
from torch._inductor import config
from torch._inductor.fx_passes.post_grad import post_grad_passes
from torch._inductor.utils import get_first_incompatible_cudagraph_node, run_and_get_code
from torch._inductor.virtualized import V

import compile_attn
from compile_attn.functional import _site, flash_attn_func, flash_attn_varlen_func
from tests import zoo
from tests.harness import check, evaluate, observe, run
from tests.npu import emulator
from tests.npu.emulator import BACKWARD, FORWARD, LOWEST
from tests.npu.waits import counting_waits
from tests.programs.case import Maker, grid

pytestmark = pytest.mark.usefixtures("emulated")


def masked(visible, fill=-math.inf, dropout=0.0):
    def program(q, k, v, ids):
        scores = q @ k.mT * 0.25
        scores = scores.masked_fill(~visible(*grid(scores), ids), fill)
        return F.dropout(scores.softmax(-1), dropout) @ v

    return program


def causal(i, j, ids):
    return j <= i


def left_padded(i, j, ids):
    return (j <= i) & (ids > 0)


def packed(i, j, ids):
    return (j <= i) & (ids[:, None] == ids)


def inputs(m):
    return *m.qkv(12), m.ints([0] * 4 + [1] * 8)


@pytest.mark.parametrize(
    ("name", "waits"), [("llama", 0), ("bert", 0), ("gpt2", 0), ("llama_packed", 1)]
)
def test_waits_in_a_training_step_with_dropout(calls, name, waits):
    case = zoo.build(name, dtype=torch.bfloat16)
    for module in case.model.modules():
        if hasattr(module, "attention_dropout"):  # Llama has none by default.
            module.attention_dropout = 0.1
    compile_attn.enable("npu")
    model, weights = torch.compile(case.model.train()), dict(case.model.named_parameters())
    with observe() as observed, counting_waits() as found:
        for _ in range(2):
            evaluate(lambda: case.output(model(**case.inputs)), weights)
    assert observed.ran == {("npu", "forward"): 2 * case.sites, ("npu", "backward"): 2 * case.sites}
    assert {round(x.keep_prob, 3) for x in calls if x.operator == BACKWARD} == {0.9}
    assert len(found) == 2 * waits, found


def test_a_search_for_fully_masked_rows_counts_as_a_wait_in_each_pass():
    with counting_waits() as found:
        check(masked(left_padded, -1e4), inputs, backend="npu")
    assert found.count("__int__") == 2


def test_documents_are_read_again_when_they_change(calls):
    compile_attn.enable("npu")
    *qkv, ids = inputs(Maker("cpu", torch.float32))
    with observe():
        program = torch.compile(masked(packed))
        first = program(*qkv, ids.clone())  # It keeps its block mask alive, for backward.
        ids[-3:] = 2
        torch.testing.assert_close(program(*qkv, ids), masked(packed)(*qkv, ids))
    assert first.requires_grad
    assert [x.actual_seq_qlen[:3] for x in calls] == [[4, 12, 16], [4, 9, 12]]


@pytest.mark.parametrize("visible", [causal, left_padded, packed])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
def test_a_capture_has_no_wait_and_leaves_no_stream_unjoined(capturing, visible, dtype):
    with counting_waits():
        check(masked(visible, torch.finfo(dtype).min), inputs, backend="npu", dtype=dtype)


def test_a_capture_gets_the_tiled_lowering_in_place_of_a_wait(capturing, monkeypatch):
    with pytest.warns(UserWarning, match="device graph"):
        check(masked(left_padded, -1e4), inputs, backend="npu", lowering="tiled")
    monkeypatch.setattr(_site, "BACKEND", "npu")
    with pytest.warns(UserWarning, match="device graph"):
        flash_attn_func(*Maker("cpu", torch.float32).qkv(order="blhd"), dropout_p=0.1)


def test_a_capture_refuses_a_seed_that_each_replay_would_repeat(capturing):
    compile_attn.enable("npu")
    with observe(), pytest.raises(RuntimeError, match="same pairs in every replay"):
        torch.compile(masked(causal, dropout=0.1))(*inputs(Maker("cpu", torch.float32)))


@pytest.mark.parametrize("visible", [causal, lambda i, j, ids: (j <= i) | (j < 5), packed])
def test_no_mask_outlives_its_call(visible):
    """It would lie in a graph's memory pool, which allows only the graph's results."""
    with emulator.recording() as calls:
        check(masked(visible), inputs, backend="npu")
    masks = [weakref.ref(x.atten_mask) for x in calls]
    calls.clear()
    gc.collect()
    assert [x() for x in masks] == [None] * 2


def is_captured(graph):
    """Whether Inductor would record all of a graph, with device graphs on."""
    module = torch.fx.GraphModule({}, graph)
    fake_mode = next(x.meta["val"].fake_mode for x in graph.nodes if "val" in x.meta)
    with V.set_fake_mode(fake_mode):
        post_grad_passes(module, is_inference=False)
    return get_first_incompatible_cudagraph_node(module) is None


def varlen(q, k, v, ids):
    ends = torch.stack([ids.min(), ids.sum(), ids.sum() + 4]).int()
    return flash_attn_varlen_func(*(x[0].transpose(0, 1) for x in (q, k, v)), ends, ends, 8, 8)


@pytest.mark.parametrize(
    ("program", "backend", "wanted"),
    [
        (masked(left_padded, LOWEST), "npu", True),
        (masked(left_padded, -1e4), "npu", False),
        (masked(left_padded, -1e4), "tiled", True),
        (masked(causal, dropout=0.1), "npu", False),
        (masked(packed), "npu", False),
        (varlen, "npu", False),
    ],
    ids=["padded", "fully masked rows", "another back end", "dropout", "documents", "function"],
)
def test_inductor_is_told_what_to_leave_out(monkeypatch, program, backend, wanted):
    monkeypatch.setattr(_site, "BACKEND", backend)
    compile_attn.enable(backend)
    with observe() as observed:
        run(torch.compile(program), inputs(Maker("cpu", torch.float32)))
    assert [is_captured(x) for x in observed.graphs + observed.backward_graphs] == [wanted] * 2


def test_inductors_code_runs_the_calls_that_it_leaves_out(calls):
    options = {"backend": "npu", "codegen": True, "train": False, "dynamic": True}
    with config.patch(fx_graph_cache=False):
        _, [code] = run_and_get_code(check, masked(packed), inputs, **options)
    assert emulator.operators(calls) == [FORWARD]
    assert all(f"{x}_uncaptured.default(" in code for x in ("attention", "tile_plan"))
