"""Times attention with no mask or a causal one beside cuDNN: 16,384 tokens, model width 2,048."""

from __future__ import annotations

import itertools
import statistics
import warnings
from functools import partial

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel
from variants import disagreement, measure_function
from workloads import attend, qkv, scores

import compile_attn


def program(q: Tensor, k: Tensor, v: Tensor, is_causal: bool) -> Tensor:
    s, i, j = scores(q, k)
    return attend(s, v, j <= i if is_causal else None)


def cudnn(q: Tensor, k: Tensor, v: Tensor, is_causal: bool) -> Tensor:
    with sdpa_kernel(SDPBackend.CUDNN_ATTENTION):
        return F.scaled_dot_product_attention(q, k, v, is_causal=is_causal)


def main() -> None:
    if not torch.cuda.is_available():
        raise SystemExit("this benchmark needs a GPU")
    warnings.filterwarnings("error", "compile_attn")  # A fallback is not our kernels.
    compile_attn.enable("triton")
    print(f"{torch.cuda.get_device_name()}, torch {torch.__version__}")
    print("head size | length | causal | ms forward / with backward: cuDNN | ours")
    ratios = []
    for width, length, is_causal in itertools.product(
        (64, 128), (1024, 4096, 16384), (False, True)
    ):
        torch.compiler.reset()
        inputs = qkv(16384 // length, 2048 // width, 2048 // width, length, width)
        compiled = torch.compile(program, dynamic=False, fullgraph=True)
        peer, ours = (
            measure_function(partial(f, is_causal=is_causal), inputs) for f in (cudnn, compiled)
        )
        if (off := disagreement(ours, peer)) > 0.03:
            raise SystemExit(f"the results differ by {off:.2g}")
        cells = (f"{x.forward:.2f} / {x.training:.2f}" for x in (peer, ours))
        print(f"| {width} | {length} | {is_causal} |", " | ".join(cells), "|", flush=True)
        ratios.append((peer.forward / ours.forward, peer.training / ours.training))
    forward, training = map(statistics.geometric_mean, zip(*ratios, strict=True))
    print(f"{forward:.2f} times cuDNN forward, {training:.2f} with backward")


if __name__ == "__main__":
    main()
