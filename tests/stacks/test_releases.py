"""The import is light, and an unknown release of PyTorch is named as the cause."""

import subprocess
import sys
from pathlib import Path
from types import SimpleNamespace

import pytest
import sympy
import torch
from torch._dynamo.source import ConstantSource
from torch._inductor import tiling_utils, virtualized
from torch._inductor.sizevars import SizeVarAllocator
from torch._inductor.virtualized import V
from torch.fx.experimental.symbolic_shapes import ShapeEnv

import compile_attn
from compile_attn._torch.releases import TESTED, blaming_the_release

IMPORT = """
import sys
from importlib.metadata import entry_points
import torch, compile_attn
if entry_points(group="torch_dynamo_backends", name="compile_attn"):  # It is installed.
    assert not {"torch._dynamo", "torch._inductor", "sympy", "triton"} & set(sys.modules)
assert set(compile_attn.__all__) <= set(dir(compile_attn))
from torch.utils.flop_counter import FlopCounterMode
"""
FIRST_USES = {
    "in a compiled function": """
@torch.compile(backend="compile_attn", options={"backend": "aot_eager"}, fullgraph=True)
def first_uses(q):
    with compile_attn.exclude():
        q = (q @ q.mT).softmax(-1) @ q
    return compile_attn.functional.flash_attn_func((q @ q.mT).softmax(-1) @ q, q, q)

first_uses(q := torch.randn(1, 8, 2, 4))
with torch.profiler.profile() as profile:
    first_uses(q)
assert [x.name for x in profile.events()].count("compile_attn::attention") >= 2
""",
    "under a counter, after Inductor's import": """
import torch._inductor.lowering
with FlopCounterMode(display=False) as counter:
    compile_attn.functional.flash_attn_func(*torch.randn(3, 1, 8, 2, 4))
assert counter.get_total_flops() == 2 * 2 * (2 * 8 * 8 * 4)
""",
    "in a saved program": f"""
program = torch.export.load({str(Path(__file__).with_name("exported_v3.pt2"))!r})
assert "compile_attn.attention.default" in str(program.graph)
from torch._inductor import decomposition, lowering
from torch.utils.flop_counter import flop_registry
for table in (decomposition.select_decomp_table(), lowering.lowerings, flop_registry):
    assert any(str(op).removesuffix(".default") == "compile_attn.attention" for op in table)
""",
}


@pytest.mark.builds
@pytest.mark.parametrize("use", FIRST_USES)
def test_the_import_loads_no_compiler_and_the_first_use_finds_all_in_place(use):
    subprocess.run([sys.executable, "-c", IMPORT + FIRST_USES[use]], check=True)


@pytest.mark.parametrize(
    ("owner", "name"),
    [(torch._C._functorch, "peek_interpreter_stack"), (virtualized, "V")],
    ids=["attribute", "import"],
)
def test_enable_names_what_has_moved_and_changes_nothing(owner, name, monkeypatch):
    before = torch._TorchCompileInductorWrapper.__call__
    with monkeypatch.context() as patch:
        patch.delattr(owner, name)
        with pytest.raises(ImportError, match=rf"with torch 2\..*has no torch\S*\.{name}\. It is"):
            compile_attn.enable()
    assert torch._TorchCompileInductorWrapper.__call__ is before


def test_a_failed_import_blames_the_release_only_for_its_own_names():
    with pytest.raises(ImportError, match=r"does not work with.*_moved"), blaming_the_release():
        from torch._dynamo import _moved  # noqa: F401
    with pytest.raises(ModuleNotFoundError), blaming_the_release():
        import not_torch  # noqa: F401


def test_the_oldest_tested_release_can_be_installed():
    project = (Path(__file__).parents[2] / "pyproject.toml").read_text()
    assert f'"torch>={TESTED.partition(",")[0]}"' in project
    assert 'npu = ["torch_npu", "triton-ascend"]' in project


def test_inductor_tiles_a_node_whose_size_is_spelled_in_another_way():
    """As in the backward pass of BigBird on a GPU, under dynamic shapes."""
    assert torch.ops.compile_attn.attention  # The first lookup registers us with Inductor.
    env = ShapeEnv()
    s, t = (env.create_symbol(n, ConstantSource(f"size{n}")) for n in (3, 5))
    body = SimpleNamespace(sizes=([s, t + 1], []), iter_vars=["x", "y"], reduce_vars=[])
    node = SimpleNamespace(_body=body, is_reduction=lambda: False)
    with V.set_graph_handler(SimpleNamespace(sizevars=SizeVarAllocator(env))):
        pointwise, reduced = tiling_utils.get_pw_red_splits(node, s * t + s, sympy.Integer(7))
    assert pointwise == (["x", "y"], [s, t + 1]) and reduced == ([], [])
