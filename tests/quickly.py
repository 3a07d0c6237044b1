"""Runs graphs as the pass leaves them, which takes a third of the time of the whole harness.

`ALL_TESTS=1` uses the harness.
"""

from contextlib import contextmanager

import torch

from compile_attn._integration.fuse import fuse_attention
from tests import harness
from tests.harness import DEVICE, RUNS_ALL, Observed
from tests.programs.case import Maker

BACKEND = "triton" if DEVICE == "cuda" else "tiled"


@contextmanager
def observe(backend=BACKEND):
    """Of each graph, it keeps the nodes that the results depend on."""
    observed = Observed()

    def fuse(module, inputs):
        fuse_attention(module, backend)
        graph = torch.fx.Graph()
        graph.output(graph.graph_copy(module.graph, {}))
        for node in reversed(graph.nodes):
            node.meta["val"] = node.meta.get("example_value")
            if node.op != "output" and not node.users:
                graph.erase_node(node)
        observed.graphs.append(graph)
        return module

    torch.compiler.reset()
    with torch.compiler.set_stance(force_backend=fuse):
        yield observed


def check(program, inputs=Maker.qkv, *, dtype=torch.float32, train=True, **options):
    if RUNS_ALL:
        options |= {"backend": BACKEND, "lowering": harness.ANY_LOWERING}
        return harness.check(program, inputs, dtype=dtype, train=train, **options)
    return harness.compare(program, inputs, observe(), dtype=dtype, train=train, **options)
