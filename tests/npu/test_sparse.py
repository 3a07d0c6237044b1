"""A window and compressed entries take the vendor's sparse attention, or become a mask."""

import math

import pytest
import torch

from compile_attn._ir.expr import const, index, where
from compile_attn._ir.spec import Lookup
from tests.npu.by_hand import TRAINING_IN_16_BITS, attend, compare
from tests.npu.emulator import BACKWARD, FORWARD, INFERENCE, operators

SPARSE_FORWARD = ["sparse_flash_mla_metadata", "sparse_flash_mla"]
SPARSE = [*SPARSE_FORWARD, "sparse_flash_mla_grad_metadata", "sparse_flash_mla_grad"]
b, i, j = map(index, "bij")


def compare_shared(
    ratio=4,
    *,
    queries=20,
    near=262,
    window=128,
    heads=2,
    listed=512,
    edit=lambda lists: lists,
    dtype=torch.bfloat16,
    train=True,
    **flags,
):
    """Each query lists so many finished entries, which `edit` may change. Returns the lists."""
    finished = torch.arange(near - queries + 1, near + 1)[:, None] // ratio
    draws = torch.rand(2, queries, near // ratio, generator=torch.Generator().manual_seed(0))
    lists = (draws + (torch.arange(near // ratio) >= finished)).argsort()[..., :listed]
    lists = edit(lists.where(lists < finished, -1))

    def program(q, kv, far, sink, lists):
        def describe(site):
            entry = site.gather(lists, [b, i, j % lists.shape[2]])
            recent = i + (near - queries) - (j - lists.shape[2])
            slot = where(j < lists.shape[2], where(entry < 0, -1, entry + near), recent)
            return {
                "score": where(slot < 0, -math.inf, site.product * 0.04),
                "lookup": Lookup(const(lists.shape[2] + window, torch.int64), b, slot, 2, True),
            }

        return attend(describe, q, kv, kv, far, far, sink=sink, **flags)

    def inputs(m):
        pools = (m.randn(2, 1, n, 512) for n in (near, near // ratio + 1))
        sink = m.randn(1, heads, 1, 1, mean=3)
        return m.randn(2, heads, queries, 512), *pools, sink, lists.to(m.device)

    compare(program, inputs, dtype, train)
    return lists


@pytest.mark.parametrize(
    ("queries", "near", "listed"),
    [(1, 141, 512), (20, 141, 512), (33, 33, 512), (2, 2200, 512), (2, 2200, 1024)],
)
def test_chosen_entries_take_the_sparse_operator(calls, sparse_package, queries, near, listed):
    lists = compare_shared(queries=queries, near=near, listed=listed)
    lists = torch.nn.functional.pad(lists, (0, listed - lists.shape[2]), value=-1)
    assert operators(calls) == SPARSE
    for call in calls[1::2]:
        assert (call.cmp_ratio, call.softmax_scale) == (4, pytest.approx(0.04))
        passed = call.cmp_sparse_indices[:, :, 0]
        assert torch.equal(passed.sort().values, lists.sort().values.int())


def test_a_950_divides_the_work_of_backward_too(on_a_950, calls, sparse_package):
    compare_shared(queries=2)
    assert calls[3].metadata is calls[2]


def test_all_finished_entries_need_no_list(calls, sparse_package):
    compare_shared(128)
    assert operators(calls) == SPARSE
    assert [(x.cmp_ratio, x.cmp_sparse_indices) for x in calls[1::2]] == [(128, None)] * 2


def test_without_that_operator_the_entries_become_a_mask(calls):
    lists = compare_shared(listed=6)
    assert operators(calls) == TRAINING_IN_16_BITS
    assert calls[0].atten_mask.shape == (2, 1, 20, 147 + len(lists.unique()))
    assert (calls[0].pse, calls[0].sink.shape) == (None, (2,))


@pytest.mark.parametrize(
    "options",
    [
        {"edit": lambda lists: lists[..., [0, 0, *range(2, lists.shape[2])]]},
        {"edit": lambda lists: lists.where(lists > 30, -1)},
        {"edit": lambda lists: lists + 3},
        {"listed": 6},
        {"heads": 1},
        {"heads": 3},
        {"window": 127},
        {"dtype": torch.float32},
        {"wants_true_maxima": True},
    ],
    ids=[
        "repeated",
        "short lists",
        "unfinished",
        "six entries",
        "one head",
        "three heads",
        "another window",
        "float32",
        "maxima",
    ],
)
def test_what_that_operator_does_not_promise_becomes_a_mask(calls, sparse_package, options):
    compare_shared(**options)
    assert set(operators(calls)) == {FORWARD, BACKWARD}
    assert calls[0].pse is None


def test_a_gradient_for_the_log_sum_takes_fusion_attention(calls, sparse_package):
    compare_shared(with_log_sum=True)
    assert operators(calls) == [*SPARSE_FORWARD, BACKWARD, BACKWARD, FORWARD]


def test_one_step_copies_only_the_chosen_keys(calls):
    compare_shared(queries=1, listed=6, train=False)
    [call] = calls
    assert (call.operator, call.key.numel()) == (INFERENCE, 2 * 134 * 512)


def test_a_device_graph_reads_no_places_in_either_pass(calls, sparse_package, capturing):
    compare_shared(queries=1)
    assert operators(calls) == TRAINING_IN_16_BITS
