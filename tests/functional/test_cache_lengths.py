"""The kernel that checks a cache's lengths gives what PyTorch's operators give."""

from unittest import mock

import pytest
import torch

from compile_attn import lowerings
from compile_attn.functional import _cache
from tests.harness import DEVICE

pytestmark = pytest.mark.skipif(DEVICE != "cuda", reason="needs a GPU")


@pytest.mark.parametrize(("new", "left", "pad"), [(0, -1, None), (2, 5, None), (1, -1, 9)])
def test_with_padding_and_pages_that_are_not_in_use(monkeypatch, new, left, pad):
    monkeypatch.setattr(lowerings, "_unbuildable", set())
    lengths = torch.tensor([30, -1, 17, 0, 1100], device=DEVICE, dtype=torch.int32)
    table = torch.randint(7, (300, 5), device=DEVICE, dtype=torch.int32).T
    table[0, 9:], table[1], table[2] = 99, 99, -1
    if left >= 0 or pad:
        table[0, :2] = -1
    pool, q = torch.empty(7, 4, 1, 8, device=DEVICE), torch.empty(5, 2, 1, 8, device=DEVICE)
    leftpad = pad and torch.full((5, 1), pad, device=DEVICE)
    args = (lengths, q, _cache.Cache(pool, pool, table), new, left, leftpad)
    got = _cache.checked_lengths(*args)
    with mock.patch.object(lowerings, "check_cache_lengths", return_value=False):
        wanted = _cache.checked_lengths(*args)
    assert got.tolist() == wanted.clamp(min=-new).tolist()
    assert not lowerings._unbuildable
