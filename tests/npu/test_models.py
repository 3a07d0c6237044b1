"""Which call each family of models becomes. The results are compared with eager's on the way."""

from dataclasses import replace

import pytest
import torch

import compile_attn
from tests import zoo
from tests.harness import DEVICE, assert_agree, evaluate, observe, slow
from tests.npu.emulator import BACKWARD, FORWARD, INFERENCE, TRIANGLE, UNLIMITED, operators
from tests.test_models import MODEL_FLOOR
from tests.zoo import BATCH, LENGTH, WINDOW

AHEAD = torch.arange(LENGTH) - torch.arange(LENGTH)[:, None]
# docs/ascend.md says why.
TILED_CALLS = {"big_bird": 8, "gemma2": 2, "longformer_local": 2, "openai_gpt": 2}
NEVER_FUSED = ("deberta", "longformer")


def check_model(name, train=True, adjust=lambda inputs: inputs):
    case = zoo.build(name, DEVICE)
    inputs, weights = adjust(case.inputs), dict(case.model.named_parameters())

    def results(model):
        return evaluate(lambda: case.output(model(**inputs)), weights, train)

    eager = results(case.model)
    compile_attn.enable("npu")
    with observe() as observed:
        assert_agree(results(torch.compile(case.model)), eager, eager, MODEL_FLOOR)
    return observed


def forward_calls(calls, name, train=True, **options):
    """Each site is one forward call, and in training one backward call that matches it."""
    assert check_model(name, train, **options).lowerings == {"npu"}
    sites = zoo.FAMILIES[name].sites
    assert operators(calls) == [FORWARD] * sites + [BACKWARD] * sites * train
    for forward, backward in zip(calls[:sites], reversed(calls[sites:])):
        assert (band(backward), backward.scale_value) == (band(forward), forward.scale)
    return calls[:sites]


def band(call):
    return call.sparse_mode, call.pre_tokens, call.next_tokens


def padding(name):
    return zoo.build(name).inputs["attention_mask"][:, None, None] == 0


@slow
@pytest.mark.filterwarnings("ignore:compile_attn falls back")
@pytest.mark.parametrize("name", zoo.FAMILIES)
def test_every_model(name):
    ran = check_model(name).ran
    assert ran["tiled", "forward"] == TILED_CALLS.get(name, 0)
    assert bool(ran) == (name not in NEVER_FUSED)


def test_causal_llama_takes_the_compressed_mask(calls):
    def unpadded(inputs):
        return {"input_ids": inputs["input_ids"], "use_cache": True}

    for call in forward_calls(calls, "llama", adjust=unpadded):
        assert (call.sparse_mode, call.inner_precise, call.pse) == (2, 0, None)
        assert torch.equal(call.atten_mask, TRIANGLE)
        assert (call.head_num, call.scale, call.keep_prob) == (4, 0.25, 1)
        assert call.key.shape[call.input_layout.index("N")] == 2


def test_padded_llama_stores_its_mask_and_skips_the_future(calls):
    for call in forward_calls(calls, "llama"):
        assert (band(call), call.inner_precise, call.pse) == ((0, UNLIMITED, 0), 2, None)
        assert torch.equal(call.atten_mask, (AHEAD > 0) | padding("llama"))


def test_packed_llama_passes_its_lengths(calls):
    positions = zoo.build("llama_packed").inputs["position_ids"].expand(BATCH, -1).flatten()
    ends = [*(positions == 0).nonzero()[1:, 0].tolist(), BATCH * LENGTH]
    for call in forward_calls(calls, "llama_packed"):
        assert (call.input_layout, call.sparse_mode) == ("TND", 3)
        assert call.actual_seq_qlen == call.actual_seq_kvlen == ends
        assert torch.equal(call.atten_mask, TRIANGLE)


