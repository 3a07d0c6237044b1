"""Caches, pages and sparse MLA."""

import torch
from torch import Tensor

from tests.programs.case import INF, Maker, Tensors, case, grid, logits


@case("decode", lambda m: (*m.qkv(1, 300, b=3, h=4, hk=2, grad=False), m.ints([300, 1, 129])))
def one_step_static_cache(q: Tensor, k: Tensor, v: Tensor, lengths: Tensor) -> Tensors:
    """One query per row on a cache with per-row lengths; also returns the log-sum-exp."""
    k, v = k.repeat_interleave(2, 1), v.repeat_interleave(2, 1)
    s = logits(q, k)
    s = s.masked_fill(grid(s)[1] >= lengths[:, None, None, None], -INF)
    return s.softmax(-1) @ v, s.float().logsumexp(-1)


@case(
    "decode",
    lambda m: (
        *m.qkv(5, 190, b=3, order="blhd", grad=False),
        m.ints([190, 5, 77], torch.int32),
        m.randn(3, 1, 1, mean=0.1, std=0.02, grad=False),
    ),
)
def few_steps_all_options(
    q: Tensor, k: Tensor, v: Tensor, lengths: Tensor, slopes: Tensor
) -> Tensor:
    """Five queries ending at each row's length, with softcap, ALiBi and a causal window."""
    s = 4.0 * torch.tanh(torch.einsum("bihd,bjhd->bhij", q, k) * 0.3 / 4.0)
    i, j = grid(s)
    back = i + lengths[:, None, None, None] - q.shape[1] - j
    s = (s - slopes * back.abs()).masked_fill((back < 0) | (back > 50), -INF)
    return torch.einsum("bhij,bjhd->bihd", s.softmax(-1), v)


@case(
    "decode",
    lambda m: (*m.qkv(3, grad=False), *m.many(2, 2, 3, 100, 32, grad=False), m.ints([62, 63, 64])),
)
def append_index_copy(
    q: Tensor, k: Tensor, v: Tensor, k_cache: Tensor, v_cache: Tensor, position: Tensor
) -> Tensor:
    """New keys and values are written to the cache in place and then attended to."""
    k_cache.index_copy_(2, position, k)
    v_cache.index_copy_(2, position, v)
    s = logits(q, k_cache)
    return s.masked_fill(grid(s)[1] > position[:, None], -INF).softmax(-1) @ v_cache


@case("decode", lambda m: (*m.qkv(1, grad=False), *m.many(2, 2, 3, 64, 32, grad=False)))
def append_concatenate(q: Tensor, k: Tensor, v: Tensor, past_k: Tensor, past_v: Tensor) -> Tensors:
    """A growing cache that is returned along with the output."""
    k, v = torch.cat([past_k, k], 2), torch.cat([past_v, v], 2)
    return logits(q, k).softmax(-1) @ v, k, v


@case(
    "decode",
    lambda m: (
        *m.qkv(1, b=3, order="bhd", grad=False),
        *m.many(2, 5, 90, 3, 32, grad=False),
        m.ints([4, 0, 2], torch.int32),
        m.ints([89, 0, 40], torch.int32),
    ),
)
def cache_batch_idx(
    q: Tensor, k: Tensor, v: Tensor, k_cache: Tensor, v_cache: Tensor, slot: Tensor, used: Tensor
) -> Tensor:
    """Each request appends to, and reads from, its own slot of a larger cache."""
    k_cache[slot, used], v_cache[slot, used] = k, v
    s = torch.einsum("bhd,bjhd->bhj", q, k_cache[slot]) * 0.3
    s = s.masked_fill(grid(s)[1] > used[:, None, None], -INF)
    return torch.einsum("bhj,bjhd->bhd", s.softmax(-1), v_cache[slot])


@case(
    "decode",
    lambda m: (
        m.randn(3, 4, 1, 32, grad=False),
        *m.many(2, 11, 24, 2, 32, grad=False),
        m.ints([[7, 2, 9, 0], [7, 5, -1, -1], [3, -1, -1, -1]], torch.int32),
        m.ints([96, 25, 7], torch.int32),
    ),
)
def paged_block_table(
    q: Tensor, k_pages: Tensor, v_pages: Tensor, table: Tensor, lengths: Tensor
) -> Tensor:
    """Pages of 24 tokens. Two rows share a page, and unused entries hold -1."""
    k, v = (
        x[table].flatten(1, 2).transpose(1, 2).repeat_interleave(2, 1) for x in (k_pages, v_pages)
    )
    s = logits(q, k)
    return s.masked_fill(grid(s)[1] >= lengths[:, None, None, None], -INF).softmax(-1) @ v


