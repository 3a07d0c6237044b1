"""Chooses the operator for a call. Keys that are looked up are restated until one fits."""

from __future__ import annotations

from compile_attn.lowerings.npu import copies, decoding, fusion, pages, picks, runs, shared_kv
from compile_attn.lowerings.npu.order import Order
from compile_attn.lowerings.npu.rows import Given, Gradients, Rows


def forward(order: Order) -> Rows:
    if order.call.spec.lookup is None:
        return _in_order(order)
    if entries := shared_kv.entries_of(order):
        return shared_kv.forward(order, entries)
    if not order.is_by_query:
        return _looked_up(order)
    if masked := picks.as_mask(order):
        return _in_order(copies.in_order(masked))
    return runs.forward(order, _looked_up)


def backward(order: Order, given: Given) -> Gradients:
    if order.call.spec.lookup is None:
        return fusion.backward(order, given)
    if given.d_log_sum is None and (entries := shared_kv.entries_of(order)):
        return shared_kv.backward(order, entries, given)
    if not order.is_by_query:
        return _through_a_copy(order, given)
    if masked := picks.as_mask(order):
        return _through_a_copy(masked, given)
    return runs.backward(order, given, _through_a_copy)


def _in_order(order: Order) -> Rows:
    is_one_step = order.extents[2] == 1 and decoding.suits(order)
    return decoding.forward(order) if is_one_step else fusion.forward(order)


def _looked_up(order: Order) -> Rows:
    if decoding.suits(order) and (found := pages.pages_of(order)):
        return decoding.forward(order, found)
    return _in_order(copies.in_order(order))


def _through_a_copy(order: Order, given: Given) -> Gradients:
    return copies.put_back(order, *fusion.backward(copies.in_order(order), given))
