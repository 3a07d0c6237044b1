"""What a command gives back, and how it reports progress and failure."""

from __future__ import annotations

import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import torch


@dataclass(frozen=True)
class Result:
    """What a command found, as text and as JSON, and whether it exits with status 0."""

    text: str
    document: dict[str, Any]
    passed: bool


class CommandError(Exception):
    """A failure whose message, of one line, is all that the user sees."""


def first_line(error: BaseException) -> str:
    """An error's type and the start of its message."""
    lines = [" ".join(line.split()) for line in str(error).splitlines() if line.strip()]
    # A first line that ends in a colon only announces the cause.
    text = " ".join(lines[: 2 if lines and lines[0].endswith(":") else 1])
    return f"{type(error).__name__}: {text[:300]}".removesuffix(": ")


def is_out_of_memory(error: BaseException) -> bool:
    """Whether memory ran out. On a CPU, PyTorch raises a plain RuntimeError for that."""
    kinds = (MemoryError, torch.OutOfMemoryError)
    return isinstance(error, kinds) or "can't allocate memory" in str(error)


@contextmanager
def progress(doing: str) -> Iterator[None]:
    print(f"{doing} ...", file=sys.stderr, flush=True)
    start = time.monotonic()
    yield
    if (seconds := time.monotonic() - start) > 5:
        print(f"  took {seconds:.0f} s", file=sys.stderr, flush=True)
