"""What each of two ranks checks. A check compares with one eager process, on the whole batch."""

import copy
import math
import sys
import traceback
import warnings
from datetime import timedelta
from pathlib import Path
from unittest import mock

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import DTensor, Replicate, Shard, distribute_tensor
from torch.distributed.tensor.experimental import implicit_replication
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module

import compile_attn
from compile_attn import lowerings
from tests.harness import cotangent, observe
from tests.programs.case import Maker, causal, grid, logits

RANKS, HEADS, HEAD_DIM, N = 2, 4, 8, 24


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.q, self.k, self.v, self.out = (
            nn.Linear(HEADS * HEAD_DIM, HEADS * HEAD_DIM) for _ in "qkvo"
        )

    def forward(self, x):
        q, k, v = (
            f(x).unflatten(-1, (-1, HEAD_DIM)).transpose(1, 2) for f in (self.q, self.k, self.v)
        )
        return x + self.out((causal(logits(q, k)).softmax(-1) @ v).transpose(1, 2).flatten(2))


def whole(x):
    return x.full_tensor() if isinstance(x, DTensor) else x


def assert_trains_alike(distribute, splits_the_batch):
    torch.manual_seed(0)
    eager, x = nn.Sequential(Block(), Block()), torch.randn(4, N, HEADS * HEAD_DIM)
    model = distribute(copy.deepcopy(eager))
    (wanted := eager(x).square().mean()).backward()
    with observe() as observed:
        loss = model(x.chunk(RANKS)[dist.get_rank()] if splits_the_batch else x).square().mean()
        loss.backward()
    dist.all_reduce(loss := loss.detach() / RANKS)
    torch.testing.assert_close(loss, wanted)
    got, wanted = ([whole(x.grad) for x in net.parameters()] for net in (model, eager))
    torch.testing.assert_close(got, wanted, atol=1e-5, rtol=1e-4)
    assert observed.ran == {("tiled", "forward"): 2, ("tiled", "backward"): 2}
    return observed


def ddp(mesh):
    """With buckets so small that Dynamo splits the graph."""

    def distribute(model):
        return torch.compile(nn.parallel.DistributedDataParallel(model, bucket_cap_mb=0.01))

    with mock.patch.object(dist, "_DEFAULT_FIRST_BUCKET_BYTES", 1024):
        assert len(assert_trains_alike(distribute, splits_the_batch=True).graphs) > 1


def fsdp2(mesh):
    def distribute(model):
        for block in model:
            block.compile()
            fully_shard(block, mesh=mesh)
        return fully_shard(model, mesh=mesh)

    assert_trains_alike(distribute, splits_the_batch=True)


def tensor_parallel(mesh):
    plan = {f"*.{name}": ColwiseParallel() for name in "qkv"} | {"*.out": RowwiseParallel()}
    assert_trains_alike(
        lambda model: torch.compile(parallelize_module(model, mesh, plan)), splits_the_batch=False
    )


