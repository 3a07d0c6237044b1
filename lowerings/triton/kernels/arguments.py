"""The structures that the kernels take and pass around."""

from dataclasses import dataclass
from typing import Any, NamedTuple

import triton.language as tl


class Strided(NamedTuple):
    """A tensor: its pointer, and a tuple of strides."""

    pointer: Any
    strides: Any


class CallArguments(NamedTuple):
    """The run-time sizes and tensors that the formulas and the block mask's readers need."""

    heads: Any
    group: Any  # Query heads for each key head.
    queries: Any
    keys: Any
    captured: Any  # A tuple of Strided.
    sizes: Any  # ((size, ...),). Less deep, Triton 3.6 loses a size that it specialises to 1.
    block_mask: Any


class RowArguments(NamedTuple):
    """Backward's row statistics, each contiguous [batch, heads, queries]; see `Cotangents`."""

    row_max: Any
    log2_sum: Any
    delta: Any


class Place(NamedTuple):
    """The indices of a tile: two scalars, and two vectors that broadcast against each other."""

    b: Any
    h: Any
    i: Any
    j: Any
    first_i: Any = None  # Scalars in the same block. With them, a table of blocks is read once.
    first_j: Any = None


class Results(NamedTuple):
    """The `Outputs` of a forward pass. The first two are tuples of Strided."""

    outs: Any
    residuals: Any
    row_max: Any
    row_sum: Any


class Pools(NamedTuple):
    """The keys and values, with one entry for each pool. Keys that lie in order count as one."""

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
    descriptors: tl.constexpr  # Whether operands are TMA descriptors, or Strided.
    isolates: tl.constexpr  # Whether products are guarded; see `isolation.py`.


@dataclass(frozen=True)
class Features:
    """How the packed GQA kernels load the head_dim of the keys, or of the values."""

    head_dim: int
    piece: int  # The most of it in one load.
    is_dense: bool  # Whether each key starts where the last one ends.
    format: str | None = None  # The name of a type of 8 bits; see `quantised.py`.
    is_paired: bool = False  # Whether two such features make one aligned word.
    decoded: tl.dtype | None = None  # The type in which the formula takes them.


class Nested(tl.constexpr):
    """A constant whose fields a kernel reads. The compiler unwraps it, but not the interpreter."""

    def __getattr__(self, name: str) -> Any:
        return getattr(object.__getattribute__(self, "value"), name)


@dataclass(frozen=True, eq=False)
class PackedGqaConfig:
    """`Config` for packed GQA: a tile's rows are some heads of a group, for a few queries."""

    rows: tl.constexpr  # At least the product of the next two.
    members: tl.constexpr  # Heads of the group.
    queries: tl.constexpr
    columns: tl.constexpr
    stages: tl.constexpr
    keys: tl.constexpr  # `Features`. In MLA, those that follow the values.
    values: tl.constexpr
    scanned: tl.constexpr  # Tiles whose mask is scanned at once, or 0; see `mask_scan.py`.
    prefetches: tl.constexpr  # Whether a program asks for its first tile before all else.
    merged_rows: tl.constexpr  # What one step of a merge takes; see `split_kv.py`.
    merged_splits: tl.constexpr
    precision: tl.constexpr
    capability: tl.constexpr  # NVIDIA's, or 0.
