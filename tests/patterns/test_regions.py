"""Sites inside checkpoints, nested regions, `cond` and loops, and the masks that reach them."""

import pytest
import torch
from torch._higher_order_ops import map as map_over
from torch._higher_order_ops import scan, while_loop
from torch.export import Dim, export
from torch.utils.checkpoint import checkpoint

import compile_attn
from compile_attn._switch import dynamo_backend
from tests import zoo
from tests.harness import ANY_LOWERING, DEVICE, check, evaluate, observe, run, slow
from tests.programs.case import Maker
from tests.stacks.test_export import ATTENTION, Wrapped, assert_same

N = 24


def attend(q, k, v, mask):
    return (q @ k.transpose(-1, -2) / 4 + mask).softmax(-1) @ v


nested = torch.compiler.nested_compile_region(attend)


def checkpointed(*args):
    return checkpoint(attend, *args, use_reentrant=False)


def in_cond(q, k, v, mask):
    return torch.cond(q.sum() < 1e6, lambda q: attend(q, k, v, mask), lambda q: q.sin(), (q,))


def in_while_loop(q, k, v, mask):
    start = torch.zeros((), dtype=torch.int64, device=q.device), q
    return while_loop(lambda n, q: n < 2, lambda n, q: (n + 1, attend(q, k, v, mask)), start)[1]


def in_scan(q, k, v, mask):
    return scan(lambda q, x: (attend(q, k, v, mask) * x, x.clone()), q, q.new_ones(2))[0]


def in_map(q, k, v, mask):
    return map_over(lambda q: attend(q, k, v, mask), torch.stack([q, q * 2])).sum(0)


REGIONS = {
    "checkpoint": lambda q, *rest: checkpointed(checkpointed(q, *rest), *rest),
    "nested": lambda q, *rest: nested(nested(q, *rest), *rest),
    "cond": in_cond,
    "while_loop": in_while_loop,
    "scan": in_scan,
    "map": in_map,
    "twice_over": lambda *args: checkpoint(checkpointed, *args, use_reentrant=False),
}


def inputs(m, n=N):
    keep = torch.arange(n, device=m.device) < torch.tensor([[n], [n - 5]], device=m.device)
    return *m.qkv(n, b=2), keep


def causal_and_padding(keep):
    i = torch.arange(keep.shape[1], device=keep.device)
    return torch.where((i <= i[:, None]) & keep[:, None, None], 0.0, -1e30)


def edited_in_place(keep):
    mask = torch.full((2, 1, N, N), -1e30, device=keep.device).triu_(1)
    mask[..., 3:].masked_fill_(~keep[:, None, None, 3:], -1e30)
    return mask


def documents(keep):
    ids = keep.long()
    return torch.where(ids[:, None, :, None] == ids[:, None, None], 0.0, -torch.inf)


def masked(region, make_mask=causal_and_padding):
    return lambda q, k, v, keep: region(q, k, v, make_mask(keep).to(q.dtype))


def fused_graph(program, **options):
    """The module that the pass leaves, after a check of its results and gradients."""
    graphs = []

    def backend(module, examples):
        graphs.append(module)
        return dynamo_backend(module, examples, None, {"backend": "aot_eager"})

    compiled = torch.compile(program, backend=backend, fullgraph=True, **options)
    for n in (N, N + 7) if options.get("dynamic") else (N,):
        got, wanted = (run(f, inputs(Maker(DEVICE, torch.float32), n)) for f in (compiled, program))
        assert_same(got, wanted)
    [module] = graphs
    return module


def nodes_of(module):
    graphs = (x.graph for x in module.modules() if isinstance(x, torch.fx.GraphModule))
    return [node for graph in graphs for node in graph.nodes]


def is_fused(module):
    nodes = nodes_of(module)
    return any(x.target is ATTENTION for x in nodes) and "softmax" not in str(
        [x.target for x in nodes]
    )


