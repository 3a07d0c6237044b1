"""Unchanged transformers code at released widths, with fewer layers."""

from __future__ import annotations

import math
from functools import partial
from typing import Any

import torch
from torch import Tensor

from suites.problem import DEVICE, DTYPE, Entry, Problem, device_time, wall_time, workload

LLAMA = dict(
    model_type="llama",
    hidden_size=2048,
    intermediate_size=8192,
    num_attention_heads=32,
    num_key_value_heads=8,
)
GEMMA2 = dict(
    model_type="gemma2",
    hidden_size=2304,
    intermediate_size=9216,
    num_attention_heads=8,
    num_key_value_heads=4,
    head_dim=256,
)
# All experts are chosen, so no tie can flip.
GPT_OSS = dict(model_type="gpt_oss", num_local_experts=2, num_experts_per_tok=2)
TOKENS = dict(vocab_size=1024, pad_token_id=0, bos_token_id=1, eos_token_id=2)


def instantiate(kind: str, config: dict[str, Any], attn: str) -> Any:
    import transformers

    torch.manual_seed(0)
    settings = transformers.AutoConfig.for_model(**TOKENS | config)
    with torch.device(DEVICE):
        return (
            getattr(transformers, kind)
            .from_config(settings, dtype=DTYPE, attn_implementation=attn)
            .eval()
        )


def padded_tokens(b: int, n: int) -> dict[str, Tensor]:
    """Lengths fall evenly from n to 3n/4, padded on the right."""
    lengths = torch.linspace(n, 0.75 * n, b, device=DEVICE)
    mask = (torch.arange(n, device=DEVICE) < lengths[:, None]).long()
    return {
        "input_ids": torch.randint(3, 1024, (b, n), device=DEVICE) * mask,
        "attention_mask": mask,
    }


@workload("models", "llama", config=LLAMA, shape=(2, 4096), attns=("sdpa", "flex_attention"))
@workload("models", "gemma2", config=GEMMA2, shape=(2, 4096), attns=("eager", "flex_attention"))
@workload("models", "gpt_oss", config=GPT_OSS, shape=(2, 2048), attns=("eager", "flex_attention"))
@workload(
    "models",
    "bloom",
    config=dict(model_type="bloom", hidden_size=1024, n_head=16),
    shape=(4, 2048),
    attns=("eager",),
)
@workload(
    "models", "bert", config=dict(model_type="bert"), shape=(64, 512), attns=("sdpa", "eager")
)
@workload(
    "models",
    "modernbert",
    config=dict(model_type="modernbert", cls_token_id=1, sep_token_id=2),
    shape=(4, 4096),
    attns=("sdpa", "flex_attention"),
)
@workload(
    "models",
    "t5",
    config=dict(model_type="t5", d_model=768, d_ff=3072, num_heads=12),
    shape=(16, 1024),
    attns=("sdpa", "eager"),
)
def model(config: dict[str, Any], shape: tuple[int, int], attns: tuple[str, ...]) -> Problem:
    """Four layers. We take the first `attn_implementation`, which is what a user has."""
    inputs = padded_tokens(*shape)
    is_t5 = config["model_type"] == "t5"
    layers = dict(num_layers=4) if is_t5 else dict(num_hidden_layers=4)

    def entry(attn: str) -> Entry:
        net = instantiate(
            "AutoModelForTextEncoding" if is_t5 else "AutoModel",
            config | layers | dict(use_cache=False),
            attn,
        )
        compiled = torch.compile(net, dynamic=False)
        weights = [w for name, w in net.named_parameters() if "pooler" not in name]
        return Entry(
            lambda: compiled(**inputs).last_hidden_state * inputs["attention_mask"][..., None],
            weights,
        )

    return Problem(
        partial(entry, attns[0]),
        {attn: partial(entry, attn) for attn in attns},
        device_time,
        tolerance=0.2,
    )


@workload("generate", "generate_llama", config=LLAMA, attns=("sdpa", "eager"))
@workload("generate", "generate_gemma2", config=GEMMA2, attns=("eager",))
def generate(config: dict[str, Any], attns: tuple[str, ...]) -> Problem:
    """Eight layers; 64 new tokens for 32 prompts of 512, in a static cache of 4,096."""
    inputs = {name: x.flip(-1) for name, x in padded_tokens(32, 512).items()}
    options = dict(
        min_new_tokens=64,
        max_new_tokens=64,
        do_sample=False,
        cache_implementation="static",
        max_cache_len=4096,
    )

    def entry(attn: str) -> Entry:
        net = instantiate("AutoModelForCausalLM", config | dict(num_hidden_layers=8), attn)
        return Entry(lambda: net.generate(**inputs, **options).float())

    # Random weights give near ties, so tokens part ways in bfloat16; tests compare them in float32.
    return Problem(
        partial(entry, attns[0]),
        {attn: partial(entry, attn) for attn in attns},
        wall_time,
        tolerance=math.inf,
    )
