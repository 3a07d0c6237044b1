"""The kernels for short sequences give eager's results, with backward in one launch."""

from unittest import mock

import pytest
import torch
import torch.nn.functional as F

import compile_attn
from compile_attn.lowerings.triton import short, targets
from tests.harness import DEVICE, check, observe, run, some
from tests.lowerings import test_hopper as programs
from tests.programs.case import Maker

N = 49
VARIANTS = {
    "gate": (programs.gated, lambda m: (m.randn(3, 4, N),)),
    "sinks": (programs.sinks, lambda m: (m.randn(4, 1, 1),)),
    "table": (programs.table, lambda m: (m.randn(4, 41),)),
    "shared_bias": (programs.added, lambda m: (m.randn(N, N),)),
    "bias_by_batch": (programs.added, lambda m: (m.randn(3, 1, N, N),)),
    "added_mask": (programs.added, lambda m: (m.additive(m.keep(3, 1, N, N)),)),
    "bias_and_mask": (programs.two_dense, lambda m: (m.randn(4, N, N), m.keep(3, 1, N, N))),
    "empty_rows": (programs.no_keys_for_some, lambda m: (m.keep(3, 1, N, N).tril(-20),)),
    "factor": (programs.weighted, lambda m: (m.randn(N),)),
    "softcap": (programs.softcap, lambda m: ()),
}


@pytest.fixture(autouse=True)
def two_entries_in_a_program(monkeypatch):
    monkeypatch.setattr(short, "_in_part", lambda *_: 2)


def kernels_of(program, inputs, **options):
    with mock.patch.object(targets, "build", side_effect=targets.build) as build:
        observed = check(program, inputs, backend="triton", dtype=torch.float16, **options)
    assert not any(spec.keeps_residual or spec.has_block_mask for spec in observed.specs)
    return {call.args[0].__name__ for call in build.call_args_list}


@pytest.mark.parametrize("name", VARIANTS)
def test_variants(name):
    program, more = VARIANTS[name]
    names = kernels_of(program, lambda m: (*m.qkv(N, b=3, h=4, hk=2, d=32), *more(m)))
    assert names - {"backward_dense"} == {"short_forward", "short_backward"}
    assert ("backward_dense" in names) == (name == "bias_by_batch")


@pytest.mark.parametrize(
    ("queries", "keys", "head_dim", "head_dim_v"),
    some(
        [
            (300, 77, 40, 64),
            (17, 2, 8, 8),
            (130, 64, 128, 72),
            (128, 128, 64, 64),
            (60, 100, 16, 16),
        ],
        interpreted=True,
    ),
)
def test_sizes(queries, keys, head_dim, head_dim_v):
    def program(q, k, v, by_key):
        return programs.attend(programs.scores(q, k) + by_key, v)

    def inputs(m):
        return *m.qkv(queries, keys, b=3, h=1, d=head_dim, dv=head_dim_v), m.randn(keys)

    assert kernels_of(program, inputs) == {"short_forward", "short_backward"}


@pytest.mark.parametrize(("images", "windows"), [(2, 3), (3, 2), (5, 4)])
def test_a_program_takes_one_window_of_several_images(images, windows):
    def program(q, k, v, bias, shifts, by_key):
        s = (programs.scores(q, k) + bias).unflatten(0, (images, windows)) + shifts[:, None]
        return programs.attend(s.flatten(0, 1) + by_key, v).transpose(1, 2).flatten(2)

    def inputs(m):
        operands = (x.transpose(1, 2) for x in m.many(3, images * windows, N, 2, 32))
        by_key = m.randn(images * windows, 1, 1, N)
        return *operands, m.randn(2, N, N), m.randn(windows, N, N, grad=False), by_key

    with mock.patch.object(short, "_count_parts", side_effect=short._count_parts) as count:
        assert kernels_of(program, inputs) == {"short_forward", "short_backward"}
    assert count.call_args.args[0].formulas.batch_period == windows


def test_dropout_drops_the_pairs_that_the_tiled_lowering_drops():
    def program(q, k, v):
        return F.dropout(programs.scores(q, k).softmax(-1), 0.3) @ v

    def results(backend):
        compile_attn.enable(backend)
        torch.manual_seed(1)
        with observe():
            return run(torch.compile(program), Maker(DEVICE, torch.float16).qkv(N, b=3, h=2))

    torch.testing.assert_close(results("triton"), results("tiled"), atol=1e-2, rtol=1e-2)
