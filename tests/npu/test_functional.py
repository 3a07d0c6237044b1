"""The functions that imitate the vendor's come back to its operators on Ascend."""

import pytest
import torch

from compile_attn.functional import _site, flash_attn_func
from tests.functional import test_ascend as anywhere
from tests.harness import DEVICE


@pytest.fixture(autouse=True)
def on_ascend(monkeypatch):
    monkeypatch.setattr(_site, "BACKEND", "npu")


@pytest.mark.parametrize(
    ("case", "mode"), list(zip(anywhere.mask_cases(), [0, 4, 0, 2, 0, 3, 4, 0, 0, 6], strict=True))
)
def test_sparse_modes(calls, case, mode):
    anywhere.test_sparse_modes(*case)
    assert [x.sparse_mode for x in calls] == [mode] * 3


@pytest.mark.parametrize(("pse_type", "shape"), [(1, (2, 4, 1, 9)), (2, (4,)), (3, (2, 4))])
def test_pse_types(calls, pse_type, shape):
    anywhere.test_pse_types(pse_type, shape, learned=False)
    assert [(x.pse_type, x.pse.shape) for x in calls] == [(pse_type, shape)] * 3


def test_dropout(calls):
    anywhere.test_dropout_is_replayed_from_the_returned_seed()
    assert len({x.seed for x in calls}) == 1


def test_deterministic_gradients_are_not_left_to_the_vendor():
    x = torch.ones(1, 4, 2, 16, device=DEVICE, requires_grad=True)
    with pytest.warns(UserWarning, match="use_deterministic_algorithms"):
        flash_attn_func(x, x, x, deterministic=True)


def test_a_950_draws_its_own_dropout(on_a_950, calls):
    anywhere.test_dropout_is_replayed_from_the_returned_seed()
    assert "_npu_dropout_gen_mask" not in {x.operator for x in calls}
