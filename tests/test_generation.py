"""`model.compile()` and then `generate()` gives eager's tokens, with every site fused.

`ALL_TESTS=1` runs every family with every cache and both kinds of attention, through
Inductor's code generation.
"""

import logging
from itertools import product

import pytest
import torch

import compile_attn
from tests import zoo
from tests.harness import DEVICE, RUNS_ALL, observe

BACKEND = "triton" if DEVICE == "cuda" else "auto"
FAMILIES = ["llama", "mistral", "gemma2", "gpt_oss", "gpt2", "t5", "whisper"]
CACHES = ["dynamic", "static", "none"]
SEARCHES = {
    "greedy": {"do_sample": False},
    "sampling": {"do_sample": True, "top_k": 20},
    "beams": {"do_sample": False, "num_beams": 3},
}
NEW_TOKENS = 6

QUICK = [("gpt_oss", "eager", "static", "greedy")]
ALL = [
    *product(FAMILIES, ["eager", "sdpa"], CACHES, ["greedy"]),
    *product(["llama"], ["eager"], CACHES[:2], ["sampling", "beams"]),
]
CASES = [x for x in (ALL if RUNS_ALL else QUICK) if zoo.supports(*x[:2])]


def left_padded_prompts(case):
    prompts = zoo.text(left=True)
    if "input_features" in case.inputs:  # Speech is not padded, so the text that it continues is.
        prompts = {f"decoder_{key}": x for key, x in prompts.items()}
        prompts["input_features"] = case.inputs["input_features"]
    return {key: x.to(DEVICE) for key, x in prompts.items()}


def generate(name, attn, cache, search, compiles):
    case = zoo.build(name, DEVICE, attn=attn)
    if compiles:
        case.model.compile()
        if case.model.config.is_encoder_decoder:  # `generate` calls it by itself.
            case.model.get_encoder().compile()
    torch.manual_seed(0)
    with torch.backends.cudnn.flags(enabled=True, allow_tf32=False):
        return case.model.generate(
            **left_padded_prompts(case),
            **SEARCHES[search],
            **{"use_cache": False} if cache == "none" else {"cache_implementation": cache},
            min_new_tokens=NEW_TOKENS,
            max_new_tokens=NEW_TOKENS,
            disable_compile=True,
            output_logits=True,
            return_dict_in_generate=True,
        )


def fused_calls(name, cache):
    """Each model has two layers. T5 starts from one token, and a lone key is left alone."""
    if name not in ("t5", "whisper"):
        return 2 * NEW_TOKENS
    return 2 + 4 * NEW_TOKENS - 2 * (name == "t5" and cache != "static")


@pytest.mark.parametrize(("name", "attn", "cache", "search"), CASES)
def test_generation(name, attn, cache, search, caplog):
    eager = generate(name, attn, cache, search, compiles=False)
    with observe() as stock:
        generate(name, attn, cache, search, compiles=True)
    compile_attn.enable(BACKEND, strict=True)
    with observe(codegen=RUNS_ALL) as ours, caplog.at_level(logging.INFO, "compile_attn"):
        got = generate(name, attn, cache, search, compiles=True)

    assert torch.equal(got.sequences, eager.sequences)
    torch.testing.assert_close(got.logits, eager.logits, atol=3e-4, rtol=3e-4)
    assert len(ours.graphs) <= len(stock.graphs)
    refusals = [x for x in caplog.messages if "unfused" in x]
    assert [x for x in refusals if "one key" not in x and "a router" not in x] == []
    if any("kept PyTorch's" in x for x in caplog.messages):  # For SDPA with no mask.
        assert attn == "sdpa" and ours.ran.total() > 0
    else:
        assert ours.ran.total() == fused_calls(name, cache)
