"""The caller may overwrite, before backward, whatever eager's backward does not read."""

import math

import pytest
import torch
import torch.nn.functional as F
from torch.utils.checkpoint import checkpoint

import compile_attn
from tests.harness import DEVICE, check, observe
from tests.programs.case import Maker, grid, logits

LENGTH = 45


def added(q, k, v, x):
    return (logits(q, k) + x).softmax(-1) @ v


def compared(q, k, v, x):
    return logits(q, k).masked_fill(x[:LENGTH, :LENGTH] < -0.5, -math.inf).softmax(-1) @ v


def inverted(q, k, v, x):
    return logits(q, k).masked_fill(~x, -1e9).softmax(-1) @ v


def given_to_sdpa(q, k, v, x):
    return F.scaled_dot_product_attention(q, k, v, x)


def sink(q, k, v, x):
    s = logits(q, k)
    return torch.cat([s, x.expand(*s.shape[:-1], -1)], -1).softmax(-1)[..., :LENGTH] @ v


def table(q, k, v, x):
    i, j = grid(s := logits(q, k))
    return (s + x[(i - j).abs() // 2 + j % 2]).softmax(-1) @ v


def repeated_keys(q, k, v, x):
    keys = x.repeat_interleave(3, 1)
    return logits(q, keys).softmax(-1) @ keys


def memory_by_token(q, k, v, x):
    keys = x.unflatten(2, (3, 32)).transpose(1, 2)
    return logits(q, keys).softmax(-1) @ keys


def memory_of_a_teacher_too(q, k, v, x):
    keys = x.unflatten(2, (3, 32)).transpose(1, 2)
    return memory_by_token(q, k, v, x) - F.scaled_dot_product_attention(k.detach(), keys, keys)


def only_the_values_train(q, k, v, x):
    return logits(q.detach(), x).softmax(-1) @ v


def keys_to_sdpa_with_no_kernel(q, k, v, x):
    i, j = grid(logits(q, k))
    return F.scaled_dot_product_attention(q, x[1], v[..., :7], j <= i)


def relative_keys(q, k, v, table, places):
    return added(q, k, v, torch.einsum("bhid,ijd->bhij", q, table[places]) / 6)


def table_of_relative_keys(q, k, v, x):
    i, j = grid(logits(q, k))
    return relative_keys(q, k, v, x, (i - j).clamp(-3, 3))


def places_of_relative_keys(q, k, v, x):
    return relative_keys(q, k, v, k[0, 0, :7].detach() * 2, x)


CASES = {
    "padding": (added, lambda m: m.randn(LENGTH, grad=False)),
    "dense": (added, lambda m: m.randn(LENGTH, LENGTH, grad=False)),
    "learned": (added, lambda m: m.randn(3, LENGTH, LENGTH)),
    "learned by key": (added, lambda m: m.randn(3, 1, LENGTH)),
    "compared": (compared, lambda m: m.randn(64, 64, grad=False)),
    "boolean": (inverted, lambda m: m.keep(2, 1, LENGTH, LENGTH)),
    "boolean, to sdpa": (given_to_sdpa, lambda m: m.keep(LENGTH, LENGTH)),
    "sink": (sink, lambda m: m.randn(3, 1, 1)),
    "sinks": (sink, lambda m: m.randn(3, 1, 2)),
    "table": (table, lambda m: m.randn(LENGTH)),
    "copied keys": (repeated_keys, lambda m: m.randn(2, 1, LENGTH, 32)),
    "memory by token": (memory_by_token, lambda m: m.randn(2, LENGTH, 96, grad=False)),
    "shared memory": (memory_of_a_teacher_too, lambda m: m.randn(2, LENGTH, 96, grad=False)),
    "memory that heads share": (
        lambda q, k, v, x: logits(q, x[:, None]).softmax(-1) @ v,
        lambda m: m.randn(2, LENGTH, 32, grad=False),
    ),
    "frozen keys": (only_the_values_train, lambda m: m.randn(2, 3, LENGTH, 32, grad=False)),
    "keys, to sdpa": (
        keys_to_sdpa_with_no_kernel,
        lambda m: m.randn(2, 2, 3, LENGTH, 32, grad=False),
    ),
    "relative keys": (table_of_relative_keys, lambda m: m.randn(7, 32, grad=False)),
    "their places": (places_of_relative_keys, lambda m: m.keep(LENGTH, LENGTH) * 5),
    "mapped": (torch.vmap(added), lambda m: m.randn(2, LENGTH, LENGTH, grad=False)),
}


def gradients(function, make_tensor, overwrite):
    m = Maker(DEVICE, torch.float32)
    qkv, x = m.qkv(), make_tensor(m)
    out = function(*qkv, x)
    overwrite(x)
    leaves = [each for each in (*qkv, x) if each.requires_grad]
    return torch.autograd.grad(out.square().sum(), leaves, materialize_grads=True)


def in_place(x):
    x.detach().zero_()


def unseen(x):
    """As through NumPy: autograd cannot tell."""
    x.data.zero_()


def assert_as_eager(program, make_tensor, codegen=False, **options):
    compile_attn.enable()
    with observe(codegen) as observed:
        compiled = torch.compile(program, fullgraph=True, **options)
        for overwrite in (in_place, unseen):
            found = (gradients(x, make_tensor, overwrite) for x in (compiled, program))
            torch.testing.assert_close(*found, atol=2e-4, rtol=2e-4)
    assert observed.sites


@pytest.mark.parametrize("name", CASES)
def test_overwriting_an_input(name):
    assert_as_eager(*CASES[name])


@pytest.mark.parametrize("name", ["dense", "boolean"])
def test_in_generated_code_with_dynamic_sizes(name):
    assert_as_eager(*CASES[name], codegen=True, dynamic=True)


@pytest.mark.builds
@pytest.mark.parametrize("name", ["memory by token", "their places", "mapped"])
def test_in_generated_code_where_views_have_no_version(name):
    assert_as_eager(*CASES[name], codegen=True)


@pytest.mark.builds
@pytest.mark.parametrize("dtype", [torch.float32, torch.float64], ids=str)
def test_an_activation_that_only_matmul_copies_is_watched(dtype):
    def program(q, k, v, x):
        return logits(q.to(dtype), k.to(dtype)).float().softmax(-1) @ x.transpose(1, 2)

    compile_attn.enable()
    with observe(codegen=True), pytest.raises(RuntimeError, match="modified by an inplace"):
        gradients(torch.compile(program), lambda m: m.randn(2, LENGTH, 3, 32), in_place)


@pytest.mark.parametrize("by_sdpa", [False, True])
def test_frozen_keys_that_eager_keeps_are_not_copied(by_sdpa):
    def program(q, k, v):
        i, j = grid(s := logits(q, k))
        if by_sdpa:
            return F.scaled_dot_product_attention(q, k, v, j <= i)
        return s.softmax(-1) @ v

    q, k, v = Maker(DEVICE, torch.float32).qkv()
    compile_attn.enable()
    with observe() as observed:
        torch.compile(program)(q, k.detach(), v.detach())
    assert observed.sites == 1 and not observed.calls("snapshot")


@pytest.mark.parametrize(
    ("attend", "shape", "grad"),
    [(added, (LENGTH, LENGTH), False), (memory_by_token, (2, LENGTH, 96), True)],
)
def test_overwriting_what_the_graph_returns(attend, shape, grad):
    def program(q, k, v, x):
        return attend(q, k, v, made := x.cumsum(-1) / 9), made

    def gradient(function):
        m = Maker(DEVICE, torch.float32)
        qkv = m.qkv()
        out, made = function(*qkv, m.randn(*shape, grad=grad))
        made.zero_()
        return torch.autograd.grad(out.square().sum(), qkv, materialize_grads=True)

    compile_attn.enable()
    with observe():
        torch.testing.assert_close(
            gradient(torch.compile(program)), gradient(program), atol=2e-4, rtol=2e-4
        )


def saved_bytes(layer, mask, layers=3):
    """What backward keeps of the mask, beyond the caller's own tensor."""

    def model(q, k, v, mask):
        for _ in range(layers):
            q = layer(q, k, v, mask)
        return q

    def total(mask):
        storages = {}

        def note(x):
            storages[x.untyped_storage().data_ptr()] = x.untyped_storage().nbytes()
            return x

        qkv = Maker(DEVICE, torch.float32).qkv(mask.shape[-1], b=1, h=2, d=4)
        with observe(), torch.autograd.graph.saved_tensors_hooks(note, lambda x: x):
            torch.compile(model, fullgraph=True)(*qkv, mask)
        storages.pop(mask.untyped_storage().data_ptr(), None)
        return sum(storages.values())

    compile_attn.enable()
    return total(mask) / mask.shape[-1] ** 2


def test_layers_share_one_copy_and_an_expanded_tensor_stays_small():
    bias = torch.randn(1024, 1024, device=DEVICE).expand(1, 2, -1, -1)
    assert saved_bytes(added, bias) == pytest.approx(4, abs=0.4)


@pytest.mark.parametrize("dtype", [torch.bool, torch.float32], ids=str)
def test_a_mask_is_kept_as_bits(dtype):
    def layer(q, k, v, keep):
        return logits(q, k).masked_fill(keep == 0, -math.inf).softmax(-1) @ v

    keep = torch.ones(2048, 2048, dtype=dtype, device=DEVICE).tril().expand(1, 2, -1, -1)
    assert saved_bytes(layer, keep) == pytest.approx(1 / 8, abs=0.2)


def test_bits_of_a_dynamic_length_take_no_reduction():
    """On a GPU, torch 2.11's Inductor failed on it."""

    def layer(q, k, v, keep):
        return logits(q, k).masked_fill(~keep, -math.inf).softmax(-1) @ v

    def inputs(m):
        return *m.qkv(45), m.keep(45, 45)

    observed = check(layer, inputs, dynamic=True, codegen=DEVICE == "cuda")
    [forward] = observed.graphs
    targets = {node.target for node in forward.nodes}
    assert torch.ops.aten.bitwise_and.Tensor in targets
    assert torch.ops.aten.sum.dim_IntList not in targets


def checkpointed(*inputs):
    return checkpoint(added, *inputs, use_reentrant=False)


@pytest.mark.parametrize("program", [checkpointed, given_to_sdpa])
def test_what_eager_reads_again_is_not_copied_and_is_still_watched(program):
    assert saved_bytes(program, torch.randn(1024, 1024, device=DEVICE)) < 0.5
    make_tensor = lambda m: m.randn(LENGTH, 48, grad=False)[:, :LENGTH]  # noqa: E731
    for function in (program, torch.compile(program)):
        with observe(), pytest.raises(RuntimeError, match="modified by an inplace operation"):
            gradients(function, make_tensor, in_place)
