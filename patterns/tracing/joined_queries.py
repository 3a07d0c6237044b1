"""Records scores that are joined along the queries as products of the joined queries.

Kinds of token may have their own projections, as LUKE's words and entities do. If their products
have the same keys, one product gives all rows. Those may lie side by side, for stretches of keys.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from compile_attn.patterns.axes import laid_out_like, same
from compile_attn.patterns.recognition.candidates import is_weighed
from compile_attn.patterns.rules import VIEWS
from compile_attn.patterns.tracing.recorder import Recorder
from compile_attn.patterns.values import Value


def with_joined_queries(result: Any, recorder: Recorder) -> Any:
    """`result` computed again in that way, strides and all. Else `result` itself."""
    if not isinstance(result, Tensor) or not _joins(joined := recorder.value_of(result), -2):
        return result
    if joined.holder is not None:  # An earlier node made it.
        return result
    rows = [_products_in(x, joined) for x in joined["tensors"]]
    if len(rows) < 2 or not rows[0] or len(set(map(len, rows))) > 1:
        return result
    columns = list(zip(*rows, strict=True))
    if not all(_are_alike(x["mat2"], column[0]["mat2"]) for column in columns for x in column):
        return result
    if any(is_weighed(x["self"]) for x in rows[0]):  # Each chunk of queries is a site already.
        return result
    products = []
    for column in columns:
        factors = (*(x["self"] for x in column), column[0]["mat2"])
        *queries, keys = tensors = [t for x in factors if (t := recorder.tensor_of(x)) is not None]
        if len(tensors) < len(factors):
            return result
        product = torch.bmm(torch.cat(queries, 1), keys)
        products.append(product.view(*result.shape[:-1], keys.shape[-1]))
    return laid_out_like(torch.cat(products, -1) if products[1:] else products[0], result)


def _joins(value: Value, dim: int) -> bool:
    return value.name == "cat" and value["dim"] in (dim, len(value.shape) + dim)


def _products_in(row: Value, joined: Value) -> list[Value]:
    """The matmuls that lie side by side in `row`. None if it has anything else."""
    blocks = row["tensors"] if _joins(row, -1) else [row]
    products = [x.source if x.name in ("view", "_unsafe_view") else x for x in blocks]

    def is_plain(block: Value, product: Value) -> bool:
        if (
            product.name != "bmm"
            or product.dtype != joined.dtype
            or product.distributed is not None
        ):
            return False
        is_same_matrix = all(map(same, block.shape[:-3:-1], product.shape[:-3:-1]))
        return is_same_matrix and all(
            x.step.modes == joined.step.modes for x in (row, block, product)
        )

    return products if all(map(is_plain, blocks, products)) else []


def _are_alike(a: Value, b: Value) -> bool:
    """Whether both are taken from one value by the same views and casts."""
    if a is b:
        return True
    if a.op is not b.op or not (a.name in VIEWS or a.is_float_cast) or a.step.modes != b.step.modes:
        return False
    return _settings_of(a) == _settings_of(b) and _are_alike(a.source, b.source)


def _settings_of(view: Value) -> Sequence[str]:
    return [*map(str, [*view.arguments.values()][1:]), str(view.output)]
