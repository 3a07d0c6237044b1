"""Runs a program compiled and eagerly, and says what ran and whether the two agree.

A result is right when its error against float64 is at most twice eager's, plus a rounding floor.
"""

import importlib
import os
from collections import Counter
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from unittest import mock

import pytest
import torch
import torch._functorch.config
import torch._inductor.compile_fx as inductor

import compile_attn
from compile_attn._ir.serial import load_spec
from compile_attn._torch.fakes import hint_of
from compile_attn.lowerings import dispatch
from tests.programs.case import Maker

HAS_NPU = hasattr(torch, "npu") and torch.npu.is_available()
DEVICE = "cuda" if torch.cuda.is_available() else "npu" if HAS_NPU else "cpu"
# Triton's interpreter has no bfloat16.
KERNEL_DTYPES = [torch.float32, torch.float16, *[torch.bfloat16] * (DEVICE == "cuda")]
ANY_LOWERING = object()
VENDORS_PASSES = []  # What Inductor would run after autograd, if `observe` let it.
RUNS_ALL = bool(os.environ.get("ALL_TESTS"))  # That takes hours on two cores.
slow = pytest.mark.skipif(not RUNS_ALL, reason="set ALL_TESTS=1")
ROUNDING_FLOOR = {
    torch.float64: 1e-10,
    torch.float32: 1e-4,
    torch.float16: 2e-3,
    torch.bfloat16: 1.6e-2,
}


def some(cases, *, interpreted=False):
    """Every other one, unless all tests run. If they are `interpreted`, a GPU runs them all."""
    return list(cases)[:: 1 if RUNS_ALL or (interpreted and DEVICE == "cuda") else 2]


def on_both_lowerings(cases):
    """Pairs of a case and a back end."""
    interpreted = some(cases, interpreted=True)
    return [*((x, "tiled") for x in cases), *((x, "triton") for x in interpreted)]


@dataclass
class Observed:
    graphs: list = field(default_factory=list)  # The forward graphs that reached Inductor.
    backward_graphs: list = field(default_factory=list)
    ran: Counter = field(default_factory=Counter)  # Calls, by lowering and function.

    def calls(self, operator):
        target = getattr(torch.ops.compile_attn, operator).default
        return [node for graph in self.graphs for node in graph.nodes if node.target is target]

    @property
    def sites(self):
        return len(self.calls("attention"))

    @property
    def specs(self):
        return [load_spec(node.args[0]) for node in self.calls("attention")]

    @property
    def lowerings(self):
        return {lowering for lowering, _ in self.ran}

    def shapes(self):
        """Of all tensors that the graphs compute."""
        nodes = [node for graph in self.graphs + self.backward_graphs for node in graph.nodes]
        values = (node.meta.get("val") for node in nodes if node.op == "call_function")
        tensors = (x for x in values if isinstance(x, torch.Tensor))
        return {tuple(map(hint_of, x.shape)) for x in tensors}

    def stores(self, queries, keys):
        """Whether any tensor has a dimension of each of these lengths."""
        return any(Counter([queries, keys]) <= Counter(shape) for shape in self.shapes())


@contextmanager
def observe(codegen=False):
    """Without `codegen` the graphs run as they are, since Inductor's C++ is slow to build."""
    observed, generate_code = Observed(), inductor._compile_fx_inner

    def compile_graph(module, inputs, **options):
        graph = torch.fx.Graph()
        graph.output(graph.graph_copy(module.graph, {}))
        (observed.backward_graphs if options.get("is_backward") else observed.graphs).append(graph)
        if codegen:
            return generate_code(module, inputs, **options)
        inductor.view_to_reshape(module)  # Its first step. Products that it padded rely on that.
        for step in VENDORS_PASSES:
            step(module.graph)
        module.recompile()

        def run(values):
            return module(*values)

        run._boxed_call = True
        return run

    def counting(key, function):
        def call(*args):
            observed.ran[key] += 1
            function(*args)  # With no way to repeat it, every call comes here.

        return call

    torch.compiler.reset()
    dispatch.forget()
    with ExitStack() as stack:
        stack.enter_context(mock.patch.object(inductor, "_compile_fx_inner", compile_graph))
        stack.enter_context(torch._functorch.config.patch(enable_autograd_cache=False))
        for name in ("tiled", "triton", "cpu_library", "npu"):
            module = importlib.import_module(f"compile_attn.lowerings.{name}")
            for function in ("forward", "backward"):
                spy = counting((name, function), getattr(module, function))
                stack.enter_context(mock.patch.object(module, function, spy))
        yield observed


