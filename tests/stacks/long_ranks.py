"""What each rank checks of context parallelism. A check compares with one process.

python -m tests.stacks.long_ranks RANKS FOLDER [PATTERN]
"""

import gc
import re
import sys
import warnings
from contextlib import contextmanager
from datetime import timedelta
from functools import cache, partial
from itertools import accumulate, product
from pathlib import Path
from unittest import mock

import torch
import torch.distributed as dist
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import DTensor, Replicate, Shard, distribute_tensor
from torch.distributed.tensor.experimental import (
    context_parallel,
    implicit_replication,
    register_sharding,
)
from torch.distributed.tensor.experimental._context_parallel import _attention as ring
from torch.utils._python_dispatch import TorchDispatchMode

import compile_attn
from compile_attn._integration.fuse import fuse_attention
from compile_attn.lowerings.tiled import strips
from compile_attn.patterns.meshes import strategies
from compile_attn.patterns.meshes.strategies import AllToAll, Gather, Halo, SplitKV, Striped
from tests.harness import RUNS_ALL, assert_agree, cotangent, observe
from tests.programs import case
from tests.programs.case import Maker
from tests.stacks import long_programs as programs

CPU_KERNEL = torch.ops.aten._scaled_dot_product_flash_attention_for_cpu.default
SHORT, LONG = 38, 643  # Neither divides among four ranks. Stripes need 128 rows for each.
CHECKS = {}  # By the number of ranks, and then by name.


def add(ranks, check, *args, slow=True, **options):
    words = [check, *args, *(f"{key}={_name(x)}" for key, x in options.items())]
    if RUNS_ALL or not slow:
        named = CHECKS.setdefault(ranks, {})
        named[" ".join(map(_name, words))] = partial(check, *args, **options)


def _name(x):
    return getattr(x, "__name__", str(x))


@cache
def mesh_of(dimensions):
    return init_device_mesh("cpu", (2, 2) if dimensions == 2 else (dist.get_world_size(),))


def spread(inputs, split):
    """The inputs as DTensors. `split` has a letter of their layouts for each mesh dimension."""
    return [
        distribute_tensor(
            x.detach(),
            mesh_of(len(split)),
            [Shard(layout.index(x)) if x in layout and x != "." else Replicate() for x in split],
            src_data_rank=None,
        ).requires_grad_(x.requires_grad)
        for x, layout in inputs
    ]


def plain(inputs):
    return [x for x, _ in inputs]


def results(program, tensors):
    """The whole outputs and gradients, and the outputs' placements."""
    outs = program(*tensors)
    outs = outs if isinstance(outs, tuple) else (outs,)
    found, leaves = list(map(whole, outs)), [x for x in tensors if x.requires_grad]
    if torch.is_grad_enabled():
        seeds = [cotangent(x, n) for n, x in enumerate(found)]
        found += map(whole, torch.autograd.grad(found, leaves, seeds))
    return found, [getattr(x, "placements", None) for x in outs]


def whole(x):
    return x.full_tensor() if isinstance(x, DTensor) else x


@contextmanager
def choosing(kind=None):
    """Yields the strategies that are chosen. A `kind` is taken whatever it costs."""
    chosen, choose = [], strategies.choose

    def spy(problem):
        forced = [x for x in strategies.candidates(problem) if type(x) is kind]
        chosen.append(forced[0] if forced else choose(problem))
        return chosen[-1]

    with mock.patch.object(strategies, "choose", spy):
        yield chosen


class Compiler:
    """Fuses, and runs the graph as it is or through a further stage: "aot" or "inductor".

    The stage "triton" runs it as it is, with the kernels in Triton's interpreter.
    """

    def __init__(self, stage=None):
        self.stage, self.placements, self.graphs = stage, [], 0

    def __call__(self, module, inputs):
        outputs = module.graph.output_node().all_input_nodes
        self.placements = [getattr(x.meta["example_value"], "placements", None) for x in outputs]
        outcomes = fuse_attention(module, "triton" if self.stage == "triton" else "tiled")
        assert outcomes and all(x.call for x in outcomes), [x.refusal for x in outcomes]
        self.module, self.graphs = module, self.graphs + 1
        name = {"aot": "aot_eager", "inductor": "inductor"}.get(self.stage, "eager")
        return torch._dynamo.lookup_backend(name)(module, inputs)


def inputs_of(program, n, dtype=torch.float32, **sizes):
    return program.inputs(Maker("cpu", dtype), n, **sizes)


