"""Starts a compiled kernel through NVIDIA's driver, in a few microseconds.

Triton's launcher converts every argument and builds every TMA descriptor in Python. `driver.c`
takes them as plain integers. Their order comes from the kernel's signature, and is checked against
the parameters of its PTX, so nothing here depends on a release of Triton.
"""

from __future__ import annotations

import logging
import re
import struct
from array import array
from collections.abc import Iterator, Sequence
from functools import cache
from importlib.resources import files
from typing import Any, NamedTuple

import torch

from compile_attn.lowerings.triton import targets

_BYTES = {"i1": 1, "u1": 1, "i32": 4, "u32": 4, "fp32": 4, "i64": 8, "u64": 8}
_DESCRIPTOR_BYTES = (128, 4, 4, 4, 4, 8, 8, 8, 8)  # With its sizes and strides.
_MOST_CELLS, _MOST_MAPS = 500, 16  # What driver.c has room for.
_MAP_TYPES = {
    torch.uint8: 0,
    torch.int8: 0,
    torch.int16: 1,
    torch.int32: 3,
    torch.float16: 6,
    torch.float32: 7,
    torch.bfloat16: 9,
}

_log = logging.getLogger("compile_attn.kernels")


class Parameter(NamedTuple):
    form: Sequence[int]  # As driver.c reads it.
    cells: Sequence[object]  # Integers, or their source.
    sizes: Sequence[int]  # In bytes, as the PTX must declare it.


def parameters_of(compiled: Any, args: Sequence[Any]) -> list[Parameter] | None:
    """The kernel's parameters. None if its PTX takes more, or a plain launch will not do."""
    metadata = compiled.metadata
    maps = iter(getattr(metadata, "tensordesc_meta", None) or ())
    found = list(_flat(tuple(compiled.src.signature.values()), tuple(args), maps))
    header = compiled.asm["ptx"].partition(".entry")[2].partition(")")[0]
    declared = re.findall(r"\.param .*?\.[ubf](\d+) .*?(?:\[(\d+)\])?,?\n", header)
    sizes = [int(bits) // 8 * int(count or 1) for bits, count in declared]
    # Pointers to scratch memory come last. No kernel of ours has any.
    found += [Parameter([0], [0], [8])] * (len(sizes) - sum(len(x.sizes) for x in found))
    needs_more = metadata.global_scratch_size or metadata.profile_scratch_size
    fits = len(sizes) <= _MOST_CELLS and sizes.count(128) <= _MOST_MAPS
    is_as_declared = [size for x in found for size in x.sizes] == sizes
    return found if is_as_declared and fits and not needs_more else None


def form_of(compiled: Any, parameters: Sequence[Parameter], device: int) -> bytes:
    """The first argument of `launch` in driver.c."""
    threads, shared = 32 * compiled.metadata.num_warps, compiled.metadata.shared
    kernel = [compiled.function, device, threads, shared, len(parameters)]
    return array("q", kernel + [x for parameter in parameters for x in parameter.form]).tobytes()


def module_for(device: torch.device) -> Any:
    """The compiled driver.c. None for another vendor's device, or if it cannot be built."""
    is_nvidia = device.type == "cuda" and targets.target_of(device).vendor == "nvidia"
    return _module() if is_nvidia else None


@cache
def _module() -> Any:
    try:
        from triton.runtime.build import compile_module_from_src

        source = files(__package__).joinpath("driver.c").read_text()
        return targets.with_a_cache_that_works(
            lambda: compile_module_from_src(source, "compile_attn_driver")
        )
    except Exception as error:  # Triton's own launcher is only slower.
        _log.debug("kernels start through Triton's launcher", exc_info=error)
        return None


def _flat(kind: Any, x: Any, maps: Iterator[dict[str, Any]]) -> Iterator[Parameter]:
    if isinstance(kind, tuple):
        for pair in zip(kind, x, strict=True):
            yield from _flat(*pair, maps)
    elif kind.startswith("tensordesc"):
        chosen, base = next(maps), x.base
        form = [1, _MAP_TYPES[base.dtype], base.element_size(), chosen["swizzle"]]
        cells = [base.data_ptr(), *base.shape, *x.strides]
        yield Parameter(form + list(chosen["block_size"]), cells, _DESCRIPTOR_BYTES)
    elif kind.startswith("*"):
        yield Parameter([0], [x.data_ptr()], [8])
    elif kind != "constexpr":
        cell = struct.unpack("i", struct.pack("f", x))[0] if kind == "fp32" else x
        yield Parameter([0], [cell], [_BYTES[kind]])
