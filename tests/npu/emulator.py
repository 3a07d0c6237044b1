"""CPU kernels for torch_npu's attention operators, which refuse what its documents forbid.

Written from the documents and sources that docs/ascend.md lists. It knows nothing of compile_attn.
Where the vendor promises nothing, as on a row with no key, the result is NaN. Like its kernels,
these round the weights and the scores' gradient to the operands' type before each product.
"""

import importlib
import math
from contextlib import contextmanager
from itertools import pairwise
from types import SimpleNamespace
from unittest import mock

import torch
from torch.utils.checkpoint import DefaultDeviceType

FORWARD, BACKWARD = "npu_fusion_attention_v2", "npu_fusion_attention_grad_v2"
INFERENCE = "npu_fused_infer_attention_score"
LOWEST = torch.finfo(torch.float32).min
UNLIMITED = 2147483647
HALVES = (torch.float16, torch.bfloat16)
TRIANGLE = torch.ones(2048, 2048, dtype=torch.bool).triu(1)
TRIANGLE_AND_PREFIX = torch.cat([TRIANGLE, (torch.arange(2048) >= 1024).expand(1024, 2048)])

card = SimpleNamespace(soc_version=220, cann_version="8.5.0", is_capturing=False)
_recorders = []
_libraries = []


class Forbidden(RuntimeError):
    pass


def demand(holds, rule):
    if not holds:
        raise Forbidden(f"the vendor demands: {rule}")


def is_950():
    return card.soc_version >= 260


def is_cann_8_5():
    return [int(x) for x in card.cann_version.split(".")[:2] if x] >= [8, 5]


def import_torch_npu():
    """It refuses a PyTorch that is built for GPUs, and for torch 2.10 PyPI has no other."""
    with mock.patch.object(torch._C, "_get_accelerator", lambda: torch.device("cpu")):
        import torch_npu
    if torch.__version__ < "2.11":  # Its part of Inductor asks for a card when it is imported.
        torch_npu.utils._dynamo.disable_register_inductor_npu()
        importlib.import_module("torch._inductor.codegen.cpu_device_op_overrides")
    return torch_npu


def install():
    """Registers the kernels under the real schemas, which then check every call's types."""
    if _libraries:
        return
    import_torch_npu()
    DefaultDeviceType.set_device_type("cpu")  # Else a checkpoint would start the missing card.
    _libraries.append(library := torch.library.Library("npu", "IMPL"))
    for operator, kernel in (
        (torch.ops.npu.npu_fusion_attention_v2.default, fusion_attention),
        (torch.ops.npu.npu_fusion_attention_grad_v2.default, fusion_attention_grad),
        (torch.ops.npu.npu_fused_infer_attention_score.default, infer_attention),
        (torch.ops.npu._npu_dropout_gen_mask.Tensor, dropout_gen_mask),
    ):
        library.impl(operator, with_named_arguments(operator, kernel), "CPU")