def agrees(program, kind, n=SHORT, split="n", stage=None, forced=True, train=True, **sizes):
    """The site is fused by this kind of strategy, and equals one process.

    Several lengths share one graph.
    """
    lengths, compiler = n if isinstance(n, tuple) else (n,), Compiler(stage)
    compiled = torch.compile(program, backend=compiler, fullgraph=True)
    with choosing(kind if forced else None) as chosen, torch.set_grad_enabled(train):
        for length in lengths:
            inputs = inputs_of(program, length, **sizes)
            given = spread(inputs, split)
            for x in given if len(lengths) > 1 else ():
                varying = [dim for dim, size in enumerate(x.shape) if size == length]
                torch._dynamo.maybe_mark_dynamic(x, varying)
            got, placements = results(compiled, given)
            wanted, _ = results(program, plain(inputs))
            torch.testing.assert_close(got, wanted, atol=1e-4, rtol=1e-4)
            assert placements == compiler.placements
    assert (type(chosen[0]), compiler.graphs) == (kind, 1)


def keeps_the_keys_that_matmul_copies():
    def program(q, k, v):
        return case.logits(q, k[:, 1:2]).softmax(-1) @ v

    def gradient(function):
        q, k, v = spread(inputs_of(programs.unmasked, SHORT, b=4), "b")
        loss = function(q, k, v).full_tensor().square().sum()
        k.detach().to_local().zero_()
        return torch.autograd.grad(loss, q)[0].full_tensor()

    compiled = torch.compile(program, backend=Compiler("aot"))
    torch.testing.assert_close(gradient(compiled), gradient(program), atol=1e-4, rtol=1e-4)


def rounds_as_well_as_eager(kind):
    def run(program, dtype, on_mesh=False):
        inputs = inputs_of(programs.sinks, LONG, dtype)
        found, _ = results(program, spread(inputs, "n") if on_mesh else plain(inputs))
        return {f"gradient {n}" if n else "output": x.detach() for n, x in enumerate(found)}

    with choosing(kind):
        got = run(torch.compile(programs.sinks, backend=Compiler()), torch.bfloat16, on_mesh=True)
    eager, exact = (run(programs.sinks, x) for x in (torch.bfloat16, torch.float64))
    assert_agree(got, eager, exact, floor=0)


def drops_what_one_process_drops(kind, split="n", n=SHORT):
    """With the seed of the first rank, whatever the others have."""
    inputs = inputs_of(programs.dropout, n, b=1 if "h" in split else 2)
    found = []
    for tensors, seed in (spread(inputs, split), dist.get_rank()), (plain(inputs), 0):
        compiled = torch.compile(programs.dropout, backend=Compiler(), dynamic=False)
        with choosing(kind), warnings.catch_warnings():
            warnings.filterwarnings("ignore", "DTensor random operators")
            compiled(*tensors)
            torch.manual_seed(seed)
            found.append(results(compiled, tensors)[0])
    torch.testing.assert_close(*found, atol=1e-4, rtol=1e-4)
    assert not torch.allclose(found[0][0], programs.causal_only(*plain(inputs)), atol=0.1)


def peak_memory_is_linear(program, kind):
    def peak(n):
        given = spread(inputs_of(program, n, b=1), "n")
        compiled = torch.compile(program, backend=Compiler("aot"), dynamic=False)
        compiled(*given)
        with torch.profiler.profile(profile_memory=True) as profile:
            compiled(*given).to_local().sum().backward()
        events = [x for x in profile.profiler.kineto_results.events() if x.name() == "[memory]"]
        return max(accumulate(x.nbytes() for x in sorted(events, key=lambda x: x.start_ns())))

    # The tiled lowering's strips would hide the rest, unless they grow with the length too.
    with choosing(kind), mock.patch.object(strips, "_CPU_STRIP", 1):
        short, long = peak(1024), peak(4096)
    if dist.get_rank() == 0:
        print(f"{kind.name}: {short} bytes at 1,024 tokens, and {long} at 4,096")
    assert short < long < 4.4 * short
    assert long < 4096**2 * 4 * 4 / dist.get_world_size() / 4  # A quarter of its share of scores.


class Traffic(TorchDispatchMode):
    """Counts the bytes that this rank sends to others, as a ring would."""

    sent = 0

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        if DTensor in types:
            return NotImplemented
        ranks, name = dist.get_world_size(), op.__name__.partition(".")[0]
        if name == "all_to_all_single":
            self.sent += args[0].nbytes * (len(args[0]) - args[2][dist.get_rank()]) // len(args[0])
        elif op.namespace == "_c10d_functional" and name not in (
            "wait_tensor",
            "_wrap_tensor_autograd",
        ):
            shares = {"all_gather_into_tensor": ranks, "reduce_scatter_tensor": 1, "all_reduce": 2}
            self.sent += args[0].nbytes * shares[name] * (ranks - 1) // ranks
        return op(*args, **(kwargs or {}))


