"""Trains transformers' own DeepSeek-V4, unchanged, with each query reading only its chosen keys.

The model is tiny and has random weights, so nothing is downloaded.
"""

from __future__ import annotations

import argparse
import copy

import torch
from torch import Tensor, nn
from transformers import AutoModelForCausalLM, DeepseekV4Config

import compile_attn

LAYERS = ["compressed_sparse_attention", "heavily_compressed_attention", "sliding_attention"]


def train(model: nn.Module, tokens: Tensor, steps: int) -> list[float]:
    optimiser, losses = torch.optim.SGD(model.parameters(), lr=0.1), []
    for _ in range(steps):
        loss = model(input_ids=tokens, labels=tokens, use_cache=False).loss
        optimiser.zero_grad()
        loss.backward()
        optimiser.step()
        losses.append(loss.item())
    return losses


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--layers", type=int, choices=[1, 2, 3], default=2)
    parser.add_argument("--steps", type=int, default=5)
    args = parser.parse_args()

    torch.manual_seed(0)
    device = "cuda" if torch.cuda.is_available() else "cpu"
    config = DeepseekV4Config(
        vocab_size=128,
        hidden_size=64,
        num_hidden_layers=args.layers,
        layer_types=LAYERS[: args.layers],
        compress_rates={"compressed_sparse_attention": 4, "heavily_compressed_attention": 16},
        sliding_window=16,
        num_attention_heads=8,
        head_dim=32,
        q_lora_rank=32,
        o_groups=2,
        o_lora_rank=32,
        partial_rotary_factor=0.25,
        index_n_heads=8,
        index_head_dim=32,
        index_topk=8,
        mlp_layer_types=["moe"] * args.layers,
        n_routed_experts=2,
        num_experts_per_tok=2,
        moe_intermediate_size=32,
        hc_sinkhorn_iters=1,
    )
    model = AutoModelForCausalLM.from_config(config, experts_implementation="batched_mm").to(device)
    tokens = torch.randint(config.vocab_size, (2, 96), device=device)
    eager = train(copy.deepcopy(model), tokens, args.steps)

    compile_attn.enable(strict=True)
    model.compile()
    losses = train(model, tokens, args.steps)
    for step, (loss, eager_loss) in enumerate(zip(losses, eager, strict=True)):
        print(f"step {step}: loss {loss:.4f}, and {eager_loss:.4f} in eager")
    torch.testing.assert_close(losses, eager, atol=1e-3, rtol=0)


if __name__ == "__main__":
    main()
