"""The structures that the kernels take and pass around."""

from dataclasses import dataclass
from typing import Any, NamedTuple

import triton.language as tl


class Strided(NamedTuple):
    pointer: Any
    strides: Any


class CallArguments(NamedTuple):
    heads: Any
    group: Any  # Query heads for each key head.
    queries: Any
    keys: Any
    captured: Any  # A tuple of Strided.
    sizes: Any  # ((size, ...),). Less deep, Triton 3.6 loses a size that it specialises to 1.
    block_mask: Any


class RowArguments(NamedTuple):
    """Contiguous [batch, heads, queries]; see `Cotangents`."""

    row_max: Any
    log2_sum: Any
    delta: Any


class Place(NamedTuple):
    """The indices of a tile: two scalars, and two vectors that broadcast against each other."""

    b: Any
    h: Any
    i: Any
    j: Any


class Pools(NamedTuple):
    """One entry for each pool. Keys that lie in order count as one."""

    k: Any
    v: Any
    extents: Any  # ((pages, slots), ...)


@dataclass(frozen=True, eq=False)
class Config:
    """What a kernel is compiled for, besides its formulas."""

    rows: tl.constexpr
    columns: tl.constexpr
    stages: tl.constexpr
    head_dim: tl.constexpr  # Of a query or key.
    head_dim_v: tl.constexpr
    padded_dim: tl.constexpr
    padded_dim_v: tl.constexpr
    precision: tl.constexpr  # Of a float32 dot.
    descriptors: tl.constexpr  # Whether operands are tensor descriptors, or Strided.
    isolates: tl.constexpr  # Whether products are guarded; see `isolation.py`.


@dataclass(frozen=True, eq=False)
class PackedGqaConfig:
    """The same for a kernel whose rows are some heads of a group, for each of a few queries."""

    rows: tl.constexpr  # At least the product of the next two.
    members: tl.constexpr
    queries: tl.constexpr
    columns: tl.constexpr
    stages: tl.constexpr
    head_dim: tl.constexpr
    head_dim_v: tl.constexpr
    piece: tl.constexpr  # The most features in one load.
    precision: tl.constexpr