def explain_shows_the_traffic(kind):
    program, compiler = programs.window, Compiler()
    given = spread(inputs_of(program, 512 * dist.get_world_size(), b=1, hk=2), "n")
    with choosing(kind), torch.no_grad():
        report = compile_attn.explain(program)(*given)
        torch.compile(program, backend=compiler)(*given)
        with Traffic() as traffic:
            compiler.module(*given)
    dist.all_reduce(most := torch.tensor(traffic.sent), dist.ReduceOp.MAX)
    [site] = report.sites
    assert (site.strategy, site.bytes_sent) == (kind.name, most.item())
    assert site.features == "causal, window 6, 2 query heads for each key"
    assert site.mask.skipped > 0
    assert f"{kind.name}; each sends" in str(report)


def leaves_no_collective_of_the_original(program):
    compile_attn.enable("tiled")
    with choosing(AllToAll), observe() as observed:
        torch.compile(program, fullgraph=True)(*spread(inputs_of(program, SHORT), "n"))
    compile_attn.disable()
    names = [str(x.target) for x in observed.graphs[0].nodes]
    collectives = [x for x in names if "c10d" in x and "wait" not in x]
    assert collectives == ["_c10d_functional.all_to_all_single.default"] * 4


def serves_any_length(program):
    """Ranks compile anew at different steps, as even and uneven shards and strategies alternate."""
    compiled = torch.compile(program, backend=Compiler("aot"))
    with choosing() as chosen:
        for n in (40, 7, 41, 40, 6, 7, 300):
            inputs = inputs_of(program, n)
            got, wanted = results(compiled, spread(inputs, "n")), results(program, plain(inputs))
            torch.testing.assert_close(got[0], wanted[0], atol=1e-4, rtol=1e-4)
    assert len(set(map(type, chosen))) > 1


def notices_a_new_length_behind_the_same_shard():
    compiled = torch.compile(programs.window, backend=Compiler(), dynamic=False)
    for n in (40, 41):  # The last of two ranks has 20 tokens both times.
        inputs = inputs_of(programs.window, n)
        got = compiled(*spread(inputs, "n")).full_tensor()
        torch.testing.assert_close(got, programs.window(*plain(inputs)))


def runs_no_rank_eagerly_at_dynamos_limit():
    """The last rank has 20 tokens twice, and so its second graph does not serve the third call."""
    compiled = torch.compile(programs.unmasked, backend=Compiler())
    with torch._dynamo.config.patch(recompile_limit=2), torch.no_grad():
        for n in (40, 41, 43):
            inputs = inputs_of(programs.unmasked, n, b=1, h=2)
            with choosing(AllToAll):
                got = compiled(*spread(inputs, "n")).full_tensor()
            torch.testing.assert_close(got, programs.unmasked(*plain(inputs)))


def lifts_dynamos_limit_only_for_a_split_length():
    config, inputs = torch._dynamo.config, inputs_of(programs.unmasked, 8, b=1, h=2)
    for split, limit in (("h", 8), ("n", config.accumulated_recompile_limit)):
        with config.patch(recompile_limit=8):
            torch.compile(programs.unmasked, backend=Compiler(), dynamic=False)(
                *spread(inputs, split)
            )
            assert config.recompile_limit == limit


def leaves_a_split_head_dim_alone():
    inputs = [(x, "...d") for x in plain(inputs_of(programs.unmasked, SHORT))]
    [site] = compile_attn.explain(programs.unmasked)(*spread(inputs, "d")).sites
    assert (site.reason.code, "head_dim" in site.reason.message) == ("transformed", True)


def takes_implicit_replicas():
    def program(q, k, v):
        return case.causal(case.logits(q, k)).softmax(-1) @ v

    program.inputs = programs.causal_only.inputs
    with implicit_replication():
        agrees(program, AllToAll)


@register_sharding(CPU_KERNEL)
def _as_on_a_gpu(q, k, v, dropout_p=0.0, is_causal=False, *, attn_mask=None, scale=None):
    """DTensor has no rule for the CPU's kernel. Those for a GPU's split the batch or the heads."""
    kinds = (Replicate(), Shard(0), Shard(1)) if attn_mask is None else (Replicate(),)
    rest = [None] * 2 + [Replicate()] * (attn_mask is not None)
    return [([x, x], [x, x, x, *rest]) for x in kinds]


