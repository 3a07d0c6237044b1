"""An index that is out of range raises as in eager, although the fused call does the indexing."""

import math
import subprocess
import sys

import pytest
import torch
import torch.nn.functional as F

import compile_attn
from tests import harness
from tests.harness import DEVICE, observe
from tests.programs.case import Maker, grid, logits

LENGTH, SIZE = 40, 24
PROGRAMS = {}


def program(good, *bad):
    """The function takes q, k, v, a table of SIZE, and integers that these make from an arange."""

    def register(function):
        PROGRAMS[function.__name__] = function, good, bad
        return function

    return register


def biased(q, k, v, bias):
    return (logits(q, k) + bias).softmax(-1) @ v


@program(lambda n: n % SIZE, lambda n: n % (SIZE + 1), lambda n: -(n % (SIZE + 1)))
def distance(q, k, v, table, p):
    return biased(q, k, v, table[(p[:, None] - p).abs()])


@program(lambda n: n % 12, lambda n: n % 13)
def difference_that_may_wrap_around(q, k, v, table, p):
    return biased(q, k, v, table[2 * p[:, None] - 2 * p - 1])


@program(lambda n: n % 12, lambda n: n % 13)
def embedded(q, k, v, table, p):
    return biased(q, k, v, F.embedding(p[:, None] - p + 11, table[:, None])[..., 0])


@program(lambda n: n % 5, lambda n: n % 6)
def product(q, k, v, table, p):
    return biased(q, k, v, table[p[:, None] * p])


@program(lambda n: n * 0 + 4, lambda n: n * 0 + 5)
def by_distance_alone(q, k, v, table, p):
    i, j = grid(logits(q, k))
    return biased(q, k, v, table[(i - j).abs() // 2 + p[0]])


@program(lambda n: n % SIZE - SIZE, lambda n: n % SIZE + 1, lambda n: n % SIZE - SIZE - 1)
def rows_of_a_cache(q, k, v, table, p):
    k, v = (x[:, :, :SIZE][:, :, p] for x in (k, v))
    return logits(q[:, :, :1], k).softmax(-1) @ v


@program(lambda n: n % SIZE, lambda n: n % SIZE + 1, lambda n: n % SIZE - 1)
def selected_for_each_query(q, k, v, table, p):
    keys = k[0, 0, :SIZE].index_select(0, torch.stack([p, p.flip(0)], 1).flatten())
    keys = keys.view(LENGTH, 2, -1)
    weights = torch.einsum("bhid,ijd->bhij", q, keys).softmax(-1)
    return torch.einsum("bhij,ijd->bhid", weights, keys)


@program(lambda n: n, lambda n: n + 1, lambda n: n - 1)
def scattered(q, k, v, table, p):
    keep = torch.zeros(LENGTH, LENGTH, dtype=torch.bool)
    keep = keep.scatter(-1, torch.stack([p, p.flip(0)], 1), True)
    return logits(q, k).masked_fill(~keep, -math.inf).softmax(-1) @ v


@program(lambda n: n % SIZE, lambda n: n % (SIZE + 1))
def advanced_afterwards(q, k, v, table, p):
    p = p + 0
    bias = table[(p[:, None] - p).abs()]
    out = biased(q, k, v, bias)
    p += 100 * torch.arange(LENGTH)
    return out + p[0]


def inputs(make_integers):
    m = Maker("cpu", torch.float32)
    return (
        *m.qkv(LENGTH, b=1, grad=False),
        m.randn(SIZE, grad=False),
        make_integers(torch.arange(LENGTH)),
    )


def check(name, codegen=False, **options):
    function, good, bad = PROGRAMS[name]
    compile_attn.enable("tiled")
    with observe(codegen) as observed:
        compiled = torch.compile(function, fullgraph=True, **options)
        torch.testing.assert_close(compiled(*inputs(good)), function(*inputs(good)))
        for wrong in bad:
            with pytest.raises((IndexError, RuntimeError)):
                function(*inputs(wrong))
            with pytest.raises(RuntimeError, match="index out of range"):
                compiled(*inputs(wrong))
    assert observed.sites == 1
    return observed


@pytest.mark.parametrize("name", PROGRAMS)
def test_it_raises_and_takes_linear_memory_where_it_can(name):
    assert check(name).stores(LENGTH, LENGTH) == (name == "product")


@pytest.mark.parametrize("name", ["distance", "rows_of_a_cache"])
def test_in_generated_code_with_dynamic_sizes(name):
    check(name, codegen=True, dynamic=True)


def checks_in(function, *given, **options):
    compile_attn.enable("tiled")
    with observe() as observed:
        torch.compile(function, **options)(*given)
    [graph] = observed.graphs
    return sum(node.target is torch.ops.aten._assert_async.msg for node in graph.nodes)


def test_indices_that_cannot_be_out_of_range_are_not_checked():
    def clamped(q, k, v, table, p):
        i, j = grid(logits(q, k))
        wide = table.repeat(4)
        return biased(q, k, v, table[(p[:, None] - p).clamp(-5, 5) + 5] + wide[i - j + LENGTH])

    assert checks_in(clamped, *inputs(lambda n: n)) == 0


def test_layers_share_their_checks():
    def twice(q, *rest):
        return distance(distance(q, *rest), *rest)

    given = inputs(lambda n: n % SIZE)
    assert checks_in(twice, *given) == checks_in(distance, *given) > 0


def test_a_length_that_outgrows_its_table():
    def relative(q, k, v, table):
        i, j = grid(logits(q, k))
        return biased(q, k, v, table[(i - j).abs()])

    compile_attn.enable("tiled")
    m, compiled = Maker("cpu", torch.float32), torch.compile(relative, dynamic=True)
    with observe():
        compiled(*m.qkv(20, grad=False), m.randn(SIZE, grad=False))
        with pytest.raises((IndexError, RuntimeError), match="out of"):
            compiled(*m.qkv(SIZE + 1, grad=False), m.randn(SIZE, grad=False))


def test_a_declared_range_of_lengths_may_pass_the_table():
    def relative(q, k, v, table):
        i, j = grid(logits(q, k))
        return biased(q, k, v, table[(i - j).abs()])

    def ranged(m):
        for x in (qkv := m.qkv(20)):
            torch._dynamo.mark_dynamic(x, 2, min=4, max=4 * SIZE)
        return *qkv, m.randn(SIZE)

    assert harness.check(relative, ranged).sites == 1


def test_a_split_of_the_keys_narrows_no_declared_range():
    def program(q, k, v):
        return logits(q, k.repeat_interleave(2, 2)).softmax(-1) @ v.repeat(1, 1, 2, 1)

    def ranged(m):
        for x in (qkv := m.qkv(11, 14))[1:]:
            torch._dynamo.mark_dynamic(x, 2, min=2, max=64)
        return qkv

    assert harness.check(program, ranged).sites == 1


@pytest.mark.skipif(DEVICE != "cuda", reason="needs a GPU")
def test_a_gpu_asserts():
    """In a process of its own, since that ends its use of the card."""
    script = f"""if True:
        import torch, compile_attn
        from {__name__} import distance, inputs
        compile_attn.enable("triton")
        torch.compile(distance)(*(x.cuda() for x in inputs(lambda n: n))).cpu()
    """
    ended = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)
    assert ended.returncode != 0
    assert "index out of range" in ended.stdout + ended.stderr
