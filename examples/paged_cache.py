"""A paged cache in plain PyTorch. Once compiled, a step writes and reads the pages in place."""

from __future__ import annotations

import torch
from torch import Tensor

import compile_attn

PAGES, PAGE, HEADS, KEY_HEADS, HEAD_DIM = 64, 16, 8, 2, 64


def step(q: Tensor, new: Tensor, pages: Tensor, table: Tensor, used: Tensor) -> Tensor:
    """One token for each request. `table` lists a request's pages, and `used` counts its keys."""
    page = table.gather(1, used[:, None] // PAGE)[:, 0]
    pages[page, used % PAGE] = new
    k, v = pages[table].flatten(1, 2).repeat_interleave(HEADS // KEY_HEADS, 3).unbind(2)
    scores = torch.einsum("bhd,bjhd->bhj", q, k) * HEAD_DIM**-0.5
    j = torch.arange(k.shape[1], device=q.device)
    scores = scores.masked_fill(j > used[:, None, None], -torch.inf)
    return torch.einsum("bhj,bjhd->bhd", scores.softmax(-1), v)


def main() -> None:
    with torch.device("cuda" if torch.cuda.is_available() else "cpu"):
        pages = torch.randn(PAGES, PAGE, 2, KEY_HEADS, HEAD_DIM)  # A key, and then its value.
        table, used = torch.randperm(PAGES).view(4, -1), torch.tensor([3, 200, 47, 95])
        tokens = [
            (torch.randn(4, HEADS, HEAD_DIM), torch.randn(4, *pages.shape[2:])) for _ in range(8)
        ]

    compile_attn.enable(strict=True)
    compiled, eager_pages = torch.compile(step), pages.clone()
    for q, new in tokens:
        out = compiled(q, new, pages, table, used)
        torch.testing.assert_close(out, step(q, new, eager_pages, table, used))
        used += 1
    assert torch.equal(pages, eager_pages)
    print(f"{len(tokens)} steps, and the cache after them, agree with eager.")
    [site] = compile_attn.explain(step)(*tokens[0], pages, table, used).sites
    print(f"The fused call has: {site.features}")


if __name__ == "__main__":
    main()
