"""Specs as JSON. A call carries its whole Spec, since compiled graphs outlive the process."""

from __future__ import annotations

import dataclasses
import json
from collections.abc import Callable
from functools import lru_cache
from typing import Any, TypeVar, get_type_hints

import torch

from compile_attn._ir.expr import LOADS, Expr, compute_dtype, const, node, walk
from compile_attn._ir.ops import OPS
from compile_attn._ir.spec import AXES, BlockMaskSpec, Cache, Lookup, Slot, Spec

VERSION = 4
_READABLE = (1, 2, 3, 4)  # The later ones added `lookup`, the residual and more flags.

# Fields that are stored under another name.
_STORED_AS = {"keeps_residual": "keeps_remainder", "masked": "hidden", "unmasked": "clear"}
_FIELD_OF = {stored: field for field, stored in _STORED_AS.items()}

_PARTS: dict[str, Callable[..., Any]] = {"lookup": Lookup, "cache": Cache}

_Loaded = TypeVar("_Loaded")
_DTYPES = {str(x).removeprefix("torch."): x for x in vars(torch).values() if type(x) is torch.dtype}


@lru_cache(maxsize=1024)
def dumps(spec: Spec | BlockMaskSpec) -> str:
    document = {"version": VERSION, **_document(spec)}
    return json.dumps(document, separators=(",", ":"), default=_encode)


def _document(part: Spec | BlockMaskSpec | Lookup | Cache) -> dict[str, Any]:
    """The JSON object of a dataclass: the nodes of its formulas, their roots, and its flags."""
    fields = {
        _STORED_AS.get(x.name, x.name): getattr(part, x.name) for x in dataclasses.fields(part)
    }
    formulas = {name: x for name, x in fields.items() if isinstance(x, Expr)}
    numbers = {x: n for n, x in enumerate(walk(*formulas.values()))}
    return {
        "nodes": [[x.op, x.dtype, x.value, *(numbers[arg] for arg in x.args)] for x in numbers],
        "formulas": {name: numbers[x] for name, x in formulas.items()},
        "flags": {name: x for name, x in fields.items() if name not in formulas},
    }


@lru_cache(maxsize=1024)
def load_spec(text: str) -> Spec:
    return _load(Spec, text)


@lru_cache(maxsize=1024)
def load_block_mask_spec(text: str) -> BlockMaskSpec:
    return _load(BlockMaskSpec, text)


def _encode(x: torch.dtype | Lookup | Cache) -> Any:
    return str(x).removeprefix("torch.") if isinstance(x, torch.dtype) else _document(x)


def _load(kind: Callable[..., _Loaded], text: str) -> _Loaded:
    try:
        document = json.loads(text)
        if (version := document["version"]) not in _READABLE:
            raise ValueError(f"it has version {version}, and this release reads up to {VERSION}")
        return _restore(kind, document)
    except (ValueError, LookupError, TypeError, AttributeError, ArithmeticError) as error:
        raise ValueError(f"compile_attn cannot read this attention spec: {error}") from error


def _restore(kind: Callable[..., _Loaded], document: dict[str, Any]) -> _Loaded:
    nodes: list[Expr] = []
    for op, dtype, value, *args in document["nodes"]:
        nodes.append(_parse(op, _DTYPES[dtype], value, [nodes[_count(n)] for n in args]))
        _check(nodes[-1])
    formulas = {name: nodes[n] for name, n in document["formulas"].items()}
    flags = {name: _flag(name, x) for name, x in document["flags"].items()}
    restored = kind(**_by_field(formulas), **_by_field(flags))
    for name, expected in get_type_hints(kind).items():
        if not isinstance(getattr(restored, name), expected):
            raise TypeError(f"its {name} has the wrong type")
    return restored


def _by_field(stored: dict[str, Any]) -> dict[str, Any]:
    return {_FIELD_OF.get(name, name): x for name, x in stored.items()}


def _flag(name: str, flag: Any) -> Any:
    if isinstance(flag, dict):
        return _restore(_PARTS[name], flag)
    return flag if flag is None or isinstance(flag, int) else _DTYPES[flag]


def _parse(op: str, dtype: torch.dtype, value: Any, args: list[Expr]) -> Expr:
    """One node, validated. Kernel source is printed from it, so no text passes unchecked."""
    if op == "const":
        return const(value, dtype)
    if op in LOADS:
        return node(op, dtype, args, Slot(_count(value[0]), bool(value[1])))
    if op == "size":
        return node(op, dtype, value=_count(value))
    if op == "index" and value in AXES:
        return node(op, dtype, value=value)
    if op == "narrow":
        return node(op, dtype, args, _DTYPES[value])
    if op in OPS or op in ("cast", "product", "stored"):
        return node(op, dtype, args)
    raise ValueError(f"unknown operator {op!r} with value {value!r}")


def _count(number: Any) -> int:
    if type(number) is not int or number < 0:
        raise ValueError(f"{number!r} is no place in a list")
    return number


def _check(x: Expr) -> None:
    """Raise unless a node has a compute type and the right arguments."""
    if x.dtype != compute_dtype(x.dtype):
        raise ValueError(f"nothing is computed in {x.dtype}")
    if x.op in LOADS:
        is_sound = all(arg.dtype == torch.int64 for arg in x.args)
        is_sound &= x.op == "gather" or all(arg.op == "index" for arg in x.args)
    else:
        arity = OPS[x.op].form.count("{}") if x.op in OPS else x.op in ("cast", "narrow")
        is_sound = len(x.args) == arity
    if not is_sound:
        raise ValueError(f"{x.op!r} has the wrong arguments")
