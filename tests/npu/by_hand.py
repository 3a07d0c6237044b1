"""Specs that are built by hand run with no compiling, so a case takes milliseconds."""

from unittest import mock

import torch

from compile_attn._ir.expr import const
from compile_attn._ir.spec import Spec
from compile_attn.functional import _site
from tests.harness import DEVICE, ROUNDING_FLOOR, assert_agree, observe, run
from tests.npu.emulator import BACKWARD, FORWARD
from tests.programs.case import Maker

TRAINING_IN_16_BITS = [FORWARD, BACKWARD, FORWARD]  # The last call finds each row's mean key.


def attend(describe, q, *pools, sink=None, with_log_sum=False, **flags):
    """`describe` takes a Site, and returns the fields of the Spec. `pools` are k, v, k, v..."""
    site = _site.Site(q, *pools[:2])
    fields = {
        "weight": const(1, site.product.dtype),
        "has_sink": sink is not None,
        "wants_statistics": with_log_sum or torch.is_grad_enabled(),
        "wants_true_maxima": False,
    }
    spec = Spec(**fields | flags | describe(site))
    operands = [q, *pools[:2], *[sink] * spec.has_sink]
    found = _site.run(spec, operands, site._captured, site._sizes, pools[2:])
    return (found.outs[0], found.row_max + found.row_sum.log()) if with_log_sum else found.outs[0]


def compare(program, inputs, dtype=torch.float32, train=True):
    """With `tiled`, which says what a Spec means. `inputs` takes a Maker."""

    def results(backend, dtype):
        device = "cpu" if dtype == torch.float64 else DEVICE
        with mock.patch.object(_site, "BACKEND", backend):
            values = run(program, inputs(Maker(device, dtype)), train)
        return {name: x.cpu() for name, x in values.items()}

    with observe() as observed:
        got = results("npu", dtype)
    assert observed.lowerings == {"npu"}, observed.lowerings
    exact = results("tiled", torch.float64)
    assert_agree(got, results("tiled", dtype), exact, ROUNDING_FLOOR[dtype])
