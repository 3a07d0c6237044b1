"""`generate()` on an unchanged transformers model, with its attention fused in every step.

The model is a small Gemma 2 with random weights, so nothing is downloaded. It has a soft cap and a
sliding window. A pretrained model needs the same two calls, `enable()` and `compile()`.
"""

from __future__ import annotations

import argparse
import logging

import torch
from transformers import AutoModelForCausalLM, Gemma2Config

import compile_attn


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--cache", choices=["static", "dynamic"], default="static")
    parser.add_argument("--layers", type=int, default=2)
    parser.add_argument("--tokens", type=int, default=12, help="how many to generate")
    args = parser.parse_args()
    logging.basicConfig(format="%(message)s")
    logging.getLogger("compile_attn").setLevel(logging.INFO)  # Says what was fused.

    torch.manual_seed(0)
    device = "cuda" if torch.cuda.is_available() else "cpu"
    config = Gemma2Config(
        vocab_size=256,
        hidden_size=64,
        intermediate_size=128,
        num_hidden_layers=args.layers,
        head_dim=16,
        sliding_window=32,
        initializer_range=0.2,
        tie_word_embeddings=False,
    )
    model = AutoModelForCausalLM.from_config(config, attn_implementation="eager").to(device).eval()
    prompts = torch.randint(3, config.vocab_size, (2, 16), device=device)
    prompts[1, :5] = config.pad_token_id  # The shorter prompt is padded on the left.
    options = {
        "attention_mask": prompts != config.pad_token_id,
        "cache_implementation": args.cache,
        "max_new_tokens": args.tokens,
        "do_sample": False,
        "disable_compile": True,  # Else transformers compiles static steps on a GPU by itself.
    }
    eager = model.generate(prompts, **options)

    compile_attn.enable()
    model.compile()  # `torch.compile(model).generate` would run the original, uncompiled.
    fused = model.generate(prompts, **options)

    print(*fused[:, prompts.shape[1] :].tolist(), sep="\n")
    torch.testing.assert_close(fused, eager)
    print("These are the tokens that eager generates.")


if __name__ == "__main__":
    main()
