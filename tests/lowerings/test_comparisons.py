"""The cheaper comparisons of the Hopper kernels mask the same pairs, whatever the limits."""

import pytest
import torch
import triton
import triton.language as tl

from compile_attn._ir.expr import apply, index, node
from compile_attn._ir.spec import Slot
from compile_attn.lowerings.tiled.evaluate import Evaluator, Window
from compile_attn.lowerings.triton import codegen, targets
from compile_attn.lowerings.triton.hopper.comparisons import cheapened
from compile_attn.lowerings.triton.kernels.arguments import CallArguments, Place
from compile_attn.lowerings.triton.launcher import strided
from compile_attn.lowerings.triton.printer import Printer
from tests.harness import DEVICE

i, j = index("i"), index("j")
first, last = (node("read", torch.int64, [i], Slot(n)) for n in range(2))
LIMITS = torch.tensor([-(2**63), 3 - 2**32, -1, 0, 5, 7, 2**32 + 2, 2**63 - 1])


@triton.jit
def evaluate(out, call, F: tl.constexpr):
    i, j = tl.arange(0, 64)[:, None], tl.arange(0, 8)[None, :]
    tl.store(out + 8 * i + j, F.classify(Place(0, 0, i, j), call, True))


@pytest.mark.parametrize(
    ("mask", "cheaper_ops"),
    [
        ((j < first) | (j > last), {"saturate", "outside"}),
        ((j < i - 3) | (j > i), {"outside"}),
        (apply("abs", i // 8 - j) <= 2, {"outside"}),
        (apply("abs", i // 8 - j) < 0, set()),
        (apply("abs", i // 8 - j) > 3, {"outside"}),
        ((first <= j) & apply("eq", j, last), {"saturate"}),
        (first < last - j // 8, set()),
    ],
)
def test_the_pairs_are_the_same(mask, cheaper_ops):
    captured = [x.view(1, 1, 64, 1) for x in torch.cartesian_prod(LIMITS, LIMITS).to(DEVICE).T]
    assert cheapened(mask).ops & {"saturate", "outside"} == cheaper_ops

    body = Printer().body(cheapened(mask))
    source = codegen.function("classify(at, call, FULL: tl.constexpr)", body)
    call = CallArguments(1, 1, 64, 8, tuple(map(strided, captured)), ((),), None)
    got = torch.empty(1, 1, 64, 8, dtype=torch.bool, device=DEVICE)
    formulas = codegen.build(codegen.Formulas, [source], {})
    targets.start(evaluate, got.device, targets.options_of(warps=4), 1, got, call, formulas)

    whole = Window(*(slice(0, size) for size in got.shape))
    assert torch.equal(got, Evaluator(whole, captured, [], got.device)(mask))
