"""Chooses the operator for a call. Keys that are looked up are restated until one fits."""

from __future__ import annotations

from compile_attn.lowerings.npu.lookups import copies, pages, picks, runs
from compile_attn.lowerings.npu.operators import fusion, inference, sparse
from compile_attn.lowerings.npu.request import Request
from compile_attn.lowerings.npu.rows import Given, Gradients, Rows


def forward(request: Request) -> Rows:
    if request.call.spec.lookup is None:
        return _in_order(request)
    if entries := sparse.entries_of(request):
        return sparse.forward(request, entries)
    if not request.is_by_query:
        return _looked_up(request)
    if masked := picks.as_mask(request):
        return _in_order(copies.in_order(masked))
    return runs.forward(request, _looked_up)


def backward(request: Request, given: Given) -> Gradients:
    if request.call.spec.lookup is None:
        return fusion.backward(request, given)
    if given.d_log_sum is None and (entries := sparse.entries_of(request)):
        return sparse.backward(request, entries, given)
    if not request.is_by_query:
        return _through_a_copy(request, given)
    if masked := picks.as_mask(request):
        return _through_a_copy(masked, given)
    return runs.backward(request, given, _through_a_copy)


def _in_order(request: Request) -> Rows:
    is_one_step = request.extents[2] == 1 and inference.suits(request)
    return inference.forward(request) if is_one_step else fusion.forward(request)


def _looked_up(request: Request) -> Rows:
    if inference.suits(request) and (found := pages.pages_of(request)):
        return inference.forward(request, found)
    return _in_order(copies.in_order(request))


def _through_a_copy(request: Request, given: Given) -> Gradients:
    return copies.put_back(request, *fusion.backward(copies.in_order(request), given))
