"""Stands in for the package `cann_ops_transformer.ops`, which only CANN brings.

It keeps to what the vendor's pages allow on every card and in every release, in both passes. Unlike
in emulator.py, the signatures here are from those pages, and are not the real ones.
"""

import math
from types import SimpleNamespace

import torch

from tests.npu.emulator import HALVES, demand, is_950, record

SHARED = {
    "cmp_residual_kv": None,
    "cmp_ratio": 1,
    "ori_mask_mode": 0,
    "cmp_mask_mode": 0,
    "ori_win_left": -1,
    "ori_win_right": -1,
    "layout_q": "BSND",
    "layout_kv": "BSND",
}
SIZES = ("batch_size", "max_seqlen_q", "max_seqlen_ori_kv", "max_seqlen_cmp_kv", "cmp_topk")
TENSORS = dict.fromkeys(("ori_kv", "cmp_kv", "cmp_sparse_indices", "sinks", "metadata"))


def bound(operator, defaults, given):
    demand(given.keys() <= defaults.keys(), "only arguments that are emulated")
    record(call := SimpleNamespace(operator=operator, **defaults | given))
    return call


def sparse_flash_mla_metadata(num_heads_q, num_heads_kv, head_dim, **given):
    """The real one is a tensor that divides the work. This one remembers what it was made for."""
    call = bound("sparse_flash_mla_metadata", SHARED | dict.fromkeys(SIZES, 0), given)
    call.heads = num_heads_q, num_heads_kv, head_dim
    return call


def sparse_flash_mla_grad_metadata(num_heads_q, num_heads_kv, head_dim, **given):
    call = bound("sparse_flash_mla_grad_metadata", SHARED | dict.fromkeys(SIZES, 0), given)
    call.heads = num_heads_q, num_heads_kv, head_dim
    return call if is_950() else None


def sparse_flash_mla(q, **given):
    own = {
        "softmax_scale": 1.0,
        "return_softmax_lse": False,
        "ori_mask_mode": 4,
        "cmp_mask_mode": 3,
    }
    call = bound("sparse_flash_mla", SHARED | TENSORS | own, given)
    scores, kv = scores_and_keys(q, call)
    log_sum = scores.logsumexp(-1).logaddexp(call.sinks)
    out = (scores - log_sum[..., None]).exp() @ kv[:, None]
    return out.to(q.dtype), log_sum[:, None] if call.return_softmax_lse else torch.zeros(())


def sparse_flash_mla_grad(q, dout, attn_out, softmax_lse, **given):
    call = bound("sparse_flash_mla_grad", SHARED | TENSORS | {"softmax_scale": 512**-0.5}, given)
    scores, kv = scores_and_keys(q, call)
    demand(all((x.shape, x.dtype) == (q.shape, q.dtype) for x in (dout, attn_out)), "dout like q")
    wanted = (len(q), 1, *q.shape[1:3]), torch.float32
    demand((softmax_lse.shape, softmax_lse.dtype) == wanted, "a float32 lse [B, N2, S1, G]")
    weights, dout = (scores - softmax_lse[:, 0, ..., None]).exp(), dout.float()
    delta = (dout * attn_out).sum(-1, keepdim=True)
    d_scores = weights * (dout @ kv[:, None].mT - delta) * call.softmax_scale
    d_kv = sum(torch.einsum("bsnj,bsnd->bjd", *x) for x in [(d_scores, q.float()), (weights, dout)])
    parts = d_kv[:, :, None].split([call.ori_kv.shape[1], call.cmp_kv.shape[1]], 1)
    unused = torch.tensor(math.nan)
    return *(x.to(q.dtype) for x in (d_scores @ kv[:, None], *parts)), unused, None, unused


def scores_and_keys(q, call):
    """[B, S1, N1, S2 + S3] and [B, S2 + S3, D]."""
    check(q, call)
    queries, keys, entries = q.shape[1], call.ori_kv.shape[1], call.cmp_kv.shape[1]
    position = torch.arange(keys - queries, keys)[:, None]
    back = position - torch.arange(keys)
    in_window = ((back >= 0) & (back <= 127)).expand(len(q), -1, -1)
    finished = (position + 1) // call.cmp_ratio
    chosen = (torch.arange(entries) < finished).expand(len(q), -1, -1)
    if call.cmp_sparse_indices is not None:
        listed = call.cmp_sparse_indices[:, :, 0]
        is_read = torch.arange(listed.shape[2]) < finished
        is_valid = torch.where(is_read, (listed >= 0) & (listed < finished), listed == -1)
        demand(is_valid.all(), "lists that are as long as they can be, and then -1")
        counts = (listed[..., None] == torch.arange(entries)).sum(2)
        demand(counts.max() <= 1, "no entry twice (nothing is promised for that)")
        chosen = counts == 1
    kv = torch.cat([call.ori_kv, call.cmp_kv], 1)[:, :, 0].float()
    scores = q.float() @ kv[:, None].mT * call.softmax_scale
    return scores.masked_fill(~torch.cat([in_window, chosen], 2)[:, :, None], -math.inf), kv


def check(q, call):
    near, far, listed, made = call.ori_kv, call.cmp_kv, call.cmp_sparse_indices, call.metadata
    demand(near is not None and far is not None and call.sinks is not None, "both pools, and sinks")
    demand(call.layout_q == call.layout_kv == "BSND", "BSND (no other layout is emulated)")
    demand(q.dtype == near.dtype == far.dtype in HALVES, "operands of one 16-bit type")
    batch, queries, heads, head_dim = q.shape
    demand(
        head_dim == 512 and heads in (2, 4, 8, 16, 32, 64, 128), "D = 512, and N = 2, 4, ... 128"
    )
    demand(all(x.shape[::2] == (batch, 1) and x.numel() for x in (near, far)), "one head of keys")
    demand((call.sinks.dtype, call.sinks.shape) == (torch.float32, (heads,)), "float32 sinks [N]")
    window = call.ori_mask_mode, call.ori_win_left, call.ori_win_right, call.cmp_mask_mode
    demand(window == (4, 127, 0, 3), "a band of 127 and 0, and causal entries")
    demand(call.cmp_ratio == (128 if listed is None else 4), "ratio 4 with lists, else 128")
    residual = call.cmp_residual_kv
    demand((residual.dtype, residual.shape) == (torch.int32, (batch,)), "int32 residuals [B]")
    demand(far.shape[1] == near.shape[1] // call.cmp_ratio, "as many entries as the keys make")
    demand((residual == near.shape[1] % call.cmp_ratio).all(), "residuals that complete the length")
    most = 0 if listed is None else listed.shape[-1]
    if listed is not None:
        wanted = torch.int32, (batch, queries, 1, most)
        demand((listed.dtype, listed.shape) == wanted, "lists [B, S, 1, K]")
        demand(most in (512, 1024), "K = 512 or 1024")
    if call.operator == "sparse_flash_mla_grad" and not is_950():
        return demand(made is None, "no metadata for the gradient before the 950")
    demand(made is not None and made.operator == f"{call.operator}_metadata", "its own metadata")
    sizes = batch, queries, near.shape[1], far.shape[1], most
    agrees = all(getattr(made, x) is getattr(call, x) for x in SHARED)
    agrees &= tuple(getattr(made, x) for x in SIZES) == sizes and made.heads == (heads, 1, head_dim)
    demand(agrees, "metadata that was made with the same arguments")
