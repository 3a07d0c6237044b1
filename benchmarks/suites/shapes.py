"""One site at the sizes of released models, beside the fastest peer."""

from __future__ import annotations

from functools import partial

import torch
import torch.nn.functional as F
from torch import Tensor

from suites.parts import (
    attend,
    blocks,
    causal_program,
    cudnn,
    fa4,
    first_keys,
    flex,
    hide,
    qkv,
    randn,
    scores,
    sdpa,
    unmasked_program,
)
from suites.problem import (
    DEVICE,
    DTYPE,
    Problem,
    kernel_problem,
    workload,
)


@workload("shapes", "vit_197", shape=(256, 12, 12, 197, 64))
@workload("shapes", "siglip_d72", shape=(32, 16, 16, 729, 72))
@workload("shapes", "whisper_1500", shape=(16, 20, 20, 1500, 64))
@workload("shapes", "causal_d96", shape=(2, 32, 32, 4096, 96), causal=True)
@workload("shapes", "causal_d256", shape=(4, 8, 4, 4096, 256), causal=True)
@workload("shapes", "causal_512", shape=(32, 32, 8, 512, 128), causal=True)
@workload("shapes", "latent_192_128", shape=(2, 16, 16, 4096, 192), causal=True, head_dim_v=128)
@workload(
    "shapes", "causal_float16", shape=(4, 16, 16, 4096, 128), causal=True, dtype=torch.float16
)
@workload("shapes", "causal_float32", shape=(4, 12, 12, 2048, 64), causal=True, dtype=torch.float32)
def library_shape(
    shape: tuple[int, ...], causal: bool = False, head_dim_v: int = 0, dtype: torch.dtype = DTYPE
) -> Problem:
    b, h, hk, n, d = shape
    inputs = (
        randn(b, h, n, d, dtype=dtype),
        randn(b, hk, n, d, dtype=dtype),
        randn(b, hk, n, head_dim_v or d, dtype=dtype),
    )
    peers = dict(sdpa=partial(sdpa, is_causal=causal)) | (
        {}
        if dtype == torch.float32
        else dict(cudnn=partial(cudnn, causal=causal), fa4=partial(fa4, causal=causal))
    )
    problem = kernel_problem(causal_program if causal else unmasked_program, inputs, **peers)
    problem.flops = 2 * b * h * n * n * (d + (head_dim_v or d)) / (2 if causal else 1)
    return problem


@workload("shapes")
def causal_dropout() -> Problem:
    def program(q: Tensor, k: Tensor, v: Tensor) -> Tensor:
        s, i, j = scores(q, k)
        return F.dropout(hide(s, j <= i).softmax(-1), 0.1) @ v

    problem = kernel_problem(
        program, qkv(32, 12, 12, 1024, 64), sdpa=partial(sdpa, is_causal=True, dropout_p=0.1)
    )
    problem.tolerance = 0.8  # Each has its own random stream.
    return problem


@workload("shapes", "padded_128", shape=(512, 12, 128, 128, 64))
@workload("shapes", "cross_77_keys", shape=(16, 10, 4096, 77, 64))
@workload("shapes", "image_and_text", shape=(1, 24, 4429, 4429, 128))
def padded_keys(shape: tuple[int, ...]) -> Problem:
    def program(q: Tensor, k: Tensor, v: Tensor, valid: Tensor) -> Tensor:
        return attend(hide(scores(q, k)[0], valid[:, None, None]), v)

    b, h, nq, nk, d = shape
    valid = first_keys(b, nk, 0.3) if b > 1 else (torch.arange(nk, device=DEVICE) < nk - 150)[None]
    inputs = (randn(b, h, nq, d), randn(b, h, nk, d), randn(b, h, nk, d), valid)
    return kernel_problem(
        program, inputs, sdpa=lambda q, k, v, valid: sdpa(q, k, v, valid[:, None, None])
    )


@workload("shapes")
def dense_mask_odd_length() -> Problem:
    """As transformers passes it to a layer that is compiled alone. Its rows are not aligned."""

    def program(q: Tensor, k: Tensor, v: Tensor, keep: Tensor) -> Tensor:
        return sdpa(q, k, v, keep)

    n, valid = 3001, first_keys(4, 3001, 0.5)
    keep = torch.ones(n, n, dtype=torch.bool, device=DEVICE).tril() & valid[:, None, None]
    mask = blocks(lambda b, h, i, j: keep[b, 0, i, j], 4, n, n)
    return kernel_problem(
        program,
        (*qkv(4, 16, 16, n, 128), keep),
        sdpa=program,
        flex=lambda q, k, v, keep: flex(q, k, v, mask),
    )


@workload("shapes")
def image_windows() -> Problem:
    """Swin: 7 x 7 windows, a learned table, and a mask for each window."""

    def biases(table: Tensor, index: Tensor, shift: Tensor) -> Tensor:
        return table[index].permute(2, 0, 1) + shift[:, None]

    def program(q: Tensor, k: Tensor, v: Tensor, *rest: Tensor) -> Tensor:
        return attend((scores(q, k)[0].unflatten(0, (-1, 16)) + biases(*rest)).flatten(0, 1), v)

    def peer(q: Tensor, k: Tensor, v: Tensor, *rest: Tensor) -> Tensor:
        return sdpa(q, k, v, biases(*rest).repeat(128, 1, 1, 1))

    cell = torch.cartesian_prod(*[torch.arange(7, device=DEVICE)] * 2)
    apart = cell[:, None] - cell + 6
    shift = torch.where(torch.rand(16, 49, 49, device=DEVICE) < 0.1, -100.0, 0.0).to(DTYPE)
    inputs = (
        *qkv(128 * 16, 6, 6, 49, 32),
        randn(169, 6),
        apart[..., 0] * 13 + apart[..., 1],
        shift,
    )
    problem = kernel_problem(program, inputs, stock=program, sdpa=peer)
    problem.tolerance = 0.1
    return problem