@case(
    "decode",
    lambda m: (
        m.randn(27, 3, 32, grad=False),
        *m.many(2, 9, 16, 3, 32, grad=False),
        m.ints([[8, 1, 4], [0, 6, 6], [5, 3, 2]], torch.int32),
        m.ints([0, 1, 21, 27], torch.int32),
        m.ints([48, 20, 39], torch.int32),
    ),
)
def paged_varlen_prefill(
    q: Tensor, k_pages: Tensor, v_pages: Tensor, table: Tensor, cu_q: Tensor, lengths: Tensor
) -> Tensor:
    """Packed [T, H, D] queries, prefill mixed with decode, causal on a paged cache."""
    token = torch.arange(q.shape[0], device=q.device)
    seq = (token[:, None] >= cu_q[1:]).sum(-1)
    k, v = (x[table[seq]].flatten(1, 2) for x in (k_pages, v_pages))
    s = torch.einsum("thd,tjhd->thj", q, k) * 0.3
    last = lengths[seq] - (cu_q[seq + 1] - token)
    s = s.masked_fill(grid(s)[1] > last[:, None, None], -INF)
    return torch.einsum("thj,tjhd->thd", s.softmax(-1), v)


def _rotary_inputs(m: Maker) -> Tensors:
    angle = torch.arange(80.0)[:, None] * 100.0 ** (-torch.arange(8) / 8)
    cos, sin = (x.half().bfloat16().to(m.device, m.dtype) for x in (angle.cos(), angle.sin()))
    return *m.qkv(1, 80, grad=False), m.randn(2, 3, 1, 32, grad=False), cos, sin, m.ints([79, 33])


@case("decode", _rotary_inputs)
def rotary_interleaved(
    q: Tensor, k_cache: Tensor, v: Tensor, k: Tensor, cos: Tensor, sin: Tensor, used: Tensor
) -> Tensor:
    """Neighbouring pairs of the first 16 features are rotated before the key is appended."""
    c, n = cos[used][:, None, None], sin[used][:, None, None]

    def rotate(x: Tensor) -> Tensor:
        a, b = x[..., 0:16:2], x[..., 1:16:2]
        pairs = torch.stack([a * c - b * n, a * n + b * c], -1)
        return torch.cat([pairs.flatten(-2), x[..., 16:]], -1)

    k_cache[torch.arange(q.shape[0], device=q.device), :, used] = rotate(k)[:, :, 0]
    s = logits(rotate(q), k_cache)
    return s.masked_fill(grid(s)[1] > used[:, None, None, None], -INF).softmax(-1) @ v


def _gated_decode_inputs(m: Maker) -> Tensors:
    qkv = m.qkv(3, 281, b=1, h=4, hk=2, dv=48, order="blhd", grad=False)
    log_decay = -m.randn(1, 281, 4, std=0.2, grad=False).abs()
    return *qkv, log_decay, m.ints([0, 150, 151, 281])


@case("decode", _gated_decode_inputs)
def varlen_gated_one_step(q: Tensor, k: Tensor, v: Tensor, g: Tensor, cu: Tensor) -> Tensor:
    """One query for each packed sequence, with grouped heads and decay since each key."""
    k, v = k[0].repeat_interleave(2, 1), v[0].repeat_interleave(2, 1)
    total = g[0].float().cumsum(0).T
    s = torch.einsum("nhd,thd->hnt", q[0], k) * 0.3
    s = s + (total[:, cu[1:] - 1, None] - total[:, None, :])
    t = grid(s)[1]
    s = s.masked_fill((t < cu[:-1, None]) | (t >= cu[1:, None]), -INF)
    return torch.einsum("hnt,thd->nhd", s.softmax(-1).to(v.dtype), v)[None]


@case("decode", _gated_decode_inputs)
def varlen_scaled_gate_mul_sum(q: Tensor, k: Tensor, v: Tensor, g: Tensor, cu: Tensor) -> Tensor:
    """The scale covers the gate too, and both products are written as multiply and sum."""
    k, v = k.repeat_interleave(2, 2), v.repeat_interleave(2, 2)
    total = g.float().cumsum(1)
    s = ((q[0, :, None] * k).sum(-1) + (total[0, cu[1:] - 1, None] - total)) * 0.3
    t = torch.arange(k.shape[1], device=k.device)
    inside = (t >= cu[:-1, None]) & (t < cu[1:, None])
    p = s.masked_fill(~inside[..., None], -INF).softmax(1)
    return (p[..., None] * v).sum(1).to(v.dtype)[None]