def test_mistral_skips_what_is_outside_its_window(calls):
    for call in forward_calls(calls, "mistral"):
        assert band(call) == (0, WINDOW - 1, 0)
        assert torch.equal(call.atten_mask, (AHEAD > 0) | (AHEAD <= -WINDOW) | padding("mistral"))


def test_gpt_oss_passes_its_sinks(calls):
    local, whole = forward_calls(calls, "gpt_oss")
    assert (band(local), band(whole)) == ((0, WINDOW - 1, 0), (0, UNLIMITED, 0))
    for call, layer in zip((local, whole), zoo.build("gpt_oss").model.model.layers):
        assert torch.equal(call.sink, layer.self_attn.sinks)


def test_bloom_passes_one_row_of_bias(calls):
    for call in forward_calls(calls, "bloom"):
        assert (call.pse.shape, call.pse_type) == ((BATCH, 4, 1, LENGTH), 0)
        assert (band(call), call.atten_mask.shape) == (
            (0, UNLIMITED, 0),
            (BATCH, 1, LENGTH, LENGTH),
        )


def test_bert_expands_its_padding_mask(calls):
    for call in forward_calls(calls, "bert"):
        assert (band(call), call.input_layout) == ((0, UNLIMITED, UNLIMITED), "BSND")
        assert torch.equal(call.atten_mask, padding("bert").expand(BATCH, 1, LENGTH, LENGTH))


def test_vit_needs_no_mask(calls):
    for call in forward_calls(calls, "vit"):
        assert (call.atten_mask, call.pse, call.input_layout) == (None, None, "BSND")


def test_t5_inference_shares_its_bias_over_the_batch(calls):
    found = forward_calls(calls, "t5", train=False)
    shapes = [None if x.pse is None else x.pse.shape for x in found]
    decoder = [(1, 4, zoo.TARGET_LENGTH, zoo.TARGET_LENGTH), None]
    assert shapes == [(1, 4, LENGTH, LENGTH)] * 2 + decoder * 2
    assert {x.scale for x in found} == {1}


def test_deepseek_v4_masks_its_compressed_keys(calls, monkeypatch):
    family = zoo.FAMILIES["deepseek_v4"]  # Its first layer is slow to trace, and is like GPT-OSS's.
    kinds = {name: family.config[name][1:] for name in ("layer_types", "mlp_layer_types")}
    config = family.config | kinds | {"num_hidden_layers": 2, "hc_sinkhorn_iters": 1}
    monkeypatch.setitem(zoo.FAMILIES, "deepseek_v4", replace(family, sites=2, config=config))
    found = forward_calls(calls, "deepseek_v4")
    assert [x.atten_mask.shape[-2:] for x in found] == [(LENGTH, LENGTH + n) for n in (10, 5)]
    assert [x.sink.shape for x in found] == [(4,)] * 2
    assert [x.pse for x in found] == [None] * 2


def test_a_decoding_step_takes_the_inference_operator(calls):
    case = zoo.build("llama", dtype=torch.bfloat16)
    options = {"max_new_tokens": 2, "do_sample": False, "disable_compile": True}
    options |= {"output_logits": True, "return_dict_in_generate": True}
    options |= {name: case.inputs[name] for name in ("input_ids", "attention_mask")}
    eager = case.model.generate(**options, cache_implementation="static")
    compile_attn.enable("npu")
    with observe():
        case.model.compile()
        got = case.model.generate(**options, cache_implementation="static")
    torch.testing.assert_close(got.logits, eager.logits, atol=0.1, rtol=0.02)
    assert operators(calls) == [FORWARD] * 2 + [INFERENCE] * 2
    for call in calls[2:]:
        assert (call.num_heads, call.num_key_value_heads, call.scale) == (4, 2, 0.25)
        assert call.input_layout == "BNSD"
        assert call.atten_mask is None  # `generate` builds the mask, so here it is one row of bias.
        assert torch.equal(call.pse_shift[:, :1, :, :LENGTH] != 0, padding("llama"))
