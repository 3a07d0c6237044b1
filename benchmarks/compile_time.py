"""How much of the time to compile a training step of Llama is spent in our pass.

python benchmarks/compile_time.py --layers 32 --dynamic
"""

from __future__ import annotations

import argparse
import time
from typing import Any
from unittest import mock

import torch
import transformers

from compile_attn import _switch

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--layers", type=int, default=32)
    parser.add_argument("--dynamic", action="store_true")
    parser.add_argument("--pass-only", action="store_true", help="leave Inductor out")
    args = parser.parse_args()
    config = transformers.LlamaConfig(
        num_hidden_layers=args.layers,
        hidden_size=256,
        intermediate_size=512,
        num_attention_heads=8,
        num_key_value_heads=2,
        vocab_size=1024,
        use_cache=False,
        attn_implementation="eager",
    )
    model = transformers.LlamaModel(config).to(DEVICE)
    tokens = torch.randint(1024, (2, 48), device=DEVICE)
    fuse, in_pass = _switch.fuse_attention, []

    def timed(*arguments: Any, **options: Any) -> Any:
        start = time.thread_time()
        result = fuse(*arguments, **options)
        in_pass.append(time.thread_time() - start)
        return result

    torch.compiler.config.force_disable_caches = True
    options = {"backend": "eager" if args.pass_only else "inductor"}
    compiled = torch.compile(model, backend="compile_attn", dynamic=args.dynamic, options=options)
    with mock.patch.object(_switch, "fuse_attention", timed):
        start = time.perf_counter()
        states = compiled(tokens, attention_mask=torch.ones_like(tokens)).last_hidden_state
        forward = time.perf_counter() - start
        states.sum().backward()
        both = time.perf_counter() - start
    print(f"The pass: {sum(in_pass):.2f} s. Forward: {forward:.0f} s. With backward: {both:.0f} s.")


if __name__ == "__main__":
    main()
