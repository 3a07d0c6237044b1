"""Unchanged models, run as their tutorials run them, beside stock torch.compile."""

from __future__ import annotations

import itertools
import math
import random
from functools import partial
from typing import Any

import torch
from torch import Tensor

from suites.models import LLAMA, instantiate
from suites.parts import (
    first_keys,
    randn,
)
from suites.problem import (
    DEVICE,
    Entry,
    Problem,
    device_time,
    wall_time,
    workload,
)


def text(b: int, n: int, least: float = 0.3, left: bool = False) -> dict[str, Tensor]:
    mask = first_keys(b, n, least).long()
    mask = mask.flip(-1) if left else mask
    return {
        "input_ids": torch.randint(3, 1024, (b, n), device=DEVICE) * mask,
        "attention_mask": mask,
    }


BERT = dict(model_type="bert", num_hidden_layers=6)
MINILM = BERT | dict(hidden_size=384, intermediate_size=1536)


@workload("jobs", "tune_bert", config=BERT, batch=32, lengths=(40, 300), new=False)
@workload(
    "jobs",
    "tune_llama",
    config=LLAMA | dict(num_hidden_layers=4),
    batch=4,
    lengths=(300, 1500),
    new=True,
)
@workload(
    "jobs", "embed_minilm", config=MINILM, batch=32, lengths=(16, 256), new=False, train=False
)
@workload(
    "jobs", "embed_new_lengths", config=MINILM, batch=32, lengths=(16, 256), new=True, train=False
)
def changing_lengths(
    config: dict[str, Any], batch: int, lengths: tuple[int, int], new: bool, train: bool = True
) -> Problem:
    """One call is 16 batches, padded to their longest sequences. The lengths may be `new`."""

    def entry() -> Entry:
        torch.backends.cuda.enable_cudnn_sdp(not new)
        net = instantiate("AutoModel", config | dict(use_cache=False), "sdpa").train(train)
        model = torch.compile(net)
        sizes = random.Random(0).sample(range(*lengths), 16 * 13 if new else 16)
        batches = itertools.cycle([text(batch, n) for n in sizes])

        def call() -> Tensor:
            with torch.set_grad_enabled(train):
                for inputs in itertools.islice(batches, 16):
                    loss = (
                        (model(**inputs).last_hidden_state * inputs["attention_mask"][..., None])
                        .float()
                        .abs()
                        .mean()
                    )
                    if train:
                        loss.backward()
                        net.zero_grad()
            return loss.detach()

        return Entry(call)

    return Problem(entry, dict(stock=entry), wall_time, tolerance=0.05)


@workload("jobs", "chat_static_cache", batch=1, cache="static")
@workload("jobs", "chat_growing_cache", batch=1, cache=None)
@workload("jobs", "batch_static_cache", batch=16, cache="static")
def chat(batch: int, cache: str | None) -> Problem:
    """48 new tokens after a prompt of 700. A static cache is just long enough for them."""
    inputs = text(batch, 700, 0.5 if batch > 1 else 1.0, left=True)
    options = dict(
        min_new_tokens=48, max_new_tokens=48, do_sample=False, cache_implementation=cache
    )

    def entry(compiled: bool) -> Entry:
        net = instantiate("AutoModelForCausalLM", LLAMA | dict(num_hidden_layers=6), "sdpa")
        if compiled and not cache:  # With a static cache, transformers compiles by itself.
            net.compile()
        return Entry(lambda: net.generate(**inputs, **options).float())

    peers = dict(stock=partial(entry, True)) | (
        {} if cache else dict(uncompiled=partial(entry, False))
    )
    return Problem(partial(entry, True), peers, wall_time, tolerance=math.inf, warm_ups=2)


@workload(
    "jobs",
    "train_gpt2",
    config=dict(model_type="gpt2", num_hidden_layers=4, use_cache=False),
    inputs=lambda: text(16, 1024, 1.0),
)
@workload(
    "jobs",
    "train_deberta",
    config=dict(
        model_type="deberta-v2",
        hidden_size=768,
        num_attention_heads=12,
        intermediate_size=3072,
        num_hidden_layers=3,
        relative_attention=True,
        position_buckets=256,
        pos_att_type=["p2c", "c2p"],
        share_att_key=True,
    ),
    inputs=lambda: text(32, 512),
    attn="eager",
)
@workload(
    "jobs",
    "train_swin",
    config=dict(model_type="swin", depths=[2, 2], num_heads=[3, 6], drop_path_rate=0.0),
    inputs=lambda: {"pixel_values": randn(128, 3, 224, 224, grad=False)},
    attn="eager",
)
@workload(
    "jobs",
    "train_mostly_padding",
    config=dict(model_type="bert", num_hidden_layers=4),
    inputs=lambda: text(64, 512, 0.05),
)
def training_step(config: dict[str, Any], inputs: Any, attn: str = "sdpa") -> Problem:
    """In training mode, so with the model's own dropout."""
    given = inputs()

    def entry() -> Entry:
        net = instantiate("AutoModel", config, attn).train()
        model = torch.compile(net)
        return Entry(
            lambda: model(**given).last_hidden_state,
            [w for name, w in net.named_parameters() if "pooler" not in name],
        )

    return Problem(entry, dict(stock=entry), device_time, tolerance=math.inf, passes=("training",))