def cotangent(like, seed):
    values = torch.randn(like.shape, generator=torch.Generator().manual_seed(seed))
    return values.half().bfloat16().to(like.device, like.dtype)


def evaluate(call, leaves, train=True):
    """Outputs of `call`, and with `train` the gradients of `leaves` for random cotangents."""
    with torch.set_grad_enabled(train):
        result = call()
    outputs = result if isinstance(result, tuple) else (result,)
    values = {f"output {n}": x.detach().clone() for n, x in enumerate(outputs)}
    roots = [(x, cotangent(x, n)) for n, x in enumerate(outputs) if x.requires_grad]
    leaves = {name: x for name, x in leaves.items() if x.requires_grad}
    if train and roots and leaves:
        tensors, seeds = zip(*roots)
        grads = torch.autograd.grad(tensors, list(leaves.values()), seeds, materialize_grads=True)
        values |= {f"gradient of {name}": grad for name, grad in zip(leaves, grads)}
    return values


def run(program, tensors, train=True):
    """Outputs, gradients and the final contents of the inputs."""
    inputs = {f"input {n}": x for n, x in enumerate(tensors) if isinstance(x, torch.Tensor)}
    values = evaluate(lambda: program(*tensors), inputs, train)
    return values | {name: comparable(x) for name, x in inputs.items()}


def comparable(x):
    """PyTorch has few operators for float8."""
    return x.float() if x.is_floating_point() and x.element_size() == 1 else x.detach()


def rms(x):
    return x.double().square().mean().sqrt().item() if x.numel() else 0.0


def assert_agree(got, eager, exact, floor, keep_nan=True):
    assert got.keys() == eager.keys()
    # A gradient that is zero in exact arithmetic is judged on the scale of the others.
    gradients = [rms(x[x.isfinite()]) for name, x in exact.items() if "gradient" in name]
    for name, want in eager.items():
        have = got[name]
        assert (have.shape, have.dtype) == (want.shape, want.dtype), name
        if keep_nan and "output" in name:
            assert not (want.isnan() & ~have.isnan()).any(), f"{name} hides a NaN"
        finite = want.isfinite() & exact[name].isfinite()
        truth = exact[name][finite].double()
        size = max(rms(truth), 1e-2 * max(gradients) if "gradient" in name else 0.0)
        error, own = (rms(x[finite].double() - truth) for x in (have, want))
        assert error <= 2 * own + floor * size, f"{name}: off by {error:.1e}, eager by {own:.1e}"


def compare(program, inputs, observing, *, dtype, train, floor=None, keep_nan=True, **options):
    """Compiles with `options` within the context `observing`, and returns what that observed."""

    def results(function, dtype):
        if HAS_NPU and dtype == torch.float64:  # Ascend has no such type.
            values = run(function, inputs(Maker("cpu", dtype)), train)
            return {name: x.float().to(DEVICE) for name, x in values.items()}
        return run(function, inputs(Maker(DEVICE, dtype)), train)

    with observing as observed:
        got = results(torch.compile(program, **{"fullgraph": True} | options), dtype)
    eager, exact = results(program, dtype), results(program, torch.float64)
    assert_agree(got, eager, exact, floor or ROUNDING_FLOOR[dtype], keep_nan)
    return observed


def check(
    program,
    inputs=Maker.qkv,
    *,
    backend="tiled",
    lowering=None,
    dtype=torch.float32,
    train=True,
    codegen=False,
    **options,
):
    """Assert that compiling changes nothing. `inputs` takes a Maker, and `compare` the options."""
    compile_attn.enable(backend)
    observed = compare(program, inputs, observe(codegen), dtype=dtype, train=train, **options)
    if lowering is not ANY_LOWERING:
        assert observed.lowerings == ({lowering or backend} if observed.sites else set())
    return observed
