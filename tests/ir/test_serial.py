"""A Spec survives as text, and text that is no Spec is refused."""

import json
import math

import pytest
import torch

from compile_attn._ir.expr import const, index, narrow, node, where
from compile_attn._ir.serial import dumps, load_spec
from compile_attn._ir.spec import Slot, Spec

F32 = torch.float32
i, j, product = index("i"), index("j"), node("product", F32)
SPEC = Spec(
    narrow(product + where(j <= i, const(0, F32), -math.inf), torch.float16),
    node("read", F32, [j], Slot(0, True)),
    True,
)


def test_a_spec_survives_as_text():
    assert load_spec(dumps(SPEC)) == SPEC


def test_version_1_still_loads():
    text = (
        '{"version":1,"nodes":[["product","float32",null],["const","float32",0.5],'
        '["mul","float32",null,0,1],["const","float32",1.0]],"formulas":{"score":2,"weight":3},'
        '"flags":{"has_sink":false,"empty_rows_are_zero":true,"heads_last":false,"writes_twice":false}}'
    )
    assert load_spec(text) == Spec(product * 0.5, const(1, F32), empty_rows_are_zero=True)


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        ({"version": 5}, "version 5"),
        ({"nodes": [["index", "int64", "i; import os"]]}, "unknown operator"),
        ({"nodes": [["const", "float32", "exit()"]]}, "cannot read"),
        ({"nodes": []}, "cannot read"),
        ({"flags": {"colour": True}}, "colour"),
        ({"flags": {"has_sink": "float32"}}, "has_sink has the wrong type"),
        ({"flags": []}, "cannot read"),
        ({"nodes": [["const", "int64", float("inf")]]}, "cannot read"),
        ({"nodes": [["size", "int64", "0]; import os; [0"]]}, "no place in a list"),
        ({"nodes": [["read", "float32", [-1, False]]]}, "no place in a list"),
        ({"nodes": [["product", "float16", None]]}, "nothing is computed in"),
        ({"nodes": [["product", "float32", None], ["add", "float32", None, 0]]}, "arguments"),
        ({"nodes": [["size", "int64", 0], ["read", "float32", [0, False], 0]]}, "arguments"),
    ],
)
def test_a_bad_spec_is_refused_with_its_cause(change, cause):
    with pytest.raises(ValueError, match=cause):
        load_spec(json.dumps(json.loads(dumps(SPEC)) | change))


@pytest.mark.parametrize("text", ["", "[]", "7", dumps(SPEC)[:-9]])
def test_other_text_is_no_spec(text):
    with pytest.raises(ValueError, match="cannot read"):
        load_spec(text)
