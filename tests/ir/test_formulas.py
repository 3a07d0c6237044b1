"""The operator table agrees with PyTorch: in folding, in derivatives and in bounds."""

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from compile_attn._ir.calculus import backpropagate, period_of, throughout_tile
from compile_attn._ir.expr import apply, const, index, node, where
from compile_attn._ir.ops import CLAMP_STOPS_TIES, OPS
from compile_attn._ir.spec import Slot
from compile_attn.lowerings.tiled.evaluate import Evaluator, Window

F32 = torch.float32
i, j = index("i"), index("j")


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
    if op.startswith("clamp") and CLAMP_STOPS_TIES:  # The rules make `maximum` of tensors' ties.
        numbers[1][0] = 0.75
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


@pytest.mark.parametrize(
    ("formula", "period"),
    [
        (j * 2, 1),
        (i + j, None),
        (i % 6 + j, 6),
        (i // 8 % 8 * 7 + i % 8, 64),
        (i // 2 // 3 % 5 + i % 4, 60),
        (i % 12 // 5 % 2, 12),
        (i // 4, None),
        (i % (j + 1), None),
        (i * i % 7 + i % 7, None),
    ],
)
def test_the_period_of_a_formula(formula, period):
    assert period_of(formula, "i") == period
    if period:
        here, later = (evaluator(rows=slice(n, n + 200))(formula) for n in (0, period))
        assert torch.equal(here, later)
