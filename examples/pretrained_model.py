"""Compile an unchanged HuggingFace model, and see what was fused and what that changed."""

from __future__ import annotations

import argparse
import logging
import os
import statistics
import timeit
from collections.abc import Callable
from itertools import accumulate

os.environ.setdefault("KINETO_LOG_LEVEL", "6")  # The profiler would announce itself.

import torch
import transformers
from torch import Tensor

import compile_attn

DEFAULT_MODEL = "distilbert/distilgpt2"
DEVICE = "cuda" if torch.cuda.is_available() else "cpu"


def load(name: str, attention: str) -> torch.nn.Module:
    options = {"attn_implementation": attention, "dtype": torch.float32}
    try:
        model = transformers.AutoModel.from_pretrained(name, **options)
    except OSError as error:
        if name != DEFAULT_MODEL:
            raise SystemExit(f"Cannot load {name}: {str(error).splitlines()[0]}") from error
        print(f"Note: {name} could not be downloaded, so its weights are random.")
        model = transformers.AutoModel.from_config(transformers.GPT2Config(n_layer=6), **options)
    return model.to(DEVICE).eval()


def milliseconds(call: Callable[[], Tensor]) -> float:
    def finish() -> None:
        call()[0, 0, 0].item()  # Waits for a GPU.

    return 1e3 * statistics.median(timeit.repeat(finish, number=1, repeat=5))


def peak_mib(call: Callable[[], Tensor]) -> float:
    """Beyond the weights."""
    with torch.profiler.profile(profile_memory=True, acc_events=True) as profiler:
        call()
    events = sorted(profiler.profiler.kineto_results.events(), key=lambda event: event.start_ns())
    changes = (event.nbytes() for event in events if event.name() == "[memory]")
    return max(accumulate(changes)) / 2**20


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default=DEFAULT_MODEL, help="a name on the hub, or a folder")
    parser.add_argument("--attention", default="eager", choices=["eager", "sdpa"])
    parser.add_argument("--length", type=int, default=1024)
    args = parser.parse_args()
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    torch.manual_seed(0)
    torch.set_grad_enabled(False)

    model = load(args.model, args.attention)
    tokens = torch.randint(model.config.vocab_size, (2, args.length), device=DEVICE)
    mask = torch.ones_like(tokens)
    mask[1, args.length * 3 // 4 :] = 0
    inputs = {"input_ids": tokens, "attention_mask": mask, "use_cache": False}
    print(f"{args.model} on the {DEVICE}: 2 x {args.length} tokens. Compiling takes a minute.")

    messages: list[str] = []
    handler = logging.Handler()
    handler.emit = lambda record: messages.append(record.getMessage())
    logging.getLogger("compile_attn").addHandler(handler)
    logging.getLogger("compile_attn").setLevel(logging.INFO)

    def report(label: str, module: Callable[..., transformers.utils.ModelOutput]) -> Tensor:
        def call() -> Tensor:
            return module(**inputs).last_hidden_state

        result = call()
        print(f"{label:28} {milliseconds(call):8.1f} ms {peak_mib(call):6.0f} MiB", flush=True)
        return result

    eager = report("eager", model)
    report("torch.compile", torch.compile(model))
    compile_attn.enable()
    ours = report("torch.compile + compile_attn", torch.compile(model))

    print(f"sites fused: {sum(message.startswith('fused') for message in messages)}")
    print(f"difference from eager: {(ours - eager).norm() / eager.norm():.1e}, relative")


if __name__ == "__main__":
    main()
