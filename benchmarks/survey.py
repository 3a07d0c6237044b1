"""How much attention is fused in models from other libraries, and why the rest is not.

python benchmarks/survey.py [names or groups...] [--dynamic] [--inference]

The columns:

fused    calls of our operator in one forward pass
present  sites in the eager run, counted without compile_attn
library  calls of scaled_dot_product_attention with no mask, left on the library's kernel; they are
         not part of `present`
breaks   graph breaks, which can cut a site in two
agrees   whether outputs and gradients are eager's, in float32

Below a row stand the reasons that the pass logged, and any large tensor that a fused site stores.
"""

from __future__ import annotations

import argparse
import logging
import logging.handlers
import signal
import sys
import warnings
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any
from unittest import mock

import torch
import torch.nn.functional as F
from survey_models import GROUPS, Model
from torch import Tensor, fx
from torch._dynamo.utils import counters
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves
from torch.utils.weak import WeakIdKeyDictionary

sys.path.append(str(Path(__file__).resolve().parents[1]))  # For `tests`, which is not installed.

import compile_attn
from tests.harness import Observed, assert_agree, evaluate, observe

FLOOR = 3e-4  # As in the model tests: eager itself is the reference, through several layers.
SECONDS_PER_MODEL = 120
ROW = "{:26} {:>5} {:>7} {:>7} {:>6}  {}"


class Census(TorchDispatchMode):
    """Counts the softmaxes whose results reach a matrix product, and the library's own calls."""

    SOFTMAXES = ("_softmax", "_safe_softmax")
    PRODUCTS = ("mm", "bmm", "addmm", "baddbmm")
    SELECTIONS = ("topk", "sort", "max")  # What a router does with its softmax.

    def __init__(self) -> None:
        super().__init__()
        self.masked_calls = self.plain_calls = 0
        self.largest = 0  # In bytes, of all that the run computes.
        self._reached: set[object] = set()
        # By storage, so that views and edits in place keep track of the softmaxes behind them.
        self._softmaxes = WeakIdKeyDictionary()
        self._in_library = False

    @property
    def sites(self) -> int:
        return len(self._reached) + self.masked_calls

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result, name = op(*args, **(kwargs or {})), op.overloadpacket.__name__
        if not op.is_view:
            self.largest = max([self.largest, *(x.nbytes() for x in storages(result))])
        if self._in_library or name in self.SELECTIONS:
            return result
        behind = {x for source in storages(args) for x in self._softmaxes.get(source, ())}
        if name in self.PRODUCTS:
            self._reached |= behind
        else:
            for storage in storages(result):
                self._softmaxes[storage] = {object()} if name in self.SOFTMAXES else behind
        return result

    @contextmanager
    def counting(self) -> Iterator[None]:
        library = F.scaled_dot_product_attention

        def call(*args: Any, **options: Any) -> Tensor:
            mask = args[3] if len(args) > 3 else options.get("attn_mask")
            self.masked_calls += mask is not None
            self.plain_calls += mask is None
            with mock.patch.object(self, "_in_library", True):
                return library(*args, **options)

        with mock.patch.object(F, "scaled_dot_product_attention", call), self:
            yield


def storages(tree: Any) -> list[torch.UntypedStorage]:
    tensors = (x for x in tree_leaves(tree) if isinstance(x, Tensor))
    return [x.untyped_storage() for x in tensors if x.layout == torch.strided]


@dataclass
class Result:
    fused: int = 0
    present: int = 0
    library: int = 0
    breaks: int = 0
    eager_bytes: int = 0  # Of the largest tensor that eager computes.
    fused_bytes: int = 0  # Of the largest that is computed for a fused call.
    fault: str = ""
    notes: list[str] = field(default_factory=list)

    @property
    def grows(self) -> bool:
        return self.fused_bytes > self.eager_bytes


class OutOfTime(BaseException):
    """Not an Exception, which the compiler and the pass would catch and carry on from."""


@contextmanager
def time_limit(seconds: int) -> Iterator[None]:
    def stop(*_: object) -> None:
        raise OutOfTime(f"over {seconds} s")

    signal.signal(signal.SIGALRM, stop)
    signal.setitimer(signal.ITIMER_REAL, seconds, 1)  # It repeats, in case one is swallowed.
    try:
        yield
    finally:
        signal.setitimer(signal.ITIMER_REAL, 0)


@contextmanager
def collecting(notes: list[str]) -> Iterator[None]:
    """Keep what the pass says about the sites that it leaves alone."""
    logger, handler = logging.getLogger("compile_attn"), logging.handlers.BufferingHandler(10**6)
    logger.setLevel(logging.INFO)
    logger.addHandler(handler)
    with warnings.catch_warnings(record=True) as caught:
        try:
            yield
        finally:
            logger.removeHandler(handler)
            logged = (record.getMessage() for record in handler.buffer)
            notes += [line for line in logged if not line.startswith("fused")]
            notes += [str(x.message) for x in caught if str(x.message).startswith("compile_attn")]


def origin(node: fx.Node) -> fx.Node:
    """The node that owns the memory of which `node` is a view."""
    return origin(node.args[0]) if getattr(node.target, "is_view", False) else node


def largest_operand(observed: Observed) -> int:
    """In bytes. A poor choice of axes copies keys or values for each query, and still agrees."""
    operands = (origin(x) for call in observed.calls("attention") for x in call.args[2])
    computed = (x.meta["val"] for x in operands if x.op != "placeholder")
    return max((int(x.numel()) * x.itemsize for x in computed), default=0)


