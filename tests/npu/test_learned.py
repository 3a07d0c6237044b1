"""With a learned bias or scale, the vendor does all but the gradient of that tensor."""

import math

import pytest
import torch

from compile_attn._ir.expr import apply, cast, const, index, narrow, where
from compile_attn.functional import _site
from tests.harness import DEVICE
from tests.npu.by_hand import attend, compare
from tests.npu.emulator import BACKWARD, FORWARD, LOWEST, operators
from tests.programs.case import Maker

i, j = index("i"), index("j")
SCORES = {
    "dense": ((1, 3, 20, 20), lambda site, x: site.product * 0.3 + site.read(x)),
    "table": ((39,), lambda site, x: site.product * 0.3 + site.gather(x, [i - j + 19])),
    "scale": ((1, 3, 1, 1), lambda site, x: site.product * site.read(x)),
    "slopes": (
        (1, 3, 1, 1),
        lambda site, x: site.product + site.read(x) * cast(apply("abs", i - j), site.product.dtype),
    ),
}


def compare_learned(kind, fill, dtype=torch.float32, std=1.0):
    shape, score = SCORES[kind]

    def program(q, k, v, learned):
        def describe(site):
            mask = where((j <= i) & (j > 2), 0, const(fill, site.product.dtype))
            return {"score": narrow(score(site, learned) + mask, q.dtype)}

        return attend(describe, q, k, v, empty_rows_are_zero=True)

    compare(program, lambda m: (*m.qkv(20, std=std), m.randn(*shape, std=0.3)), dtype)


@pytest.mark.parametrize("fill", [-math.inf, LOWEST])
@pytest.mark.parametrize("kind", SCORES)
def test_beside_rows_with_no_key(calls, kind, fill):
    compare_learned(kind, fill)
    assert operators(calls) == [FORWARD, BACKWARD]


def test_scores_that_the_program_rounds(calls):
    compare_learned("dense", -math.inf, torch.bfloat16, std=6)
    assert [x.query.dtype for x in calls] == [torch.bfloat16] * 3


def test_huge_scores(calls):
    compare_learned("scale", -math.inf, std=1e5)
    assert operators(calls) == [FORWARD, BACKWARD]


def test_under_dropout_it_is_tiled(monkeypatch):
    def describe(site):
        weight = site.dropout(0.5, torch.ones((), dtype=torch.int64, device=DEVICE))
        return {"score": site.product + site.read(maker.randn(1, 3, 20, 20)), "weight": weight}

    monkeypatch.setattr(_site, "BACKEND", "npu")
    maker = Maker(DEVICE, torch.float32)
    with pytest.warns(UserWarning, match="learned under dropout"):
        attend(describe, *maker.qkv(20))