def keeps_pytorchs_kernel_on_whole_sequences():
    given = spread(inputs_of(programs.sdpa_causal, SHORT), "b")
    with torch.no_grad():
        [site] = compile_attn.explain(programs.sdpa_causal)(*given).sites
    assert (site.fused, site.backend) == (False, "pytorch")


def _ring(op, args, kwargs):
    """PyTorch's ring attention on the CPU's kernel. It has handlers only for a GPU's."""
    mesh, (q, k, v), is_causal = args[0].device_mesh, args[:3], len(args) > 4 and args[4]
    local = (x._local_tensor for x in (q, k, v))
    found = ring._templated_ring_attention(mesh.get_group(), 2, op, *local, is_causal=is_causal)
    return tuple(DTensor.from_local(x, mesh, [Shard(2)]) for x in found[:2])


@torch.no_grad()
def leaves_pytorchs_context_parallel_right():
    """SDPA means the whole sequence there, in shuffled shards. Plain code means the shard."""
    mesh, layer = mesh_of(1), torch.nn.MultiheadAttention(8, 1, batch_first=True)
    for x in layer.parameters():
        dist.broadcast(x, 0)

    def program(q, k, v):
        options = {"need_weights": False, "is_causal": True, "attn_mask": torch.zeros(1, 1)}
        attended = layer(q[:, 0], k[:, 0], v[:, 0], **options)[0][:, None]
        by_hand = programs.causal_only(q, k, v)
        return programs.sdpa_causal(q, k, v), attended, by_hand, programs.unmasked(q, k, v)

    tensors = [x.detach() for x, _ in inputs_of(programs.causal_only, 32)]
    wanted = program(*tensors)
    compile_attn.enable()
    with (
        mock.patch.dict(ring.custom_ops, {CPU_KERNEL: _ring}),
        context_parallel(mesh, buffers=tensors, buffer_seq_dims=[2] * 3),
    ):
        with observe() as observed:
            got = torch.compile(program)(*tensors)
        torch.testing.assert_close(got, program(*tensors))
        unsharded = ring.context_parallel_unshard(mesh, got[:2], [2, 2])
    compile_attn.disable()
    torch.testing.assert_close(unsharded, wanted[:2])
    assert observed.graphs


KINDS = (Gather, Striped, AllToAll, Halo, SplitKV)
VARIANTS = (
    programs.causal_only,
    programs.window,
    programs.documents,
    programs.sinks,
    programs.soft_cap,
    programs.alibi,
    programs.learned_bias,
    programs.learned_table,
    programs.with_statistics,
    programs.heads_merged,
)

for kind in KINDS:
    add(4, agrees, programs.everything, kind, n=LONG, hk=2, slow=kind not in (Striped, SplitKV))
    add(2, agrees, programs.everything, kind, n=LONG, hk=2, stage="aot")
    add(2, agrees, programs.everything, kind, n=(LONG, LONG + 4), hk=2, stage="aot")
    add(4, agrees, programs.everything, kind, n=(LONG, LONG + 4), hk=2, stage="aot")
    add(4, agrees, programs.everything, kind, n=LONG, split="bn", hk=2)
    add(4, agrees, programs.everything, kind, n=LONG, split="nh", b=1, hk=2, slow=kind != AllToAll)
    add(2, agrees, programs.window, kind, n=LONG, stage="inductor")
    add(2, agrees, programs.everything, kind, n=300, b=1, h=2, hk=1, stage="triton")
    add(2, explain_shows_the_traffic, kind, slow=kind is not Striped)
    add(4, explain_shows_the_traffic, kind)
    add(2, peak_memory_is_linear, programs.window, kind)
for kind in (Gather, Striped, AllToAll, SplitKV):
    length = LONG if kind is Striped else SHORT
    for program, ranks in product(VARIANTS, (2, 4)):
        add(ranks, agrees, program, kind, n=length)
    add(4, rounds_as_well_as_eager, kind)
    add(4, drops_what_one_process_drops, kind, n=length)
add(2, agrees, programs.learned_bias, AllToAll, n=(SHORT, SHORT + 4), stage="aot")
add(2, agrees, programs.learned_bias, Striped, n=LONG)
add(2, agrees, programs.with_statistics, AllToAll)
add(2, agrees, programs.with_maxima, SplitKV, queries=1, train=False, slow=False)
add(2, agrees, programs.differential, AllToAll, slow=False)
add(2, agrees, programs.causal_only, AllToAll, n=(37, 45), stage="aot", slow=False)
add(2, peak_memory_is_linear, programs.causal_only, AllToAll, slow=False)
for program in (programs.checkpointed, programs.selectively_checkpointed):
    add(2, leaves_no_collective_of_the_original, program, slow=program is programs.checkpointed)
    add(2, agrees, program, AllToAll, stage="aot")
