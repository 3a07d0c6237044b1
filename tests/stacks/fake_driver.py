"""A CUDA driver for packages on a CPU. It hands each launch to Triton's interpreter."""

import ctypes
from contextlib import contextmanager
from dataclasses import replace
from unittest import mock

import torch
from triton.runtime.interpreter import interpreter_builder

from compile_attn.lowerings.triton import targets
from compile_attn.lowerings.triton.kernels import pack_gqa
from tests.lowerings.offline import CARDS, compiling_for

_HEADER = """
#include <cstdint>
#include <cstdlib>
#include <cstring>
using CUresult = int;
using CUcontext = void*;
using CUstream = void*;
using CUmodule = const void*;
using CUfunction = const void*;
enum { CUDA_SUCCESS, CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES };
inline int cuCtxGetCurrent(CUcontext* x) { return *x = nullptr, 0; }
inline int cuModuleLoadData(CUmodule* x, const void* cubin) { return *x = cubin, 0; }
inline int cuModuleGetFunction(CUfunction* x, CUmodule cubin, const char*) { return *x = cubin, 0; }
inline int cuFuncSetAttribute(CUfunction, int, int) { return 0; }
inline int cuMemsetD8Async(int64_t x, int, size_t n, CUstream) { return memset((void*)x, 0, n), 0; }
inline int cuLaunchKernel(CUfunction cubin, int programs, int, int, int, int, int, int, CUstream,
                          void** parameters, void**) {
  auto launch = (int (*)(CUfunction, int, void**))atoll(getenv("FAKE_LAUNCH"));
  return launch(cubin, programs, parameters) - 1;
}
"""
_LAUNCH = ctypes.CFUNCTYPE(
    ctypes.c_int, ctypes.c_void_p, ctypes.c_int, ctypes.POINTER(ctypes.c_void_p)
)


def _tensor_at(address, dtype):
    """The interpreter takes only its address and its type."""
    return torch.frombuffer((ctypes.c_char * 8).from_address(address or 16), dtype=dtype)


def _arguments(compiled, examples, parameters):
    """Reads them as the cubin would, and checks what Triton has assumed about them."""
    cells = iter(range(2**16))

    def read(kind, example, path):
        if isinstance(kind, tuple):
            parts = (read(*x, (*path, n)) for n, x in enumerate(zip(kind, example, strict=True)))
            return getattr(type(example), "_make", tuple)(parts)
        if kind == "constexpr":
            return example
        cell = ctypes.c_int32 if kind == "i32" else ctypes.c_int64
        number = cell.from_address(parameters[next(cells)]).value
        assert number % 16 == 0 or not compiled.src.attrs.get(path)
        return _tensor_at(number, example.dtype) if kind.startswith("*") else number

    return read(tuple(compiled.src.signature.values()), examples, ())


@contextmanager
def fake_driver(folder, monkeypatch):
    """Yields a context in which to build a package, and the names of the kernels that it runs."""
    built, launched, build = [], [], targets.build

    def noting_build(kernel, device, examples, options):
        built.append((kernel, examples, compiled := build(kernel, device, examples, options)))
        return compiled

    noting = mock.patch.object(targets, "build", noting_build)

    @_LAUNCH
    def launch(address, programs, parameters):
        for kernel, examples, compiled in built:
            cubin = compiled.asm["cubin"]
            if all(ctypes.string_at(address, n) == cubin[:n] for n in (64, len(cubin))):
                launched.append(kernel.__name__)
                # The interpreter has no PTX, and a prefetch changes no result.
                with mock.patch.object(pack_gqa, "prefetch", lambda _: None):
                    arguments = _arguments(compiled, examples, parameters)
                    targets._interpret(kernel, programs, *arguments)
                return 1
        return 0

    @contextmanager
    def building():
        with compiling_for(CARDS["sm_90"], portable=False), noting:
            yield

    address = ctypes.cast(launch, ctypes.c_void_p).value
    (folder / "cuda.h").write_text(_HEADER)
    monkeypatch.setenv("FAKE_LAUNCH", str(address))  # Packages outlive the process, in a cache.
    monkeypatch.setenv("CPLUS_INCLUDE_PATH", str(folder))
    # The interpreter does not list Hopper's precision, and multiplies in float32 under any.
    options = interpreter_builder.options
    listed = (*options.allowed_dot_input_precisions, "bf16x6")
    options = replace(options, allowed_dot_input_precisions=listed)
    monkeypatch.setattr(interpreter_builder, "options", options)
    yield building, launched