@case(
    "decode",
    lambda m: (
        *m.qkv(1, 700, b=3, grad=False),
        m.randn(3, 1, 1, mean=5.0, grad=False),
        m.ints([700, 0, 20]),
    ),
)
def sink_softcap_long_cache(q: Tensor, k: Tensor, v: Tensor, sink: Tensor, used: Tensor) -> Tensor:
    """However the keys are split, the sink counts once and is neither scaled nor capped. The
    first row sees only the end of the cache, and the second sees nothing."""
    s = 3.0 * torch.tanh(logits(q, k) / 3.0)
    back = used[:, None, None, None] - 1 - grid(s)[1]
    s = s.masked_fill((back < 0) | (back >= 128), -INF)
    return torch.cat([s, sink.expand(*s.shape[:-1], 1)], -1).softmax(-1)[..., :-1] @ v


def _shared_kv_inputs(m: Maker) -> Tensors:
    q, kv, compressed = m.randn(150, 2, 4, 32), m.randn(150, 2, 32), m.randn(37, 2, 32)
    return q, kv, compressed, m.randn(4, dtype=torch.float32), m.picks(2, 150, 4, 6)


@case("decode", _shared_kv_inputs)
def shared_kv_topk_gather(q: Tensor, kv: Tensor, cmp: Tensor, sink: Tensor, top: Tensor) -> Tensor:
    """DeepSeek-V4 style, sequence first, K is V: each query gathers its 128-token window and
    its chosen compressed entries (-1 = none), and a sink joins the softmax."""
    n, b = q.shape[:2]
    back = torch.arange(n, device=q.device)[:, None] - torch.arange(128, device=q.device)
    index = torch.cat([back.expand(b, -1, -1), torch.where(top < 0, -1, top + n)], -1)
    pool = torch.cat([kv, cmp]).transpose(0, 1)
    chosen = pool[torch.arange(b, device=q.device)[:, None, None], index.clamp(min=0)]
    s = torch.einsum("ibhd,bijd->bihj", q, chosen).float() * 0.3
    s = s.masked_fill(index[:, :, None] < 0, -INF)
    p = torch.cat([s, sink[:, None].expand(b, n, -1, 1)], -1).softmax(-1)[..., :-1]
    return torch.einsum("bihj,bijd->ibhd", p.to(q.dtype), chosen)


@case("decode", _shared_kv_inputs)
def shared_kv_topk_scatter(q: Tensor, kv: Tensor, cmp: Tensor, sink: Tensor, top: Tensor) -> Tensor:
    """The same result as shared_kv_topk_gather, from a dense mask built by scatter."""
    n, b, c = q.shape[0], q.shape[1], cmp.shape[0]
    window = torch.ones(n, n, dtype=torch.bool, device=q.device).tril().triu(-127)
    slots = torch.where(top < 0, c, top).long()
    picked = window.new_zeros(b, n, c + 1).scatter(-1, slots, True)[..., :c]
    keep = torch.cat([window.expand(b, n, n), picked], -1)[:, None]
    pool = torch.cat([kv, cmp]).transpose(0, 1)[:, None]
    s = ((q.permute(1, 2, 0, 3) @ pool.mT).float() * 0.3).masked_fill(~keep, -INF)
    p = torch.cat([s, sink[:, None, None].expand(b, -1, n, 1)], -1).softmax(-1)[..., :-1]
    return (p.to(q.dtype) @ pool).permute(2, 0, 1, 3)


@case(
    "decode",
    lambda m: (m.randn(1, 4, 270, 32), m.randn(1, 270, 32), m.randn(1, 2, 32), m.randn(4)),
)
def shared_kv_all_compressed(q: Tensor, kv: Tensor, cmp: Tensor, sink: Tensor) -> Tensor:
    """Ratio 128, no top-k: window, finished blocks and sink are scored apart and then joined."""
    near, far = logits(q, kv[:, None]), logits(q, cmp[:, None])
    (i, j), block = grid(near), grid(far)[1]
    near = near.masked_fill((j > i) | (j < i - 127), -INF)
    far = far.masked_fill(block >= (i + 1) // 128, -INF)
    p = torch.cat([near, far, sink[:, None, None].expand(*q.shape[:-1], 1)], -1).softmax(-1)
    return p[..., :-1] @ torch.cat([kv, cmp], 1)[:, None]
