"""transformers' own callers of FlashAttention, given our functions, against its eager attention."""

from functools import wraps

import pytest
import torch
import transformers.modeling_flash_attention_utils as utils

from compile_attn import functional
from tests import zoo
from tests.harness import DEVICE, cotangent

pytestmark = zoo.needs_release_5


@pytest.fixture
def calls(monkeypatch):
    """Stands in for the import of flash_attn, and lists the functions that then run."""
    names = ("flash_attn_func", "flash_attn_varlen_func", "flash_attn_with_kvcache")
    called = set()

    def noting(name):
        @wraps(function := getattr(functional, name))
        def call(*args, **kwargs):
            called.add(name)
            return function(*args, **kwargs)

        return call

    imported = (*map(noting, names), utils._pad_input, utils._unpad_input)
    monkeypatch.setattr(utils, "_lazy_imports", lambda *_, **__: imported)
    monkeypatch.setattr(utils, "_loaded_implementation", None)
    return called


def use_flash(model):
    model.config._attn_implementation_internal = "flash_attention_2"


INPUTS = {
    "dense": (lambda: {"input_ids": zoo.text()["input_ids"][:1]}, "flash_attn_func"),
    "padded": (zoo.prompt, "flash_attn_varlen_func"),
    "packed": (
        lambda: {name: zoo.packed_prompts()[name][:1] for name in ("input_ids", "position_ids")},
        "flash_attn_varlen_func",
    ),
}


@pytest.mark.parametrize(
    ("family", "kind"),
    [*(("gpt_oss", x) for x in INPUTS), ("gemma2", "padded"), ("llama", "packed")],
)
def test_logits_and_gradients(family, kind, calls):
    model, (make, function) = zoo.build(family, DEVICE).model, INPUTS[kind]
    inputs = {name: x.to(DEVICE) for name, x in make().items() if name != "use_cache"}
    is_token = inputs.get("attention_mask", inputs["input_ids"]) > 0

    def results(*pieces):
        logits = torch.cat([model(**x, use_cache=False).logits for x in pieces], 1)[is_token]
        return logits, *torch.autograd.grad(logits, list(model.parameters()), cotangent(logits, 0))

    cuts = (slice(25), slice(25, None)) if kind == "packed" else (slice(None),)
    wanted = results(*({name: x[:, cut] for name, x in inputs.items()} for cut in cuts))
    use_flash(model)
    torch.testing.assert_close(results(inputs), wanted, atol=1e-3, rtol=1e-3)
    assert calls == {function}


def test_generation(calls):
    model = zoo.build("gpt_oss", DEVICE).model
    prompts = {name: x.to(DEVICE) for name, x in zoo.text(left=True).items()}
    options = {"max_new_tokens": 3, "output_logits": True, "return_dict_in_generate": True}
    wanted = model.generate(**prompts, **options).logits
    use_flash(model)
    torch.testing.assert_close(
        model.generate(**prompts, **options).logits, wanted, atol=1e-3, rtol=0
    )
    assert calls
