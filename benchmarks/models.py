"""Times unchanged transformers models on a GPU, in bfloat16, with and without compile_attn.

    python benchmarks/models.py                    all models
    python benchmarks/models.py llama --profile    one, with the kernels that take the most time

Each has four layers at its released width, and a padded batch. The peers are stock torch.compile
with each `attn_implementation` that computes the model correctly. We take the first of them.
"""

from __future__ import annotations

import argparse
import multiprocessing
import statistics
import warnings
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor
from dataclasses import dataclass
from functools import cache
from typing import Any

import torch
import transformers
from torch import Tensor
from variants import Result, disagreement, milliseconds

import compile_attn

OURS = "ours"
TOLERANCE = 0.2  # bfloat16 gradients, through four layers.
COMMON = dict(vocab_size=1024, pad_token_id=0, bos_token_id=1, eos_token_id=2, use_cache=False)


@dataclass(frozen=True)
class Model:
    shape: tuple[int, int]
    peers: tuple[str, ...]
    config: dict[str, Any]


def sizes(hidden: int, intermediate: int, heads: int, key_heads: int) -> dict[str, int]:
    widths = dict(hidden_size=hidden, intermediate_size=intermediate)
    return widths | dict(num_attention_heads=heads, num_key_value_heads=key_heads)


FLEX = "flex_attention"
MODELS = {
    "llama": Model((2, 4096), ("sdpa", FLEX), sizes(2048, 8192, 32, 8)),
    "gemma2": Model((2, 4096), ("eager", FLEX), sizes(2304, 9216, 8, 4) | dict(head_dim=256)),
    # With every expert chosen, rounding has no ties to flip.
    "gpt_oss": Model((2, 2048), ("eager", FLEX), dict(num_local_experts=2, num_experts_per_tok=2)),
    "bloom": Model((4, 2048), ("eager",), dict(hidden_size=1024, n_head=16)),
    "bert": Model((64, 512), ("sdpa", "eager"), {}),
    "modernbert": Model((4, 4096), ("sdpa", FLEX), dict(cls_token_id=1, sep_token_id=2)),
    "t5": Model((16, 1024), ("sdpa", "eager"), dict(d_model=768, d_ff=3072, num_heads=12)),
}


class Entry:
    """One way to run a model. Each lives in a process of its own, so that all compile at once."""

    def __init__(self, name: str, label: str) -> None:
        warnings.simplefilter("ignore")
        warnings.filterwarnings("error", "compile_attn")
        model = MODELS[name]
        if label == OURS:
            compile_attn.enable()
        torch.manual_seed(0)
        self.inputs = padded_tokens(*model.shape)
        net = instantiate(name, model.peers[0] if label == OURS else label)
        self.weights = [w for key, w in net.named_parameters() if "pooler" not in key]
        self.compiled = torch.compile(net, dynamic=False)
        out = self.forward()
        torch.manual_seed(1)
        self.seed = torch.randn_like(out)

    def call(self) -> Tensor:
        states = self.compiled(**self.inputs).last_hidden_state
        return states * self.inputs["attention_mask"][..., None]

    @torch.no_grad()
    def forward(self) -> Tensor:
        return self.call()

    def train(self) -> tuple[Tensor, ...]:
        return torch.autograd.grad(self.call(), self.weights, self.seed, materialize_grads=True)


entry = cache(Entry)


def padded_tokens(batch: int, length: int) -> dict[str, Tensor]:
    """Lengths fall evenly to three quarters, padded on the right."""
    lengths = torch.linspace(length, 0.75 * length, batch, device="cuda")
    mask = (torch.arange(length, device="cuda") < lengths[:, None]).long()
    tokens = torch.randint(3, COMMON["vocab_size"], (batch, length), device="cuda")
    return {"input_ids": tokens * mask, "attention_mask": mask}


def instantiate(name: str, attention: str) -> Any:
    is_t5 = name == "t5"
    layers = dict(num_layers=4) if is_t5 else dict(num_hidden_layers=4)
    config = transformers.AutoConfig.for_model(name, **COMMON, **MODELS[name].config, **layers)
    kind = transformers.AutoModelForTextEncoding if is_t5 else transformers.AutoModel
    with torch.device("cuda"):
        return kind.from_config(config, dtype=torch.bfloat16, attn_implementation=attention).eval()


