"""Starts a compiled kernel through NVIDIA's driver, with arguments that were packed once.

Triton's own launcher converts every argument and encodes every descriptor anew. Here only the
addresses change. That relies on how Triton lays its arguments out, so it is for proven releases.
"""

from __future__ import annotations

import ctypes
import struct
import threading
from collections.abc import Callable, Iterator, Sequence
from ctypes import c_uint32, c_uint64, c_void_p
from functools import cache, partial
from typing import Any, NamedTuple

import torch
import triton
from torch import Tensor

from compile_attn.lowerings.triton import targets

_NUMBERS = {"i1": "?", "u1": "?", "i32": "i", "u32": "I", "i64": "q", "u64": "Q", "fp32": "f"}
_MAP_BYTES = 128
_MAP_TYPES = {
    torch.uint8: 0,
    torch.int8: 0,
    torch.int16: 1,
    torch.int32: 3,
    torch.float16: 6,
    torch.float32: 7,
    torch.bfloat16: 9,
}
_PROMOTE_128_BYTES = 2


class TensorMap(NamedTuple):
    descriptor: Any
    form: dict[str, Any]  # As the compiler chose it.


def parameters(compiled: Any, args: Sequence[Any]) -> Iterator[Tensor | TensorMap | bytes]:
    """Those of the kernel's binary, in order."""
    forms = iter(getattr(compiled.metadata, "tensordesc_meta", None) or ())

    def flat(kind: Any, x: Any) -> Iterator[Tensor | TensorMap | bytes]:
        if isinstance(kind, tuple):
            for pair in zip(kind, x, strict=True):
                yield from flat(*pair)
        elif kind.startswith("tensordesc"):
            yield TensorMap(x, next(forms))
            yield from (struct.pack("i", size) for size in x.shape)
            yield from (struct.pack("q", stride) for stride in x.strides)
        elif kind != "constexpr":
            yield x if kind.startswith("*") else struct.pack(_NUMBERS[kind], x)

    yield from flat(tuple(compiled.src.signature.values()), args)
    yield from [bytes(8)] * 2  # No scratch memory, and none for a profiler.


def preparation(
    compiled: Any, programs: int, device: torch.device
) -> Callable[[Sequence[Any], Sequence[Any]], Launch] | None:
    """None unless the kernel can be started in this way."""
    if not (_drives(device) and targets.is_proven_release() and programs):
        return None
    needs_scratch = compiled.metadata.global_scratch_size or compiled.metadata.profile_scratch_size
    return None if needs_scratch else partial(Launch, compiled, programs, device.index)


class Launch:
    def __init__(
        self, compiled: Any, programs: int, device: int, args: Sequence[Any], live: Sequence[Any]
    ) -> None:
        """The tensors in `args` are among `live`, and will be found at the same places again."""
        self._compiled, self._device, self._lock = compiled, device, threading.Lock()
        found, places = list(parameters(compiled, args)), [id(x) for x in live]
        self._cells = (c_uint64 * len(found))()
        self._room = ctypes.create_string_buffer(
            _MAP_BYTES * (1 + sum(isinstance(x, TensorMap) for x in found))
        )
        first_map = -(-ctypes.addressof(self._room) // _MAP_BYTES) * _MAP_BYTES
        self._addresses: list[tuple[int, int]] = []  # A cell, and the place of its tensor.
        self._maps: list[tuple[int, int, c_void_p]] = []
        self._pointers = (c_void_p * len(found))()
        self._is_sound = True
        for n, x in enumerate(found):
            self._pointers[n] = ctypes.addressof(self._cells) + 8 * n
            if isinstance(x, bytes):
                self._cells[n] = int.from_bytes(x, "little")
            elif isinstance(x, Tensor):
                self._addresses.append((n, places.index(id(x))))
            else:
                self._pointers[n] = first_map + _MAP_BYTES * len(self._maps)
                tensor_map = c_void_p(self._pointers[n])
                self._maps.append((n, places.index(id(x.descriptor.base)), tensor_map))
                self._is_sound &= _encode(tensor_map, x)
        threads, shared = 32 * compiled.metadata.num_warps, compiled.metadata.shared
        self._grid = (c_void_p(compiled.function), programs, 1, 1, threads, 1, 1, shared)

    def start(self, live: Sequence[Any]) -> bool:
        """False if nothing ran. Triton then sets the thread's context, or says what is wrong."""
        if not self._is_sound or torch.cuda.current_device() != self._device:
            return False
        cuda, cells, stream = _library(), self._cells, _stream(self._device)
        with self._lock:
            for cell, place in self._addresses:
                cells[cell] = live[place].data_ptr()
            for cell, place, tensor_map in self._maps:  # Their cells hold the last addresses.
                if (address := live[place].data_ptr()) != cells[cell]:
                    if cuda.cuTensorMapReplaceAddress(tensor_map, c_void_p(address)):
                        return False
                    cells[cell] = address
            return not cuda.cuLaunchKernel(*self._grid, stream, self._pointers, None)


def clear(x: Tensor) -> Tensor:
    """Fill a contiguous tensor with zeros, in half the host's time that PyTorch takes."""
    if _drives(device := x.device) and torch.cuda.current_device() == device.index:
        start, size = c_void_p(x.data_ptr()), ctypes.c_size_t(x.nbytes)
        if not _library().cuMemsetD8Async(start, 0, size, _stream(device.index)):
            return x
    return x.zero_()


@cache
def _drives(device: torch.device) -> bool:
    is_nvidia = device.type == "cuda" and targets.target_of(device).vendor == "nvidia"
    return is_nvidia and _library() is not None


def _stream(device: int) -> c_void_p:
    return c_void_p(triton.runtime.driver.active.get_current_stream(device))


def _encode(target: c_void_p, tensor_map: TensorMap) -> bool:
    """The driver counts dimensions from the innermost, and strides in bytes."""
    x, form = tensor_map
    rank, size = len(x.shape), x.base.element_size()
    return not _library().cuTensorMapEncodeTiled(
        target,
        _MAP_TYPES[x.base.dtype],
        rank,
        c_void_p(x.base.data_ptr()),
        (c_uint64 * rank)(*reversed(x.shape)),
        (c_uint64 * rank)(*(size * stride for stride in reversed(x.strides[:-1]))),
        (c_uint32 * rank)(*reversed(form["block_size"])),
        (c_uint32 * rank)(*[1] * rank),
        0,  # Not interleaved.
        form["swizzle"],
        _PROMOTE_128_BYTES,
        0,  # Zeros lie beyond the ends.
    )


@cache
def _library() -> Any:
    try:
        return ctypes.CDLL("libcuda.so.1")
    except OSError:
        return None
