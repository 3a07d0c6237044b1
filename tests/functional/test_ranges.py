"""A length or page that is out of range raises on a CPU, and asserts on another device."""

import subprocess
import sys

import pytest
import torch

from compile_attn import functional
from compile_attn.functional import MetaData
from tests.harness import DEVICE


def ints(*values):
    return torch.tensor(values, dtype=torch.int32)


@pytest.mark.parametrize("compiles", [False, True])
@pytest.mark.parametrize(
    ("wrong", "name"),
    [
        ({"cache_seqlens": ints(3, 8)}, "cache_seqlens"),
        ({"cache_seqlens": ints(3, 9), "k": None, "v": None}, "cache_seqlens"),
        ({"cache_seqlens": ints(3, 2**31 - 1)}, "cache_seqlens"),
        ({"cache_batch_idx": ints(0, 4)}, "cache_batch_idx"),
        ({"block_table": ints([0, 1], [2, 4]), "cache_seqlens": ints(3, 8)}, "block_table"),
        ({"block_table": ints([0, 1], [-1, 2]), "cache_seqlens": 9}, "block_table"),
        ({"cache_leftpad": ints(0, -1)}, "cache_leftpad"),
    ],
    ids=lambda x: x if isinstance(x, str) else "",
)
def test_a_cache_is_left_as_it_was(wrong, name, compiles):
    q, new, caches = torch.ones(2, 1, 2, 8), torch.ones(2, 1, 2, 8), torch.zeros(2, 4, 8, 2, 8)
    given = {"k": new, "v": new, "cache_seqlens": ints(3, 4)} | wrong
    options = {"backend": "aot_eager", "fullgraph": True, "disable": not compiles}
    with pytest.raises(RuntimeError, match=f"{name} is out of range"):
        torch.compile(functional.flash_attn_with_kvcache, **options)(
            q, *(caches := [x.clone() for x in caches]), **given
        )
    assert not any(x.any() for x in caches)


@pytest.mark.parametrize("wrong", [(0, 3, 8), (-1, 3, 7), (0, 5, 3), (0, 7, 0)], ids=str)
@pytest.mark.parametrize("name", ["cu_seqlens_q", "cu_seqlens_k"])
def test_boundaries(name, wrong):
    q, given = torch.ones(7, 2, 8), {"cu_seqlens_q": ints(0, 3, 7), "cu_seqlens_k": ints(0, 3, 7)}
    with pytest.raises(RuntimeError, match=f"{name} decreases, or is out of range"):
        functional.flash_attn_varlen_func(
            q, q, q, **given | {name: ints(*wrong)}, max_seqlen_q=7, max_seqlen_k=7
        )


@pytest.mark.parametrize(
    ("keys", "table", "name"), [(9, [2, 3], "cu_seqlens_k"), (5, [2, 4], "block_table")]
)
def test_packed_queries_on_pages(keys, table, name):
    q, pages = torch.ones(2, 2, 8), torch.ones(4, 4, 2, 8)
    given = ints(0, 1, 2), ints(0, 3, 3 + keys), 1, 8
    with pytest.raises(RuntimeError, match=f"{name} is out of range"):
        functional.flash_attn_varlen_func(q, pages, pages, *given, block_table=ints([0, 1], table))


def test_the_other_libraries():
    q, k = torch.ones(1, 1, 2, 8), torch.ones(1, 7, 2, 8)
    with pytest.raises(RuntimeError, match="cache_seqlens is out of range"):
        functional.attention_decode(q, k, k, MetaData(layout="bshd", cache_seqlens=ints(8)))
    with pytest.raises(RuntimeError, match="cu_seqlens decreases, or is out of range"):
        functional.attn_decoding_one_step(q, k, k, cu_seqlens=ints(0, 8))


@pytest.mark.skipif(DEVICE != "cuda", reason="needs a GPU")
def test_a_gpu_asserts():
    """In a process of its own, since that ends its use of the card."""
    script = """if True:
        import torch
        from compile_attn.functional import flash_attn_with_kvcache
        q, cache = torch.ones(1, 1, 2, 16).cuda(), torch.ones(1, 8, 2, 16).cuda()
        flash_attn_with_kvcache(q, cache, cache, q, q, cache_seqlens=torch.tensor([8]).cuda()).cpu()
    """
    ended = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)
    assert ended.returncode != 0
    assert "cache_seqlens is out of range" in ended.stdout + ended.stderr
