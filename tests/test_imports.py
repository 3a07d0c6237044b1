"""Data moves one way: patterns and lowerings meet only in the Spec."""

import ast
import re
from graphlib import TopologicalSorter
from pathlib import Path

import pytest

ROOT = Path(__file__).parent.parent


def imports_in(node, for_types=True):
    """The imported names, also those inside functions."""
    if isinstance(node, ast.Import):
        yield from (alias.name for alias in node.names)
    elif isinstance(node, ast.ImportFrom):
        yield from (f"{node.module}.{alias.name}" for alias in node.names)
    elif for_types or not (isinstance(node, ast.If) and ast.unparse(node.test) == "TYPE_CHECKING"):
        for child in ast.iter_child_nodes(node):
            yield from imports_in(child, for_types)


def imported_by(folder):
    trees = (ast.parse(file.read_text()) for file in (ROOT / folder).rglob("*.py"))
    names = {name for tree in trees for name in imports_in(tree)}
    assert names
    return names


@pytest.mark.parametrize(
    ("folder", "forbidden"),
    [
        ("patterns", r"compile_attn\.(?!patterns|_ir|_torch)|triton|transformers"),
        (
            "lowerings",
            r"compile_attn\.(?!lowerings|_ir|_torch\.(host|patching))|torch\.fx|transformers",
        ),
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


def test_no_modules_import_each_other_in_a_circle():
    imports = {}
    for top in ("compile_attn", "patterns", "lowerings"):
        for file in (ROOT / top).rglob("*.py"):
            name = ".".join(file.relative_to(ROOT).with_suffix("").parts).removesuffix(".__init__")
            name = name if top == "compile_attn" else f"compile_attn.{name}"
            imports[name] = set(imports_in(ast.parse(file.read_text()), for_types=False))
    graph = {
        module: {x if x in imports else x.rpartition(".")[0] for x in names}
        for module, names in imports.items()
    }
    TopologicalSorter(graph).prepare()


def test_the_emulator_shares_no_code_with_the_product():
    source = (ROOT / "tests/npu/emulator.py").read_text()
    assert not re.search(r"(import|from) (compile_attn|tests)", source)


def test_private_torch_names_stay_in_one_package():
    files = [
        x for top in ("compile_attn", "patterns", "lowerings") for x in (ROOT / top).rglob("*.py")
    ]
    users = {x.parent.name for x in files if re.search(r"\btorch(\.\w+)*\._(?!_)", x.read_text())}
    assert users == {"_torch"}


def test_only_its_own_modules_name_a_vendor():
    """Its row in the table of lowerings does too, and so do the names that users write."""
    own = r"(lowerings|_integration)/npu/|functional/(_ascend|__init__)|lowerings/__init__"
    naming = {
        file.name: found
        for top in ("compile_attn", "patterns", "lowerings")
        for file in (ROOT / top).rglob("*.py")
        if not re.search(own, file.as_posix())
        and (found := re.findall(r"(?<![Ii])(?:npu|[Aa]scend(?!ing)|CANN)", file.read_text()))
    }
    assert naming == {"_switch.py": ["npu", "Ascend"]}  # In the description of `enable`.


@pytest.mark.parametrize("top", ["compile_attn", "patterns", "lowerings"])
def test_the_product_mocks_nothing_hooks_no_import_and_parses_no_source(top):
    assert [x for x in imported_by(top) if re.match(r"(unittest|mock|ast|dis)\b", x)] == []
    banned = r"\b(meta_path|path_hooks|__import__|getsource\w*)\b"
    assert [x.name for x in (ROOT / top).rglob("*.py") if re.search(banned, x.read_text())] == []
