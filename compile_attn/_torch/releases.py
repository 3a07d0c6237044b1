"""Says so clearly when a release of PyTorch has moved a private name."""

from __future__ import annotations

import ast
import pkgutil
import re
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import torch

TESTED = "2.11, 2.13 and 2.16"


class UnknownRelease(ImportError):
    def __init__(self, cause: str) -> None:
        super().__init__(
            f"compile_attn does not work with torch {torch.__version__}: {cause}. It is tested with"
            f" torch {TESTED}. Install one of those, or a newer compile_attn."
        )


@contextmanager
def blaming_the_release() -> Iterator[None]:
    """Turn a name that is missing while our modules import into an error about the release."""
    try:
        yield
    except (ImportError, AttributeError) as error:
        if isinstance(error, UnknownRelease) or not re.search(r"'torch[.']", str(error)):
            raise
        raise UnknownRelease(str(error)) from error


def require_names(*modules: str) -> None:
    """Check now the names that these modules of `_torch` look up later, while compiling."""
    names = {name for module in modules for name in _names_in(module)}
    if missing := sorted(name for name in names if not _exists(name)):
        outermost = [x for x in missing if x.rpartition(".")[0] not in missing]
        raise UnknownRelease(f"it has no {', '.join(outermost)}")


def _names_in(module: str) -> Iterator[str]:
    for node in ast.walk(ast.parse(Path(__file__).with_name(f"{module}.py").read_bytes())):
        if isinstance(node, ast.ImportFrom):
            found = [f"{node.module}.{alias.name}" for alias in node.names]
        else:
            found = [ast.unparse(node)] if isinstance(node, ast.Attribute) else []
        yield from (name for name in found if re.fullmatch(r"torch(\.\w+)+", name))


def _exists(name: str) -> bool:
    try:
        pkgutil.resolve_name(name)
    except (ImportError, AttributeError):
        return False
    return True