@workload("shapes")
def triangle() -> Problem:
    """AlphaFold: each row of the pair matrix attends along itself, under one bias for all rows."""

    def program(q: Tensor, k: Tensor, v: Tensor, bias: Tensor, valid: Tensor) -> Tensor:
        return attend(scores(q, k)[0] + 1e9 * (valid[:, None, None] - 1) + bias, v)

    def peer(q: Tensor, k: Tensor, v: Tensor, bias: Tensor, valid: Tensor) -> Tensor:
        return sdpa(q, k, v, 1e9 * (valid[:, None, None] - 1) + bias)

    valid = (torch.arange(512, device=DEVICE) < 470).to(DTYPE).expand(512, 512).contiguous()
    return kernel_problem(
        program, (*qkv(512, 4, 4, 512, 32), randn(4, 512, 512), valid), stock=program, sdpa=peer
    )


@workload("shapes")
def relative_shift() -> Problem:
    """Conformer and Transformer-XL: a second product over distances, skewed into place."""

    def program(q: Tensor, k: Tensor, v: Tensor, places: Tensor, valid: Tensor) -> Tensor:
        b, h, n, d = q.shape
        by_distance = (
            F.pad(q @ places.mT, (1, 0))
            .view(b, h, 2 * n, n)[:, :, 1:]
            .view(b, h, n, 2 * n - 1)[..., :n]
        )
        return attend(hide((q @ k.mT + by_distance) * d**-0.5, valid[:, None, None]), v)

    return kernel_problem(
        program,
        (*qkv(32, 8, 8, 750, 64), randn(8, 1499, 64), first_keys(32, 750, 0.6)),
        stock=program,
    )


@workload("shapes", "neighbours_2d", grid=(1, 128, 128), reach=(0, 8, 8), shape=(2, 16, 64))
@workload("shapes", "neighbours_video", grid=(16, 32, 48), reach=(2, 8, 8), shape=(1, 12, 128))
def neighbours(grid: tuple[int, ...], reach: tuple[int, ...], shape: tuple[int, ...]) -> Problem:
    (t, y, x), (b, h, d) = grid, shape

    def near(i: Tensor, j: Tensor) -> Tensor:
        apart = (i // (y * x) - j // (y * x), i // x % y - j // x % y, i % x - j % x)
        return (
            (apart[0].abs() <= reach[0])
            & (apart[1].abs() <= reach[1])
            & (apart[2].abs() <= reach[2])
        )

    def program(q: Tensor, k: Tensor, v: Tensor) -> Tensor:
        s, i, j = scores(q, k)
        return attend(hide(s, near(i, j)), v)

    mask = torch.compile(blocks)(lambda b, h, i, j: near(i, j), None, t * y * x, t * y * x)
    return kernel_problem(
        program, qkv(b, h, h, t * y * x, d), flex=lambda q, k, v: flex(q, k, v, mask)
    )


@workload("shapes", "short_documents", n=16384, mean=200)
@workload("shapes", "documents_128k", n=131072, mean=2000)
def packed_documents(n: int, mean: int) -> Problem:
    def program(q: Tensor, k: Tensor, v: Tensor, ids: Tensor) -> Tensor:
        s, i, j = scores(q, k)
        return attend(hide(s, (j <= i) & (ids[:, None] == ids)), v)

    def varlen(q: Tensor, k: Tensor, v: Tensor, ids: Tensor) -> Tensor:
        from torch.nn.attention.varlen import varlen_attn

        packed = (x[0].transpose(0, 1) for x in (q, k, v))
        return varlen_attn(
            *packed, starts, starts, longest, longest, window_size=(-1, 0)
        ).transpose(0, 1)[None]

    ids = (torch.rand(n, device=DEVICE) < 1 / mean).cumsum(-1)
    lengths = ids.unique(return_counts=True)[1]
    starts, longest = F.pad(lengths.cumsum(0), (1, 0)).int(), int(lengths.max())
    mask = torch.compile(blocks)(lambda b, h, i, j: (j <= i) & (ids[i] == ids[j]), None, n, n)
    h = 16 if n < 10**5 else 4
    peers = dict(
        flex=lambda q, k, v, ids: flex(q, k, v, mask),
        varlen=varlen,
        fa4=lambda q, k, v, ids: fa4(q, k, v, starts, longest, causal=True),
    )
    return kernel_problem(program, (*qkv(1, h, h, n, 128), ids), **peers)


@workload("shapes")
def narrow_window_64k() -> Problem:
    def program(q: Tensor, k: Tensor, v: Tensor) -> Tensor:
        s, i, j = scores(q, k)
        return attend(hide(s, (j <= i) & (i - j < 128)), v)

    mask = torch.compile(blocks)(lambda b, h, i, j: (j <= i) & (i - j < 128), None, 65536, 65536)
    peers = dict(
        flex=lambda q, k, v: flex(q, k, v, mask),
        fa4=partial(fa4, causal=True, window_size=(127, 0)),
    )
    return kernel_problem(program, qkv(1, 16, 2, 65536, 64), **peers)