def prepare(name: str, label: str) -> None:
    entry(name, label).train()
    torch.cuda.empty_cache()


def measure(name: str, label: str, profile: bool) -> tuple[Result, str]:
    own = entry(name, label)
    times = milliseconds(own.forward), milliseconds(own.train)
    before = torch.cuda.memory_allocated()
    torch.cuda.reset_peak_memory_stats()
    gradients = own.train()[:5]
    gib = (torch.cuda.max_memory_allocated() - before) / 2**30
    values = tuple(x.flatten()[: 2**20].cpu() for x in (own.forward(), *gradients))
    kernels = longest_kernels(own) if profile else ""
    torch.cuda.empty_cache()
    return Result(*times, gib, values), kernels


def longest_kernels(own: Entry) -> str:
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA]) as profile:
        own.train()
        torch.cuda.synchronize()
    events = sorted(profile.key_averages(), key=lambda event: -event.device_time_total)
    lines = [f"{x.device_time_total / 1e3:10.2f} ms {x.count:3} {x.key[:70]}" for x in events[:12]]
    total = sum(x.device_time_total for x in events) / 1e3
    return "\n".join([*lines, f"{total:10.2f} ms on the device, in training", ""])


def compare(name: str, workers: dict[str, ProcessPoolExecutor], profile: bool) -> list[float]:
    """Prints each entry, and returns our speed against the best peer, for both passes."""
    results: dict[str, Result] = {}
    for label, worker in workers.items():
        try:
            result, kernels = worker.submit(measure, name, label, profile).result()
        except Exception as error:  # One crash must not hide the other results.
            print(f"{name:12}{label:16}{type(error).__name__}: {str(error)[:200]}", flush=True)
            continue
        finally:
            worker.shutdown(wait=False)
        figures = f"{result.forward:.2f} / {result.training:.2f} / {result.gib:.2f}"
        if (off := disagreement(result, next(iter(results.values()), result))) > TOLERANCE:
            figures += f"  WRONG: it differs from the first peer by {off:.2g}"
        else:
            results[label] = result
        print(f"{name:12}{label:16}{figures}\n{kernels}", end="", flush=True)
    if (ours := results.pop(OURS, None)) is None or not results:
        return []
    return [
        min(x.forward for x in results.values()) / ours.forward,
        min(x.training for x in results.values()) / ours.training,
    ]


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("models", nargs="*", metavar="NAME", help=", ".join(MODELS))
    parser.add_argument("--jobs", type=int, default=4, help="entries that compile at once")
    parser.add_argument("--profile", action="store_true")
    args = parser.parse_args()
    if unknown := set(args.models) - set(MODELS):
        parser.error(f"unknown models: {', '.join(sorted(unknown))}")
    if not torch.cuda.is_available():
        parser.error("this benchmark needs a GPU")

    spawn = multiprocessing.get_context("spawn")
    workers = {
        name: {label: ProcessPoolExecutor(1, spawn) for label in (*MODELS[name].peers, OURS)}
        for name in args.models or MODELS
    }

    def wait_until_compiled(name: str, label: str) -> None:
        workers[name][label].submit(prepare, name, label).exception()  # `compare` reports it.

    with ThreadPoolExecutor(args.jobs) as pool:
        for name, entries in workers.items():
            for label in entries:
                pool.submit(wait_until_compiled, name, label)
    print(f"{torch.cuda.get_device_name()}, torch {torch.__version__}")
    print("ms forward / ms with backward / GiB", flush=True)
    speedups = [compare(name, entries, args.profile) for name, entries in workers.items()]
    if not all(speedups):
        raise SystemExit("a model has no result of ours, or none of a peer")
    forward, training = map(statistics.geometric_mean, zip(*speedups, strict=True))
    print(f"{forward:.2f} times the best peer forward, {training:.2f} with backward")


if __name__ == "__main__":
    main()
