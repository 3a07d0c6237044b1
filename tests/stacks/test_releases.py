"""The import is light, and an unknown release of PyTorch is named as the cause."""

import subprocess
import sys

import pytest
import torch
from torch._inductor import virtualized

import compile_attn
from compile_attn._torch.releases import blaming_the_release


def test_the_import_loads_no_compiler_and_all_still_works():
    script = """
import sys
import torch, compile_attn
assert not {"torch._dynamo", "torch._inductor", "sympy", "triton"} & set(sys.modules)
assert set(compile_attn.__all__) <= set(dir(compile_attn))

@torch.compile(backend="compile_attn", options={"backend": "aot_eager"}, fullgraph=True)
def first_uses(q):
    with compile_attn.exclude():
        q = (q @ q.mT).softmax(-1) @ q
    return compile_attn.functional.flash_attn_func((q @ q.mT).softmax(-1) @ q, q, q)

from torch.utils.flop_counter import flop_registry
first_uses(q := torch.randn(1, 8, 2, 4))
with torch.profiler.profile() as profile:
    first_uses(q)
assert [x.name for x in profile.events()].count("compile_attn::attention") >= 2
assert torch.ops.compile_attn.attention in flop_registry
"""
    subprocess.run([sys.executable, "-c", script], check=True)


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