for kind in (Gather, SplitKV):
    add(2, agrees, programs.with_weights, kind)
    add(4, agrees, programs.sinks, kind, n=5)  # The last rank has no token.
    add(4, agrees, programs.everything, kind, split="nn", hk=2)
    add(4, agrees, programs.sinks, kind, n=5, stage="inductor")
add(4, agrees, programs.causal_only, AllToAll, h=12, hk=3)
add(4, agrees, programs.causal_only, AllToAll, hk=1)
add(4, agrees, programs.wide_window, Halo, slow=False)
add(4, agrees, programs.window, Halo, queries=12)
add(2, agrees, programs.finite_window, Halo, forced=False, slow=False)
add(2, agrees, programs.padded_finite_window, SplitKV)
for program in (
    programs.decoding,
    programs.decoding_with_a_finite_mask,
    programs.decoding_with_new_keys,
):
    add(2, agrees, program, SplitKV, queries=1, forced=False, slow=program is not programs.decoding)
    add(4, agrees, program, SplitKV, queries=1, forced=False, train=False, stage="aot")
add(4, agrees, programs.decoding, SplitKV, queries=1, split="hn", b=1, hk=2, forced=False)
add(2, agrees, programs.decoding, SplitKV, n=(38, 44), queries=1, train=False, stage="inductor")
add(4, drops_what_one_process_drops, Gather, split=".n", slow=False)
add(4, drops_what_one_process_drops, AllToAll, split="hn")
add(2, drops_what_one_process_drops, Gather, split="b")
add(2, agrees, programs.sdpa_causal, AllToAll, hk=2, slow=False)
add(2, agrees, programs.sdpa_causal, SplitKV, queries=1, forced=False)
add(2, agrees, programs.sdpa_masked, Gather, slow=False)
add(2, agrees, programs.sdpa_masked, Gather, split="h", stage="aot")
add(4, agrees, programs.sdpa_causal, AllToAll, split="hn", stage="aot")
add(2, leaves_no_collective_of_the_original, programs.sdpa_split_again, slow=False)
add(2, agrees, programs.sdpa_split_again, AllToAll, stage="aot")
add(4, agrees, programs.sdpa_causal, AllToAll, split="bn", b=3)  # A matmul refuses this batch.
add(2, agrees, programs.layer, AllToAll)
add(2, agrees, programs.layer, Striped, n=LONG, stage="inductor")
add(2, serves_any_length, programs.window)
add(2, runs_no_rank_eagerly_at_dynamos_limit)
add(2, lifts_dynamos_limit_only_for_a_split_length, slow=False)
add(2, leaves_a_split_head_dim_alone, slow=False)
add(2, notices_a_new_length_behind_the_same_shard, slow=False)
add(2, agrees, programs.sdpa_in_steps, AllToAll, hk=2, stage="aot")
add(2, agrees, programs.sdpa_causal, AllToAll, n=(SHORT, SHORT + 4), stage="aot")
# DTensor's guards restate these lengths as multiples of a shard's, halfway through the site.
add(3, agrees, programs.gated_difference, Gather, n=(12, 18), b=6, stage="aot", slow=False)
add(2, keeps_the_keys_that_matmul_copies, slow=False)
add(2, takes_implicit_replicas)
add(2, keeps_pytorchs_kernel_on_whole_sequences, slow=False)
add(2, leaves_pytorchs_context_parallel_right, slow=False)


def run_checks(rank, ranks, folder, pattern):
    """Leaves a file with a line for each check that passed, and stops at the first that fails."""
    store = f"file://{folder / 'store'}"
    dist.init_process_group("gloo", store, timedelta(seconds=300), world_size=ranks, rank=rank)
    torch.set_num_threads(1)
    gc.freeze()  # Each collection would walk through all of PyTorch again.
    warnings.filterwarnings("error", "compile_attn")
    with (folder / str(rank)).open("w") as passed:
        for name in filter(re.compile(pattern).search, CHECKS[ranks]):
            torch.compiler.reset()
            try:
                CHECKS[ranks][name]()
            except Exception as error:
                raise AssertionError(name) from error
            print(name, file=passed, flush=True)
    dist.destroy_process_group()


if __name__ == "__main__":
    count, where, *only = sys.argv[1:]
    arguments = (int(count), Path(where), "".join(only))
    # Forks share the imports. If one rank fails, the others are stopped, and wait for nobody.
    torch.multiprocessing.start_processes(run_checks, arguments, int(count), start_method="fork")
