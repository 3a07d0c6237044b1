"""What layers share is worked out once, and what a formula tells is not read from the pairs."""

import math
from unittest import mock

import pytest
import torch
from torch._inductor import config
from torch._inductor.utils import run_and_get_code

import compile_attn
from compile_attn._ir.expr import apply, index, node
from compile_attn._ir.spec import Slot
from compile_attn.lowerings.npu import limits, values
from compile_attn.lowerings.npu.arguments import reach
from compile_attn.lowerings.npu.formulas.ranges import ranges_of
from tests.harness import check, observe
from tests.npu.emulator import BACKWARD, FORWARD, LOWEST
from tests.npu.test_graphs import inputs, left_padded, masked, packed
from tests.npu.waits import counting_waits
from tests.programs.case import Maker, grid

pytestmark = pytest.mark.usefixtures("emulated")


def layers(*programs):
    def model(q, k, v, ids):
        for program in programs:
            q = program(q, k, v, ids)
        return q

    return model


def masks_of(calls, operator):
    """For each call, the first one whose mask has the same memory."""
    places = [x.atten_mask.data_ptr() for x in calls if x.operator == operator]
    return [places.index(x) for x in places]


def with_a_prefix(i, j, ids):
    return (j <= i) | (j < 5)


@pytest.mark.parametrize("others", [with_a_prefix, packed])
def test_layers_get_the_same_mask(calls, others):
    padded, other = masked(left_padded, LOWEST), masked(others)
    check(layers(padded, other, other, padded), inputs, backend="npu")
    assert masks_of(calls, FORWARD) == masks_of(calls, BACKWARD) == [0, 1, 1, 0]


def test_masks_of_one_formula_on_other_tensors_stay_apart(calls):
    def flipped(q, k, v, ids):
        return masked(left_padded, LOWEST)(q, k, v, ids.flip(0))

    check(layers(masked(left_padded, LOWEST), flipped), inputs, backend="npu")
    assert masks_of(calls, FORWARD) == masks_of(calls, BACKWARD) == [0, 1]


def test_inductors_code_builds_each_mask_once_at_any_length(calls):
    def model(q, k, v, is_padding):
        outs, (i, j) = [], grid(q @ k.mT)
        for x in (q, v):
            for is_masked in ((j > i) | is_padding, j > i):
                outs.append((x @ k.mT).masked_fill(is_masked, -1e38).softmax(-1) @ v)
        return outs

    def of_length(length):
        return *Maker("cpu", torch.float32).qkv(length), torch.arange(length) < length // 3

    compile_attn.enable("npu")
    compiled, longer = torch.compile(model, dynamic=True), of_length(150)
    with observe(codegen=True) as observed, config.patch(fx_graph_cache=False), torch.no_grad():
        _, [code] = run_and_get_code(compiled, *of_length(12))
        torch.testing.assert_close(compiled(*longer), model(*longer))
    assert len(observed.graphs) == 1
    assert [code.count(f"npu_{x}_mask.default(") for x in ("stored", "compressed")] == [1, 1]
    assert len(set(masks_of(calls[4:], FORWARD))) == 2


def test_a_call_that_outgrows_the_vendor_is_tiled_beside_the_graphs_mask(monkeypatch):
    monkeypatch.setattr(limits, "MOST_STORED", 100)
    with pytest.warns(UserWarning, match="stored"):
        check(masked(left_padded, LOWEST), inputs, backend="npu", lowering="tiled")


def test_the_host_asks_once_whether_a_tensor_is_only_a_mask():
    def added(q, k, v, mask):
        return (q @ k.mT + mask).softmax(-1) @ v

    def with_a_mask(m):
        return *m.qkv(12), m.randn(12, 12, grad=False).fill_(-math.inf).triu(1)

    with counting_waits() as found:
        check(layers(added, added), with_a_mask, backend="npu")
    assert found.count("__bool__") == 1


@pytest.mark.parametrize(
    "visible",
    [packed, lambda i, j, ids: (j <= i - 4) & (j >= i - 6)],
    ids=["documents", "a band with empty rows"],
)
def test_no_formula_is_evaluated_for_each_pair(visible):
    def program(q, k, v, ids):
        scores = q @ k[:, :, :8].mT if visible is not packed else q @ k.mT
        scores = scores.masked_fill(~visible(*grid(scores), ids), LOWEST)
        return scores.softmax(-1) @ v[:, :, : scores.shape[-1]]

    by_row = values.Values.by_row
    with mock.patch.object(values.Values, "by_row", autospec=True, side_effect=by_row) as spy:
        check(program, inputs, backend="npu")
    assert spy.called
    assert not any(x.args[1].indices >= {"i", "j"} for x in spy.call_args_list)


i, j = index("i"), index("j")
OF_QUERY, OF_KEY, OTHER_OF_QUERY, OTHER_OF_KEY = (
    node("read", torch.int64, map(index, axes), Slot(n))
    for n, axes in enumerate(["bi", "bj", "i", "j"])
)
SAME_ID = apply("eq", OF_QUERY, OF_KEY)
RANGES = {
    "ids": SAME_ID,
    "ids from the key": apply("eq", OF_KEY, OTHER_OF_QUERY) & (j <= i),
    "ids, a window and padding": SAME_ID & (i - j < 3) & (j < i + 2) & (OTHER_OF_KEY > 0),
    "chunks": apply("eq", i // 4, j // 4) & (OF_QUERY > 0),
    "lengths": (j >= OF_QUERY * 3) & (j - OTHER_OF_QUERY < 9),
    "no limit": (j - i <= 2**63 - 1) & (j <= OF_QUERY * 0 + (2**63 - 1)) & (j > i),
}


@pytest.mark.parametrize("name", RANGES)
def test_ranges_give_the_reach_of_the_pairs(name):
    shapes = [(3, 1, 11, 1), (3, 1, 1, 14), (1, 1, 11, 1), (1, 1, 1, 14)]
    captured = [torch.randint(-1, 4, x) for x in shapes]
    given = values.Values(values.Extents(3, 2, 11, 14), captured, [], torch.device("cpu"))
    assert ranges_of(~RANGES[name])
    got, wanted = reach.reach_of(~RANGES[name], given), given.by_row(~RANGES[name], reach._of_pairs)
    has_a_key = wanted[:, 0, :, 2] > 0
    assert has_a_key.any()
    assert torch.equal(got[..., 2] > 0, has_a_key)
    assert got[has_a_key].tolist() == wanted[:, 0][has_a_key].tolist()


@pytest.mark.parametrize(
    "visible",
    [SAME_ID | (j < 2), ~SAME_ID, SAME_ID & apply("eq", i // 4, j // 4), j * 2 <= i, i >= OF_KEY],
    ids=["or", "other ids", "two ids", "a slope", "a range of queries"],
)
def test_other_masks_have_no_ranges(visible):
    assert ranges_of(~visible) is None