def dense_nodes(module):
    examples = ((x, x.meta.get("example_value")) for x in nodes_of(module))
    return [x for x, t in examples if isinstance(t, torch.Tensor) and t.shape[-2:] == (N, N)]


@pytest.mark.parametrize(
    ("name", "dynamic"),
    [*((x, False) for x in REGIONS), *((x, True) for x in ("checkpoint", "nested", "cond"))],
)
def test_the_site_is_fused_and_its_mask_is_a_formula(name, dynamic):
    module = fused_graph(masked(REGIONS[name]), dynamic=dynamic)
    assert is_fused(module) and not dense_nodes(module)


@pytest.mark.parametrize(
    "name", ["nested", *(pytest.param(x, marks=slow) for x in ("cond", "scan"))]
)
def test_with_inductor(name):
    observed = check(masked(REGIONS[name]), inputs, codegen=True, lowering=ANY_LOWERING)
    assert observed.ran["tiled", "backward"]


@pytest.mark.parametrize("make_mask", [edited_in_place, documents])
def test_other_masks(make_mask):
    module = fused_graph(masked(REGIONS["nested"], make_mask))
    assert is_fused(module) and not dense_nodes(module)


def test_a_mask_beside_a_view_of_it():
    def twice(q, k, v, mask, view):
        return attend(attend(q, k, v, mask), k, v, view)

    def region(q, k, v, mask):
        return checkpoint(twice, q, k, v, mask, mask.expand(-1, 3, -1, -1), use_reentrant=False)

    module = fused_graph(masked(region))
    assert is_fused(module) and not dense_nodes(module)


def edited_between(q, k, v, keep):
    mask = causal_and_padding(keep)
    out = checkpointed(q.detach(), k.detach(), v.detach(), mask)
    mask[..., 1] = -1e30
    return checkpointed(q + out, k, v, mask)


def padding_edited_since(q, k, v, keep):
    mask = causal_and_padding(keep)
    keep[:, 2] = False
    return checkpointed(q, k, v, mask)


def two_masks_for_one_body(q, k, v, keep):
    return nested(nested(q, k, v, causal_and_padding(keep)), k, v, documents(keep))


def learned(q, k, v, keep):
    return checkpointed(q, k, v, causal_and_padding(keep) + q[..., :1] * k[..., None, :, 0])


def random_mask(q, k, v, keep):
    mask = (torch.rand(N, N, device=q.device) > 0.5) * -9.0
    return checkpointed(q, k, v, mask) - checkpointed(q, k, v, mask)


def with_and_without_gradients(q, k, v, keep):
    out = nested(q, k, v, mask := causal_and_padding(keep))
    with torch.no_grad():
        again = nested(q, k, v, mask)
    return out * again


def carries_its_bias(q, k, v, keep):
    """The bias needs a gradient only from the second turn on."""

    def turn(bias, x):
        out = attend(q, k, v, bias)
        return out[..., 0][..., None, :].contiguous() * x, out

    return scan(turn, q.new_zeros(*q.shape[:2], 1, N), q.new_ones(2))[1]


@pytest.mark.parametrize(
    "program",
    [
        edited_between,
        padding_edited_since,
        two_masks_for_one_body,
        learned,
        random_mask,
        carries_its_bias,
    ],
)
def test_what_cannot_be_built_again_keeps_its_meaning(program):
    assert any(x.target is ATTENTION for x in nodes_of(fused_graph(program)))


def test_a_body_that_runs_with_and_without_gradients():
    fused_graph(with_and_without_gradients)


def test_a_region_that_is_not_fused_is_left_as_it_was():
    def unfusable(q, k, v, mask):
        return (q @ k.mT + mask).softmax(-2) @ v

    module = fused_graph(masked(lambda *x: checkpoint(unfusable, *x, use_reentrant=False)))
    assert [x.op for x in module.wrap_body_0.graph.nodes].count("placeholder") == 4
    assert "arange" not in module.wrap_body_0.code and "snapshot" not in module.code


