"""Data moves one way: patterns and lowerings meet only in the Spec."""

import ast
import re
from pathlib import Path

import pytest

ROOT = Path(__file__).parent.parent


def imported_by(folder):
    names = set()
    for file in (ROOT / folder).rglob("*.py"):
        for node in ast.walk(ast.parse(file.read_text())):
            if isinstance(node, ast.Import):
                names |= {alias.name for alias in node.names}
            elif isinstance(node, ast.ImportFrom):
                names |= {f"{node.module}.{alias.name}" for alias in node.names}
    assert names
    return names


@pytest.mark.parametrize(
    ("folder", "forbidden"),
    [
        ("patterns", r"compile_attn\.(?!patterns|_ir|_torch)|triton|transformers"),
        ("lowerings", r"compile_attn\.(?!lowerings|_ir|_torch\.host)|torch\.fx|transformers"),
        ("lowerings/tiled", r".*(triton|npu\b)"),
        ("compile_attn/functional", r"compile_attn\.(?!functional|lowerings$|_ir|_torch)"),
        (
            "compile_attn/_integration",
            r"compile_attn\.(?!_integration|patterns|lowerings|_ir|_torch)",
        ),
        ("compile_attn/_torch", r"compile_attn\.(?!_torch)"),
        ("compile_attn/_ir", r"compile_attn\.(?!_ir)|torch\.fx|triton"),
    ],
)
def test_direction(folder, forbidden):
    assert [name for name in imported_by(folder) if re.match(forbidden, name)] == []


def test_the_emulator_shares_no_code_with_the_product():
    source = (ROOT / "tests/npu/emulator.py").read_text()
    assert not re.search(r"(import|from) (compile_attn|tests)", source)


def test_private_torch_names_stay_in_one_package():
    files = [
        x for top in ("compile_attn", "patterns", "lowerings") for x in (ROOT / top).rglob("*.py")
    ]
    users = {x.parent.name for x in files if re.search(r"\btorch(\.\w+)*\._(?!_)", x.read_text())}
    assert users == {"_torch"}