def stored_squares(observed: Observed) -> Iterator[str]:
    """Masks and biases of queries by keys that the graph computes for a fused call."""
    for call in observed.calls("attention"):
        q, k, _, *captured = call.args[2]
        queries, keys = (int(x.meta["val"].shape[-2]) for x in (q, k))
        for node in captured:
            value, source = node.meta["val"], origin(node)
            # An axis that is only broadcast takes no memory.
            shape = [int(n) if value.stride(dim) else 1 for dim, n in enumerate(value.shape)]
            if queries > 1 and shape[-2:] == [queries, keys] and source.op != "placeholder":
                yield f"fused, but stores {shape} from {source.target}"


def values(call: Any, module: torch.nn.Module, inputs: Any, train: bool) -> dict[str, Tensor]:
    def outputs() -> tuple[Tensor, ...]:
        leaves = tree_leaves(call(**inputs))
        return tuple(x for x in leaves if isinstance(x, Tensor) and x.is_floating_point())

    found: dict[str, Tensor] = evaluate(outputs, dict(module.named_parameters()), train)
    assert found, "the model returned no tensor to compare"
    return found


def run_eagerly(model: Model, result: Result, train: bool) -> dict[str, Tensor]:
    (module, inputs), census = model.build(), Census()
    eager = values(census.counting()(module.__call__), module, inputs, train)
    # assert_agree passes over what is not finite, so such a model would be compared with nothing.
    assert all(x.isfinite().all() for x in eager.values()), "eager's results are not finite"
    result.present = census.sites if model.sites is None else model.sites
    result.library, result.eager_bytes = census.plain_calls, census.largest
    return eager


def run_compiled(model: Model, result: Result, train: bool, dynamic: bool) -> dict[str, Tensor]:
    module, inputs = model.build()  # Anew, since some models keep tensors from their first call.
    counters.clear()
    with observe() as observed, collecting(result.notes):
        got = values(torch.compile(module, dynamic=dynamic), module, inputs, train)
    # Calls and not graph nodes: after a graph break, several layers can share one graph.
    result.fused = observed.ran["tiled", "forward"]
    result.breaks = sum(counters["graph_break"].values())
    result.fused_bytes = largest_operand(observed)
    result.notes += stored_squares(observed)
    return got


def measure(model: Model, train: bool, dynamic: bool) -> Result:
    result = Result()
    try:
        with time_limit(SECONDS_PER_MODEL):
            eager = run_eagerly(model, result, train)
            assert_agree(run_compiled(model, result, train, dynamic), eager, eager, FLOOR)
    except (Exception, OutOfTime) as error:
        result.fault = f"{type(error).__name__}: {' '.join(str(error).split())[:300]}"
    return result


def show(name: str, result: Result) -> None:
    verdict = f"NO: {result.fault}" if result.fault else "yes"
    print(ROW.format(name, result.fused, result.present, result.library, result.breaks, verdict))
    for note, count in Counter(result.notes).items():
        print(f"    {note}" + f" ({count} times)" * (count > 1))
    if result.grows:
        ratio = result.fused_bytes / result.eager_bytes
        print(f"    fused, but an operand is {ratio:.1f} times the size of eager's largest tensor")
    sys.stdout.flush()


def summary(group: str, results: list[Result]) -> str:
    with_sites = [x for x in results if x.present]
    fused = sum(min(x.fused, x.present) for x in results if not x.fault)
    whole = sum(x.fused >= x.present and not x.fault for x in with_sites)
    return (
        f"{group}: {fused} of {sum(x.present for x in results)} sites fused, "
        f"and every site in {whole} of {len(with_sites)} models; "
        f"left on the library's kernel: {sum(x.library for x in results)}; "
        f"models that store more than eager: {sum(x.grows for x in results)}; "
        f"faults: {sum(bool(x.fault) for x in results)}"
    )


def select(names: list[str]) -> dict[str, dict[str, Model]]:
    """The models to run, by group."""
    chosen, unknown = {}, set(names) - set(GROUPS)
    for group, load in GROUPS.items():
        if group not in names and not unknown:
            continue
        try:
            models = load()
        except ImportError as error:
            print(f"{group}: skipped ({error})")
            continue
        unknown -= set(models)
        chosen[group] = {name: x for name, x in models.items() if group in names or name in names}
    if unknown:
        sys.exit(f"no such model or group: {', '.join(sorted(unknown))}")
    return {group: models for group, models in chosen.items() if models}


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("names", nargs="*", default=list(GROUPS), help="models or groups")
    parser.add_argument("--dynamic", action="store_true", help="compile for dynamic shapes")
    parser.add_argument("--inference", action="store_true", help="run without gradients")
    options = parser.parse_args()

    chosen = select(options.names)
    compile_attn.enable("tiled")
    results: dict[str, list[Result]] = {group: [] for group in chosen}
    print(ROW.format("model", "fused", "present", "library", "breaks", "agrees"))
    for group, models in chosen.items():
        for name, model in models.items():
            results[group].append(measure(model, not options.inference, options.dynamic))
            show(name, results[group][-1])
    print()
    for group, found in results.items():
        print(summary(group, found))
    sys.exit(any(x.fault for found in results.values() for x in found))


if __name__ == "__main__":
    main()
