"""Turns off work of PyTorch's and Triton's that changes no result, and that the tests repeat."""

import logging
from dataclasses import replace

import torch._dynamo.guards


def spare_dynamo():
    """After each compilation it would collect garbage, time its guards and print its graphs."""
    torch._dynamo.config.run_gc_after_compile = False
    torch._dynamo.guards.profile_guard_manager = lambda *_: 0.0
    torch._logging._internal.trace_log = logging.Logger("unheard")  # pytest listens to its own.


def spare_the_interpreter():
    from triton.runtime import interpreter

    builder, semantic = interpreter.interpreter_builder, interpreter.interpreter_semantic
    # It would find overflows, and ignore them.
    builder.options = replace(builder.options, sanitize_overflow=False)
    interpreter._get_np_dtype = by_type_names(interpreter._get_np_dtype)
    semantic.computation_type_impl = by_type_names(semantic.computation_type_impl)


def by_type_names(function):
    """Caches a pure function of Triton's types, not all of which have a hash."""
    known = {}

    def cached(*args):
        key = tuple([getattr(x, "name", x) for x in args])
        if key not in known:
            known[key] = function(*args)
        return known[key]

    return cached