def with_named_arguments(operator, kernel):
    parameters = operator._schema.arguments

    def run(*args, **kwargs):
        given = {x.name: x.default_value for x in parameters}
        given |= dict(zip((x.name for x in parameters), args)) | kwargs
        call = SimpleNamespace(operator=operator._schema.name.removeprefix("npu::"), **given)
        record(call)
        demand(card.soc_version // 10 in (22, 25, 26), "an Atlas A2, an Atlas A3 or an Ascend 950")
        with torch.no_grad(), torch.autocast("cpu", enabled=False):
            return kernel(call)

    return run


def record(call):
    for calls in _recorders:
        calls.append(call)


def operators(calls):
    return [x.operator for x in calls]


def changed(call, **arguments):
    return SimpleNamespace(**vars(call) | arguments)


@contextmanager
def recording():
    """Yields a list that receives each call, with all its arguments by name."""
    _recorders.append(calls := [])
    try:
        yield calls
    finally:
        _recorders.pop()


# Layouts


def to_bnsd(x, layout, heads):
    demand(x.dim() == len(layout), f"{layout} has {len(layout)} dimensions")
    if layout in ("BSH", "SBH"):
        demand(x.shape[2] % heads == 0, "H is a multiple of N")
        x = x.unflatten(2, (heads, -1))
    x = torch.einsum(f"{layout.replace('H', 'ND')}->BNSD", x)
    demand(x.shape[1] == heads, "the number of heads is the tensor's")
    return x.float()


def from_bnsd(x, layout, like):
    x = torch.einsum(f"BNSD->{layout.replace('H', 'ND')}", x)
    return (x.flatten(2) if "H" in layout else x).to(like.dtype).contiguous()


def rounded(x, call):
    return x.to(call.query.dtype).float()


def read_operands(call, heads):
    layout = call.input_layout
    demand(layout in ("BSH", "SBH", "BSND", "BNSD"), "a known layout")
    demand(call.query.dtype == call.key.dtype == call.value.dtype, "operands of one type")
    q = to_bnsd(call.query, layout, heads)
    key_heads = (
        call.key.shape[2] // q.shape[3] if "H" in layout else call.key.shape[layout.find("N")]
    )
    k, v = (to_bnsd(x, layout, key_heads) for x in (call.key, call.value))
    demand(q.shape[0] == k.shape[0] and k.shape[:3] == v.shape[:3], "operands whose sizes agree")
    demand(q.shape[3] == k.shape[3] >= v.shape[3] >= 1, "Dq = Dk >= Dv")
    demand(heads % key_heads == 0 and heads <= 256, "at most 256 heads, in whole groups")
    return q, *(x.repeat_interleave(heads // key_heads, 1) for x in (k, v)), key_heads


# Fusion attention


def read_fusion_operands(call):
    q, k, v, key_heads = read_operands(call, call.head_num)
    demand(call.query.dtype in (*HALVES, torch.float32), "float16, bfloat16 or float32")
    demand(1 <= q.shape[0] <= 2_000_000, "B up to 2M")
    demand(q.shape[3] <= (768 if is_cann_8_5() else 512), "D up to 768, or 512 before CANN 8.5")
    demand(call.sink is None or is_cann_8_5(), "CANN 8.5 for a sink")
    demand(all(1 <= x.shape[2] <= 1_000_000 for x in (q, k)), "S from 1 to 1M")
    demand(0 < call.keep_prob <= 1, "keep_prob in (0, 1]")
    demand(call.inner_precise in (0, 1, 2), "inner_precise 0, 1 or 2")
    # Without `sync`, the second stream is made to wait for the call, and nothing joins it again.
    demand(call.sync or not card.is_capturing, "sync during a capture, even with no dropout")
    demand(not (call.sync and call.gen_mask_parallel), "no sync beside gen_mask_parallel: it waits")
    demand(call.padding_mask is None, "no padding_mask")
    demand(call.query_rope is None and call.key_rope is None, "rope only with TND")
    demand(not (call.actual_seq_qlen or call.actual_seq_kvlen), "lengths only with TND")
    demand(call.softmax_layout == "", "softmax_layout only with TND")
    return q, k, v, key_heads


def masked_pairs(call, batch, heads, queries, keys):
    mask, mode, before, after = call.atten_mask, call.sparse_mode, call.pre_tokens, call.next_tokens
    demand(0 <= mode <= 6, "sparse_mode 0 to 6 (7 and 8 are not emulated)")
    if mask is None:
        demand(mode == 0, "a mask for this sparse_mode, which is ignored without one")
        return torch.zeros(queries, keys, dtype=torch.bool)
    demand(mask.dtype in (torch.bool, torch.uint8), "a mask of bool or uint8")
    mask = mask.bool()
    ahead = torch.arange(keys) - torch.arange(queries)[:, None]
    ahead_of_corner = ahead - (keys - queries)
    if mode in (0, 4):
        demand(before + after >= 0, "pre_tokens and next_tokens that overlap")
        demand(-before < queries and -after < keys, "a band that meets the matrix")
    if mode in (0, 1, 5):
        leads = [(batch, heads), (batch, 1), *([] if mode == 5 else [(1, 1), ()])]
        demand(mask.shape in [(*x, queries, keys) for x in leads], "a BNSS, B1SS, 11SS or SS mask")
    else:
        wanted = TRIANGLE_AND_PREFIX if mode == 6 else TRIANGLE
        demand(torch.equal(mask, wanted), "the fixed compressed mask")
    if mode == 0:
        demand((mask | ((-before <= ahead) & (ahead <= after))).all(), "a mask within its band")
    if mode in (0, 1):
        return mask
    if mode == 4:
        return (ahead_of_corner < -before) | (ahead_of_corner > after)
    if mode in (2, 3):
        return (ahead if mode == 2 else ahead_of_corner) > 0
    demand(len(call.prefix or ()) == batch <= 32, "a prefix for each of at most 32 sequences")
    demand(all(max(keys - queries, 0) <= n <= keys for n in call.prefix), "prefixes in range")
    past_prefix = torch.arange(keys) >= torch.tensor(call.prefix).view(-1, 1, 1, 1)
    masked = (ahead_of_corner > 0) & past_prefix
    demand(mode == 6 or (mask == masked).all(), "a mask that agrees with the prefixes")
    return masked


def biased_scores(call, q, k):
    (batch, heads, queries, _), keys, pse = q.shape, k.shape[2], call.pse
    scale = call.scale if hasattr(call, "scale") else call.scale_value
    demand(call.pse_type in (0, 1, 2, 3), "pse_type 0 to 3")
    if pse is None:
        demand(call.pse_type == 1, "pse_type 1 without a pse")
        return q @ k.mT * scale
    if call.pse_type < 2:
        demand(pse.dtype == call.query.dtype, "a pse of the query's type")
        leads = [(batch, heads, queries), (1, heads, queries), (batch, heads, 1)]
        demand(pse.shape in [(*x, keys) for x in leads], "a BNSS, 1NSS or BN1S pse")
        return (q @ k.mT + pse) * scale if call.pse_type else q @ k.mT * scale + pse
    demand(pse.dtype == torch.float32, "float32 slopes")
    demand(pse.shape in [(heads,), (batch, heads)], "slopes of [N] or [B, N]")
    demand(queries == keys, "Sq = Skv with slopes")
    [first_query], [first_key] = call.q_start_idx or [0], call.kv_start_idx or [0]
    distance = (torch.arange(keys) + first_key - torch.arange(queries)[:, None] - first_query).abs()
    distance = distance.sqrt() if call.pse_type == 3 else distance
    return q @ k.mT * scale - pse[..., None, None] * distance


def masked_scores(call, q, k):
    masked = masked_pairs(call, *q.shape[:3], k.shape[2])
    return biased_scores(call, q, k).masked_fill(masked, LOWEST), masked


def draw_bits(count, rate, seed, offset):
    generator = torch.Generator().manual_seed(hash((seed, offset, rate)) % 2**63)
    kept = torch.rand(math.ceil(count / 128) * 128, generator=generator) >= rate
    return (kept.view(-1, 8) * 2 ** torch.arange(8)).sum(1).to(torch.uint8)


def dropout_gen_mask(call):
    demand(0 <= call.p <= 1, "a probability")
    demand(not (call.parallel and card.is_capturing), "no second stream during a capture")
    return draw_bits(math.prod(call.size), call.p, call.seed, call.offset)


def dropout_factors(call, bits, shape):
    if call.keep_prob == 1:
        return 1.0
    first, count = getattr(call, "first_pair", 0), math.prod(shape)
    demand(bits.dtype == torch.uint8 and len(bits) * 8 >= first + count, "one bit for each pair")
    kept = (bits[:, None] >> torch.arange(8)) & 1
    return kept.flatten()[first : first + count].view(shape) / call.keep_prob


def redrawn_bits(call, count, seed):
    """Nothing says that the kernels of the 950 draw what `_npu_dropout_gen_mask` draws."""
    rate, seed = (1 - torch.tensor(call.keep_prob, dtype=torch.float32)).item(), seed + is_950()
    return None if call.keep_prob == 1 else draw_bits(count, rate, seed, call.offset)


def fusion_attention(call):
    if call.input_layout == "TND":
        return packed_attention(call)
    q, k, v, _ = read_fusion_operands(call)
    scores, masked = masked_scores(call, q, k)
    top, sink = scores.amax(-1, keepdim=True), torch.tensor(-math.inf)
    if call.sink is not None:
        demand((call.sink.dtype, call.sink.shape) == (torch.float32, (call.head_num,)), "sink [N]")
        demand(not is_950() or call.query.dtype in HALVES, "16-bit operands beside a sink")
        sink = call.sink[:, None, None]
    top = torch.maximum(top, sink)
    weights = (scores - top).exp()
    total = weights.sum(-1, keepdim=True) + (sink - top).exp()
    # Given a mask, the operator leaves `numels` unset. Given none, older cards overwrite the seed.
    bits, seed, count = call.dropout_mask, call.seed, -1
    if bits is None and call.keep_prob < 1:
        seed, count = seed if is_950() else int(torch.randint(2**31, ())), scores.numel()
        bits = redrawn_bits(call, count, seed)
    out = rounded(weights * dropout_factors(call, bits, scores.shape), call) @ v / total
    is_empty = masked.all(-1, keepdim=True)
    out = out.masked_fill(is_empty, 0 if call.inner_precise == 2 else math.nan)
    statistics = (x.masked_fill(is_empty, math.nan).repeat(1, 1, 1, 8) for x in (top, total))
    out = from_bnsd(out, call.input_layout, call.query)
    return out, *statistics, call.query.new_empty(0), seed, call.offset, count


def fusion_attention_grad(call):
    if call.input_layout == "TND":
        return packed_attention_grad(call)
    q, k, v, key_heads = read_fusion_operands(call)
    demand(call.sink is None or call.query.dtype in HALVES, "16-bit operands beside a sink")
    demand(call.attention_in is not None, "the forward result")
    demand(call.dy.dtype == call.attention_in.dtype == call.query.dtype, "dy of the query's type")
    dy, out = (to_bnsd(x, call.input_layout, call.head_num) for x in (call.dy, call.attention_in))
    demand(dy.shape == out.shape == (*q.shape[:3], v.shape[3]), "dy in the result's shape")
    for x in (call.softmax_max, call.softmax_sum):
        demand((x.dtype, x.shape) == (torch.float32, (*q.shape[:3], 8)), "statistics [B, N, S, 8]")
        demand(((x == x[..., :1]) | x.isnan()).all(), "eight equal lanes")
    scores, _ = masked_scores(call, q, k)
    pairs = getattr(call, "all_pairs", scores.numel())
    demand(call.keep_prob == 1 or call.numels == pairs, "numels that counts the pairs of all heads")
    factors = dropout_factors(call, redrawn_bits(call, call.numels, call.seed), scores.shape)
    weights = (scores - call.softmax_max[..., :1]).exp() / call.softmax_sum[..., :1]
    d_scores = weights * (dy @ v.mT * factors - (dy * out).sum(-1, keepdim=True))
    d_scores = rounded(d_scores, call) * call.scale_value
    by_key = (d_scores.mT @ q, rounded(weights * factors, call).mT @ dy)
    gradients = (d_scores @ k, *(x.unflatten(1, (key_heads, -1)).sum(2) for x in by_key))
    unused = (torch.tensor(math.nan) for _ in range(4))
    return *(from_bnsd(x, call.input_layout, call.query) for x in gradients), *unused


# Packed sequences


def sequences(call):
    """A call in BSND for each sequence, and the place of its queries."""
    ends = call.actual_seq_qlen or [], call.actual_seq_kvlen or []
    demand(1 <= len(ends[0]) == len(ends[1]) <= 1024, "1 to 1K lengths, for queries and for keys")
    demand(call.query.dim() == call.key.dim() == call.value.dim() == 3, "TND has 3 dimensions")
    totals = [len(call.query), len(call.key)]
    demand([x[-1] for x in ends] == totals and max(totals) <= 1_000_000, "totals of T, up to 1M")
    demand(call.pse is None, "no pse with TND (it is not emulated)")
    demand(call.atten_mask is None or call.sparse_mode in (2, 3, 4), "a compressed mask with TND")
    spans = [[slice(*x) for x in pairwise([0, *own])] for own in ends]
    sizes = [(i.stop - i.start, j.stop - j.start) for i, j in zip(*spans)]
    demand(min(map(min, sizes)) > 0, "rising totals (empty sequences are not emulated)")
    pairs = [call.head_num * queries * keys for queries, keys in sizes]
    for n, (i, j) in enumerate(zip(*spans)):
        operands = {"query": call.query[None, i], "key": call.key[None, j]}
        own = changed(call, **operands, value=call.value[None, j], input_layout="BSND")
        own.actual_seq_qlen = own.actual_seq_kvlen = None
        own.first_pair, own.all_pairs = sum(pairs[:n]), sum(pairs)
        masked = masked_pairs(own, 1, call.head_num, *sizes[n])
        demand(not masked.all(-1).any(), "a key for each row with TND")
        yield own, i


def packed_attention(call):
    demand(call.keep_prob == 1 or call.dropout_mask is not None, "given bits (with TND, here)")
    outs, *statistics = list(zip(*(fusion_attention(own) for own, _ in sequences(call))))[:3]
    # Each sequence's [N, S, 8] lies as it is in what is shaped [T, N, 8].
    statistics = (torch.cat([x.view(-1, call.head_num, 8) for x in own]) for own in statistics)
    return torch.cat(outs, 1)[0], *statistics, call.query.new_empty(0), call.seed, call.offset, -1


def packed_attention_grad(call):
    found, statistics = [], (call.softmax_max, call.softmax_sum)
    demand(all(x.shape == (*call.query.shape[:2], 8) for x in statistics), "statistics [T, N, 8]")
    for own, i in sequences(call):
        own.dy, own.attention_in = call.dy[None, i], call.attention_in[None, i]
        own.softmax_max, own.softmax_sum = (x[i].view(1, call.head_num, -1, 8) for x in statistics)
        found.append(fusion_attention_grad(own))
    return *(torch.cat(parts, 1)[0] for parts in list(zip(*found))[:3]), *found[0][3:]


# Decoding

INFERENCE_TENSORS = {"query", "key", "value", "pse_shift", "atten_mask", "block_table"}


def unpaged(call):
    """The same call with its keys in order, and which of them lie past their sequence's end."""
    table, size, lengths = call.block_table, call.block_size, call.actual_seq_lengths_kv
    batch, heads = len(call.query), call.num_key_value_heads or call.num_heads
    demand(call.input_layout == "BNSD", "BNSD beside pages (no other is emulated)")
    step = 16 if call.query.shape[2] == 1 else 128
    demand(0 < size <= 512 and size % step == 0, f"a block_size up to 512, in steps of {step}")
    demand(table.dtype == torch.int32 and table.shape[:-1] == (batch,), "an int32 table [B, n]")
    demand(lengths and len(lengths) == batch and min(lengths) > 0, "a length for each sequence")
    needed = [math.ceil(n / size) for n in lengths]
    demand(max(needed) <= table.shape[1], "a table that covers each sequence")
    demand(sum(needed) <= len(call.key), "as many blocks as all sequences take together")
    is_used = torch.arange(table.shape[1]) < torch.tensor(needed)[:, None]
    demand(((table >= 0) & (table < len(call.key)))[is_used].all(), "valid block numbers")
    is_past = torch.arange(table.shape[1] * size) >= torch.tensor(lengths).view(-1, 1, 1, 1)

    def in_order(cache):
        if cache.dim() == 3:
            demand(cache.shape[2] <= 65535, "H up to 65535 in BnBsH")
            cache = cache.unflatten(2, (heads, -1)).transpose(1, 2)
        demand(cache.shape[1:3] == (heads, size), "a cache in BnBsH or BnNBsD")
        return cache[table * is_used].transpose(1, 2).flatten(2, 3).masked_fill(is_past.mT, 0)

    return changed(call, key=in_order(call.key), value=in_order(call.value)), is_past


def infer_attention(call):
    tensors = {name: x for name, x in vars(call).items() if isinstance(x, torch.Tensor)}
    demand(tensors.keys() <= INFERENCE_TENSORS, "no quantisation (it is not emulated)")
    demand(all(x.is_contiguous() for x in tensors.values()), "contiguous tensors")
    demand(call.query.dtype in HALVES and call.input_layout != "SBH", "16 bits, and batch first")
    demand(call.key.shape == call.value.shape, "keys and values of one shape")
    demand(call.sparse_mode == 0, "sparse_mode 0 (no other is emulated)")
    if call.block_table is None:
        demand(call.actual_seq_lengths_kv is None, "lengths only with pages (as emulated)")
        masked = torch.tensor(False)
    else:
        call, masked = unpaged(call)
    q, k, v, key_heads = read_operands(call, call.num_heads)
    (batch, heads, queries, head_dim), keys = q.shape, k.shape[2]
    demand((call.num_key_value_heads or heads) == key_heads >= heads / 64, "groups of at most 64")
    demand(batch <= 65536 and keys <= 262144, "B up to 65536 and KV_S up to 262144")
    demand(head_dim <= 512 and head_dim % 16 == 0, "D up to 512, in steps of 16")
    demand(call.inner_precise < (2 if queries == 1 else 4), "inner_precise 0 or 1 with one query")
    scores = q @ k.mT * call.scale
    if (pse := call.pse_shift) is not None:
        demand(pse.dtype == call.query.dtype, "a pse_shift of the query's type")
        demand(pse.shape in [(n, heads, queries, keys) for n in (batch, 1)], "a BNSS or 1NSS shift")
        scores = scores + pse
    if (mask := call.atten_mask) is not None:
        demand(mask.dtype in (torch.bool, torch.int8, torch.uint8), "a mask of bool or bytes")
        demand(mask.shape == (batch, 1, queries, keys), "a B1SS mask that covers all blocks")
        masked = masked | mask.bool()
    scores = scores.masked_fill(masked, -math.inf)
    log_sum = scores.logsumexp(-1, keepdim=True).nan_to_num(math.nan, neginf=math.nan)
    out = from_bnsd(scores.softmax(-1) @ v, call.input_layout, call.query)
    return out, log_sum if call.softmax_lse_flag else torch.zeros(1)
