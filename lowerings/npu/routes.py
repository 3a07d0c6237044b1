"""Chooses the operator for a request. Keys that are looked up are restated until one fits."""

from __future__ import annotations

from compile_attn.lowerings.npu.corrections import rounding
from compile_attn.lowerings.npu.lookups import copies, picks, runs
from compile_attn.lowerings.npu.lookups.entries import Entries, entries_of
from compile_attn.lowerings.npu.lookups.pages import pages_of
from compile_attn.lowerings.npu.operators import fusion, inference, sparse
from compile_attn.lowerings.npu.request import Request
from compile_attn.lowerings.npu.rows import Given, Gradients, Rows


def forward(request: Request) -> Rows:
    if request.call.spec.lookup is None:
        return _in_order(request)
    if entries := _entries(request):
        return sparse.forward(request, entries)
    if not request.is_by_query:
        return _from_pages_or_a_copy(request)
    if masked := picks.as_mask(request):
        return _in_order(copies.in_order(masked))
    return runs.forward(request, _from_pages_or_a_copy)


def backward(request: Request, given: Given) -> Gradients:
    if request.call.spec.lookup is None:
        return rounding.backward(request, given)
    if given.d_log_sum is None and (entries := _entries(request)):
        return sparse.backward(request, entries, given)
    if not request.is_by_query:
        return _through_a_copy(request, given)
    if masked := picks.as_mask(request):
        return _through_a_copy(masked, given)
    return runs.backward(request, given, _through_a_copy)


def _entries(request: Request) -> Entries | None:
    return entries_of(request) if request.may_wait and sparse.suits(request) else None


def _in_order(request: Request) -> Rows:
    is_one_step = request.extents.queries == 1 and inference.suits(request)
    return inference.forward(request) if is_one_step else fusion.forward(request)


def _from_pages_or_a_copy(request: Request) -> Rows:
    if inference.suits(request) and (pages := pages_of(request)):
        return inference.forward(request, pages)
    return _in_order(copies.in_order(request))


def _through_a_copy(request: Request, given: Given) -> Gradients:
    return copies.put_back(request, *rounding.backward(copies.in_order(request), given))