def test_the_padding_may_be_overwritten_before_backward():
    program, grads = masked(checkpointed), []
    for function in (program, torch.compile(program, backend="compile_attn")):
        *qkv, keep = inputs(Maker(DEVICE, torch.float32))
        with observe():
            out = function(*qkv, keep)
            keep.fill_(True)
            grads.append(torch.autograd.grad(out.square().sum(), qkv))
    assert_same(*grads)


@pytest.mark.parametrize("attn", ["eager", pytest.param("sdpa", marks=slow)])
def test_checkpointed_llama_stores_no_mask(attn):
    case = zoo.build("llama", DEVICE, attn=attn)
    case.model.train().gradient_checkpointing_enable({"use_reentrant": False})
    leaves = dict(case.model.named_parameters())
    wanted = evaluate(lambda: case.output(case.model(**case.inputs)), leaves)
    compile_attn.enable("tiled")
    skipping = {"skip_fwd_side_effects_in_bwd_under_checkpoint": True}
    with observe() as observed, torch._dynamo.config.patch(skipping):
        got = evaluate(lambda: case.output(torch.compile(case.model)(**case.inputs)), leaves)
    torch.testing.assert_close(got, wanted, atol=1e-3, rtol=1e-3)
    assert observed.sites == case.sites and not observed.stores(zoo.LENGTH, zoo.LENGTH)


def under_autocast(q, k, v, mask):
    with torch.autocast(q.device.type, enabled=False):
        return attend(q, k, v, mask)


def under_no_grad(q, k, v, mask):
    with torch.no_grad():
        out = under_autocast(q, k, v, mask)
    return out * q


@pytest.mark.parametrize("region", [under_autocast, under_no_grad, in_cond])
def test_exported(region, tmp_path):
    program, n = masked(region), Dim.AUTO
    shapes = (({2: n}, {2: n}, {2: n}, {1: n}),)
    exported = export(Wrapped(program), inputs(Maker(DEVICE, torch.float32)), dynamic_shapes=shapes)
    fused = compile_attn.fuse_exported(exported, strict=True)
    assert is_fused(fused.graph_module) and not is_fused(exported.graph_module)
    torch.export.save(fused, tmp_path / "fused.pt2")
    loaded = torch.export.load(tmp_path / "fused.pt2").module()
    assert_same(*(run(f, inputs(Maker(DEVICE, torch.float32), 31)) for f in (loaded, program)))


@pytest.mark.parametrize("name", ["nested", "cond", "while_loop"])
def test_explain(name):
    report = compile_attn.explain(masked(REGIONS[name]))(*inputs(Maker(DEVICE, torch.float32)))
    [site] = report.sites
    assert site.fused and "causal" in site.features and "mask tensor" not in site.features
    assert len(site.also_in) == (name == "nested")


def energy(x, y):
    return (x * y).sin().sum()


@pytest.mark.parametrize(
    "gradient", [torch.func.grad(energy), torch.vmap(torch.func.grad(energy))], ids=["grad", "vmap"]
)
def test_a_gradient_elsewhere_in_the_graph(gradient):
    def program(q, k, v):
        return attend(gradient(attend(q, k, v, 0), v), k, v, 0)

    assert check(program, lambda m: m.qkv(N), dynamic=True).sites == 2


def test_auto_leaves_only_the_site_that_may_be_differentiated_twice():
    def program(q, k, v):
        return torch.func.grad(lambda q: attend(q, k, v, 0).square().sum())(attend(q, k, v, 0))

    assert check(program, lambda m: m.qkv(N)).sites == 2
    compile_attn.disable()
    sites = compile_attn.explain(program)(*Maker(DEVICE, torch.float32).qkv(N)).sites
    assert [x.reason and x.reason.code for x in sites] == [None, "derivative"]
