"""The operator table agrees with PyTorch: in folding, in derivatives and in bounds."""

import json
import math

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from compile_attn._ir.calculus import backpropagate, throughout_tile
from compile_attn._ir.expr import FALSE, TRUE, apply, const, index, narrow, node, where
from compile_attn._ir.masking import find_masks
from compile_attn._ir.ops import OPS
from compile_attn._ir.serial import dumps, load_spec
from compile_attn._ir.spec import Slot, Spec
from compile_attn.lowerings.tiled.evaluate import Evaluator, Window

F32 = torch.float32
i, j, product = index("i"), index("j"), node("product", F32)
MIN = torch.finfo(F32).min


def evaluator(captured=(), rows=slice(0, 1), columns=slice(0, 1)):
    return Evaluator(
        Window(slice(0, 1), slice(0, 1), rows, columns), captured, (), torch.device("cpu")
    )


@given(st.floats(width=32, allow_nan=False), st.sampled_from([torch.float16, torch.bfloat16]))
def test_constants_round_as_tensors_do(number, dtype):
    assert const(number, dtype).value == torch.tensor(number).to(dtype).item()


@pytest.mark.parametrize(
    "op", [name for name, op in OPS.items() if op.derivative and name != "where"]
)
def test_derivatives_are_autograds(op):
    numbers = [[0.5, 2.0, 1.5, 0.25], [0.5, 1.0, 3.0, -1.0]]  # With a tie.
    if op == "abs":
        numbers = [[0.0, -2.0, 1.5, 0.25]]
    count = OPS[op].form.count("{}")
    tensors = [torch.tensor(x).view(1, 1, 1, 4).requires_grad_() for x in numbers[:count]]
    reads = [node("read", F32, [j], Slot(n, True)) for n in range(count)]
    evaluate = evaluator(tensors, columns=slice(0, 4))
    found = backpropagate({apply(op, *reads): const(3, F32)})
    wanted = torch.autograd.grad(3 * getattr(torch, op, OPS[op].value)(*tensors).sum(), tensors)
    for read, want in zip(reads, wanted):
        torch.testing.assert_close(evaluate(found[read]).expand_as(want), want)


def combined(operators, operands):
    return st.builds(apply, st.sampled_from(operators), operands, operands)


integers = st.recursive(
    st.sampled_from([i, j, i // 3, j % 5])
    | st.integers(-9, 9).map(lambda n: const(n, torch.int64)),
    lambda x: (
        combined(["add", "sub", "mul", "maximum", "minimum"], x)
        | st.builds(apply, st.sampled_from(["neg", "abs"]), x)
        | st.builds(lambda a, b, c: where(a < b, c, a), x, x, x)
    ),
    max_leaves=5,
)
conditions = st.recursive(
    combined(["lt", "le", "eq"], integers),
    lambda x: combined(["and", "or"], x) | x.map(lambda c: ~c),
    max_leaves=3,
)


@given(conditions, st.integers(0, 12), st.integers(0, 12), st.integers(1, 4))
def test_what_is_claimed_of_a_tile_holds_for_each_pair(condition, row, column, size):
    evaluate = evaluator(rows=slice(row, row + size), columns=slice(column, column + size))
    for x in (condition, ~condition):
        assert not evaluate(throughout_tile(x)) or evaluate(x).all()


def mask(fill):
    return where(j <= i, const(0, F32), fill)


@pytest.mark.parametrize(
    ("score", "hides", "finite"),
    [
        (where(j <= i, product, -math.inf), True, False),
        (where(j <= i, product, -1e4), True, True),
        (product + mask(MIN), True, True),
        ((product + mask(-math.inf)) * 0.5, True, False),
        (narrow(product + mask(-65504), torch.float16), True, True),
        (product + mask(-1e9), False, False),  # A large score could lift it.
        (where(j <= i, product, -math.inf) * -1, False, False),
        (apply("tanh", product + mask(-math.inf)), False, False),
        (where(j <= i, product, 0), False, False),
    ],
)
def test_only_masks_that_leave_no_weight_hide(score, hides, finite):
    found = find_masks(score)
    assert (found.hidden, found.finite) == (~(j <= i) if hides else FALSE, finite)


def test_a_learned_bias_is_no_mask():
    assert find_masks(product + node("read", F32, [i, j], Slot(0, True))).clear is TRUE


SPEC = Spec(
    narrow(product + mask(-math.inf), torch.float16), node("read", F32, [j], Slot(0, True)), True
)


def test_a_spec_survives_as_text():
    assert load_spec(dumps(SPEC)) == SPEC


def test_version_1_still_loads():
    text = (
        '{"version":1,"nodes":[["product","float32",null],["const","float32",0.5],'
        '["mul","float32",null,0,1],["const","float32",1.0]],"formulas":{"score":2,"weight":3},'
        '"flags":{"has_sink":false,"empty_rows_are_zero":true,"heads_last":false,"writes_twice":false}}'
    )
    assert load_spec(text) == Spec(product * 0.5, const(1, F32), empty_rows_are_zero=True)


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        ({"version": 3}, "version 3"),
        ({"nodes": [["index", "int64", "i; import os"]]}, "unknown operator"),
        ({"nodes": [["const", "float32", "exit()"]]}, "cannot read"),
        ({"nodes": []}, "cannot read"),
        ({"flags": {"colour": True}}, "colour"),
        ({"flags": {"has_sink": "float32"}}, "has_sink has the wrong type"),
        ({"flags": []}, "cannot read"),
        ({"nodes": [["const", "int64", float("inf")]]}, "cannot read"),
        ({"nodes": [["size", "int64", "0]; import os; [0"]]}, "no place in a list"),
        ({"nodes": [["read", "float32", [-1, False]]]}, "no place in a list"),
        ({"nodes": [["product", "float16", None]]}, "nothing is computed in"),
        ({"nodes": [["product", "float32", None], ["add", "float32", None, 0]]}, "arguments"),
        ({"nodes": [["size", "int64", 0], ["read", "float32", [0, False], 0]]}, "arguments"),
    ],
)
def test_a_bad_spec_is_refused_with_its_cause(change, cause):
    with pytest.raises(ValueError, match=cause):
        load_spec(json.dumps(json.loads(dumps(SPEC)) | change))


@pytest.mark.parametrize("text", ["", "[]", "7", dumps(SPEC)[:-9]])
def test_other_text_is_no_spec(text):
    with pytest.raises(ValueError, match="cannot read"):
        load_spec(text)
