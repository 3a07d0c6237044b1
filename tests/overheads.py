"""Turns off work of PyTorch's and Triton's that changes no result, and that the tests repeat."""

import logging
from dataclasses import replace
from unittest import mock

import torch._dynamo.guards


def spare_dynamo():
    """After each compilation it would collect garbage, time its guards and print its graphs."""
    torch._dynamo.config.run_gc_after_compile = False
    torch._dynamo.guards.profile_guard_manager = lambda *_: 0.0
    torch._logging._internal.trace_log = logging.Logger("unheard")  # pytest listens to its own.


def spare_the_interpreter():
    """It spends most of its time on the types and shapes of its values."""
    import triton.language as tl
    from triton.runtime import interpreter

    builder, semantic = interpreter.interpreter_builder, interpreter.interpreter_semantic
    # It would find overflows, and ignore them.
    builder.options = replace(builder.options, sanitize_overflow=False)
    interpreter._get_np_dtype = by_type_names(interpreter._get_np_dtype)
    semantic.computation_type_impl = by_type_names(semantic.computation_type_impl)

    # Triton's compiler has the same classes, and must get them as they are.
    quick_types = mock.patch.object(
        tl.block_type, "__init__", remembering_types(tl.block_type.__init__)
    )
    quick_tensors = mock.patch.object(tl.tensor, "__init__", remembering_shapes(tl.tensor.__init__))
    executor = interpreter.GridExecutor
    executor.__call__ = quick_types(quick_tensors(executor.__call__))


def remembering_types(init):
    known = {}

    def quick_init(self, element_ty, shape):
        key = (element_ty.name, *[getattr(n, "value", n) for n in shape])
        if key not in known:
            init(self, element_ty, shape)
            known[key] = dict(vars(self))
        vars(self).update(known[key], element_ty=element_ty)

    return quick_init


def remembering_shapes(init):
    known = {}

    def quick_init(self, handle, type):
        if type.name not in known:
            init(self, None, type)
            known[type.name] = dict(vars(self))
        vars(self).update(known[type.name], handle=handle, type=type, dtype=type.scalar)

    return quick_init


def by_type_names(function):
    """Caches a pure function of Triton's types, not all of which have a hash."""
    known = {}

    def cached(*args):
        key = tuple([getattr(x, "name", x) for x in args])
        if key not in known:
            known[key] = function(*args)
        return known[key]

    return cached
