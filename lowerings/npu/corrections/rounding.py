"""Fusion attention's backward pass, with the error of `delta` taken out of the queries' gradient.

The vendor computes `delta` from the 16-bit result. All keys of a row share its error, so dQ is off
by that error times the row's mean key, which is large where the keys have a common part. Both
factors can be had from the vendor, for any mask and under dropout:

- The error is what a row of the scores' gradient sums to, less what it should sum to. The keys
  get one more feature, a one, and its place in dQ then holds that sum.
- The mean key is the result of a forward call that takes the keys for values.
"""

from __future__ import annotations

import torch
from torch import Tensor

from compile_attn.lowerings.npu import limits
from compile_attn.lowerings.npu.arguments.layouts import cheapest
from compile_attn.lowerings.npu.operators import fusion
from compile_attn.lowerings.npu.request import Request
from compile_attn.lowerings.npu.rows import Given, Rows

_ALIGNMENT = 16  # Of the head_dim, in the card's matrix units.
_SAME_LOG_SUM = 1e-4  # Below the rounding of float16, and above that of float32.


def backward(request: Request, given: Given) -> tuple[Tensor, Tensor, Tensor]:
    q, k = request.call.q, request.call.k
    head_dim = q.shape[3]
    padded_dim = (head_dim // _ALIGNMENT + 1) * _ALIGNMENT
    if given.rows.out.element_size() > 2 or padded_dim > limits.largest_head_dim():
        return fusion.backward(request, given)

    padded_q, padded_k = _padded(q, padded_dim), _padded(k, padded_dim)
    padded_k[..., head_dim] = 1
    padded = request.with_operands(q=padded_q, k=padded_k)
    d_q, d_k, d_v = fusion.backward(padded, given)
    error = _exact_sums(request, given) - d_q[..., head_dim, None]
    mean_keys = fusion.forward(padded.with_operands(q=q, k=k, v=k).without_dropout())
    correction = torch.where(_are_same_rows(mean_keys, given.rows), error * mean_keys.out, 0)
    correction.nan_to_num_(0, 0, 0)  # A sum may overflow in float16 where dQ does not.
    return d_q[..., :head_dim] + correction, d_k[..., :head_dim], d_v


def _padded(x: Tensor, head_dim: int) -> Tensor:
    """`x` with zeros after its features, in the layout that it has."""
    order = cheapest([x]).order
    x = torch.nn.functional.pad(x.permute(order), (0, head_dim - x.shape[3]))
    return x.permute([order.index(n) for n in range(4)])


def _exact_sums(request: Request, given: Given) -> Tensor:
    """What each row of the products' gradient sums to: zero, but for a sink and `d_log_sum`."""
    (out, row_max, row_sum), sink = given.rows, request.call.sink
    sums = torch.zeros_like(row_sum) if given.d_log_sum is None else given.d_log_sum
    if sink is not None:
        delta = (given.d_out.float() * out).sum(-1, keepdim=True)
        sums = sums + (sink - row_max).exp() / row_sum * (delta - sums)
    return request.row_scaled(sums * request.scale)


def _are_same_rows(own: Rows, given: Rows) -> Tensor:
    """Where two calls have the same log-sum-exp.

    They do not in rows that are left out, or whose statistics cover more keys than the call.
    """
    difference = own.row_max - given.row_max + (own.row_sum / given.row_sum).log()
    return difference.abs() < _SAME_LOG_SUM