def with_everything(q, k, v, keep, bias, slopes, sink):
    k, v = (x.repeat_interleave(q.shape[1] // k.shape[1], 1) for x in (k, v))
    s = causal(logits(q, k) * slopes + bias).masked_fill(~keep, -math.inf)
    return torch.cat([s, sink.expand(*s.shape[:3], 1)], -1).softmax(-1)[..., :-1] @ v


def by_head_and_table(q, k, v, table):
    i, j = grid(s := logits(q, k))
    head = torch.arange(HEADS)[:, None, None]
    s = s + table[(i - j).abs().clamp(max=5)]
    return s.masked_fill((i - j).abs() > 2 + 3 * head, -math.inf).softmax(-1) @ v


def assert_shards_alike(mesh, program, tensors, dims, sites=1):
    placements = [[Replicate() if dim is None else Shard(dim)] for dim in dims]
    given = [
        distribute_tensor(x.detach(), mesh, own).requires_grad_(x.requires_grad)
        for x, own in zip(tensors, placements)
    ]
    with observe() as observed, implicit_replication():
        out = torch.compile(program, fullgraph=True)(*given)
        assert out.placements == program(*given).placements
        out.full_tensor().backward(cotangent(out, 0))
    (wanted := program(*tensors)).backward(cotangent(wanted, 0))
    got = [whole(x) for x in (out, *(x.grad for x in given))]
    torch.testing.assert_close(got, [wanted, *(x.grad for x in tensors)], atol=1e-4, rtol=1e-4)
    assert observed.sites == sites
    return observed


def everything(mesh, dims, key_heads, batch=2):
    m = Maker("cpu", torch.float32)
    keep = m.first([N, 9][:batch], N)[:, None, None]
    learned = m.randn(HEADS, N, N), m.randn(HEADS, 1, 1, mean=1, std=0.1), m.randn(HEADS, 1, 1)
    tensors = (*m.qkv(N, b=batch, h=HEADS, hk=key_heads, d=HEAD_DIM), keep, *learned)
    [call] = assert_shards_alike(mesh, with_everything, tensors, dims).calls("attention")
    assert call.args[2][0].meta["val"].numel() == tensors[0].numel() // RANKS


def dtensors_by_batch(mesh):
    everything(mesh, (0, 0, 0, 0, None, None, None), key_heads=2)


def dtensors_by_head(mesh):
    everything(mesh, (1, 1, 1, None, 0, None, 0), key_heads=HEADS, batch=1)


def dtensors_by_head_in_a_batch(mesh):
    """The product folds the batch into the heads, whose shares then do not lie in order."""
    tensors = Maker("cpu", torch.float32).qkv(N, b=3, h=HEADS, d=HEAD_DIM)
    program = lambda q, k, v: causal(q @ k.mT).softmax(-1) @ v  # noqa: E731
    assert_shards_alike(mesh, program, tensors, (1, 1, 1))


def dtensors_by_head_on_one_key(mesh):
    everything(mesh, (1, None, None, None, 0, 0, 0), key_heads=1, batch=1)


def dtensors_count_heads_across_ranks(mesh):
    m = Maker("cpu", torch.float32)
    tensors = (*m.qkv(N, b=1, h=HEADS, d=HEAD_DIM), m.randn(6))
    assert_shards_alike(mesh, by_head_and_table, tensors, (1, 1, 1, None))


def dtensors_keep_their_residual(mesh):
    """As on a GPU. Without it, the gradient would be off by more than its own size."""

    def program(q, k, v):
        return logits(q, k).softmax(-1) @ v

    m = Maker("cpu", torch.bfloat16)
    tensors = m.randn(2, HEADS, N, HEAD_DIM, std=0.5), *m.many(2, 2, HEADS, N, HEAD_DIM, mean=16)
    given = [distribute_tensor(x.detach(), mesh, [Shard(0)]).requires_grad_() for x in tensors]
    with observe() as observed, mock.patch.object(lowerings, "wants_residual", return_value=True):
        out = torch.compile(program, fullgraph=True)(*given).full_tensor()
        out.backward(cotangent(out, 0))
    (wanted := program(*(x.double() for x in tensors))).backward(cotangent(wanted, 0))
    assert [spec.keeps_residual for spec in observed.specs] == [True]
    assert (whole(given[0].grad) - tensors[0].grad).norm() < 0.02 * tensors[0].grad.norm()


def explain_shows_a_ranks_share(mesh):
    qkv = [distribute_tensor(x, mesh, [Shard(0)]) for x in Maker("cpu", torch.float32).qkv(N, h=3)]
    with implicit_replication():
        [site] = compile_attn.explain(lambda q, k, v: causal(q @ k.mT).softmax(-1) @ v)(*qkv).sites
    assert (site.fused, site.features, site.shapes["query"][:2]) == (True, "causal", (1, 3))


def dtensors_by_query(mesh):
    tensors = Maker("cpu", torch.float32).qkv(N, d=HEAD_DIM)
    program = lambda q, k, v: F.softmax(q @ k.mT, -1) @ v  # noqa: E731
    assert_shards_alike(mesh, program, tensors, (2, None, None))


CHECKS = [
    ddp,
    fsdp2,
    tensor_parallel,
    dtensors_by_batch,
    dtensors_by_head,
    *[dtensors_by_head_in_a_batch] * (torch.__version__ >= "2.13"),  # Before, eager refuses it.
    dtensors_by_head_on_one_key,
    dtensors_count_heads_across_ranks,
    dtensors_keep_their_residual,
    dtensors_by_query,
    explain_shows_a_ranks_share,
]


def main(rank, folder):
    """Leaves a file for each check, which is empty if it passed."""
    store = f"file://{folder / 'store'}"
    dist.init_process_group("gloo", store, timedelta(seconds=120), world_size=RANKS, rank=rank)
    mesh = init_device_mesh("cpu", (RANKS,))
    warnings.filterwarnings("error", "compile_attn")
    compile_attn.enable("tiled")
    for check in CHECKS:
        try:
            check(mesh)
            failure = ""
        except Exception:
            failure = traceback.format_exc()
        (folder / f"{check.__name__}.{rank}").write_text(failure)
    dist.destroy_process_group()


if __name__ == "__main__":
    main(int(sys.argv[1]), Path(sys.argv[2]))
