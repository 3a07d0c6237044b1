"""Tiny HuggingFace models, one for each way that transformers spells softmax attention.

    case = build("gemma2")
    logits = case.output(case.model(**case.inputs))

Every model is unchanged transformers code, built from a config with seeded random weights, so
nothing is downloaded. To add or move a family, edit its entry in `FAMILIES`; no entry depends on
another.

The cases are arranged so that a wrong kernel changes the output:

* Weights are redrawn to give scores of order one. The stock initialisation gives almost uniform
  attention and all-zero bias tables, which hides a lost scale, cap, bias or sink.
* Windows, chunks, top-k limits and soft caps are small enough to take effect.
* The second sample is padded, where the model allows it. Decoders are padded on the left, as for
  `generate()`, so they have query rows with every key masked. The others are padded on the right.
"""

from __future__ import annotations

import copy
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from operator import attrgetter
from typing import Any

import pytest
import torch
import transformers
from torch import Tensor, nn

Kwargs = dict[str, Any]

BATCH = 2
LENGTH = 40
TARGET_LENGTH = 24  # Differs from LENGTH so that cross-attention is not square.
PADDING = 7
WINDOW = 12
VOCAB = 128
PAD_TOKEN = 0
IMAGE_TOKEN = 2  # Below the range that random tokens are drawn from.
SEED = 0

IS_RELEASE_4 = transformers.__version__.startswith("4.")
needs_release_5 = pytest.mark.skipif(
    IS_RELEASE_4, reason="it needs the models and helpers of transformers 5"
)


@dataclass(frozen=True)
class Case:
    """A model ready to be called as `output(model(**inputs))`."""

    name: str
    model: nn.Module
    inputs: Kwargs
    sites: int  # Softmax-attention computations in one forward pass.
    output: Callable[[Any], Tensor]


@dataclass(frozen=True)
class Family:
    """The recipe for a `Case`."""

    model_class: str  # Attribute path below `transformers`.
    sites: int
    make_inputs: Callable[[], Kwargs]
    config: Kwargs
    output: str = "last_hidden_state"


# Inputs


def padding_mask(length: int, *, left: bool = False, padding: int = PADDING) -> Tensor:
    mask = torch.ones(BATCH, length, dtype=torch.long)
    mask[-1, :padding] = 0
    return mask if left else mask.flip(-1)


def text(length: int = LENGTH, *, left: bool = False) -> Kwargs:
    mask = padding_mask(length, left=left)
    tokens = torch.randint(3, VOCAB, (BATCH, length)).masked_fill(mask == 0, PAD_TOKEN)
    return {"input_ids": tokens, "attention_mask": mask}


def prompt() -> Kwargs:
    return text(left=True) | {"use_cache": False}


def packed_prompts() -> Kwargs:
    """Two documents in each row, told apart only by position ids that restart."""
    positions = torch.stack(
        [torch.cat([torch.arange(first), torch.arange(LENGTH - first)]) for first in (25, 9)]
    )
    return {
        "input_ids": torch.randint(3, VOCAB, (BATCH, LENGTH)),
        "position_ids": positions,
        "use_cache": False,
    }


def prompt_with_image() -> Kwargs:
    inputs = prompt() | image()
    inputs["input_ids"][:, 15:24] = IMAGE_TOKEN
    return inputs | {"token_type_ids": (inputs["input_ids"] == IMAGE_TOKEN).long()}


def target() -> Kwargs:
    return {f"decoder_{key}": value for key, value in text(TARGET_LENGTH).items()} | {
        "use_cache": False
    }


def text_and_target() -> Kwargs:
    return text() | target()


def text_with_global_token() -> Kwargs:
    is_global = torch.zeros(BATCH, LENGTH, dtype=torch.long)
    is_global[:, 0] = 1
    return text() | {"global_attention_mask": is_global}


def image(size: int = 48) -> Kwargs:
    return {"pixel_values": torch.randn(BATCH, 3, size, size)}


def text_and_image() -> Kwargs:
    return text() | image()


def document() -> Kwargs:
    corner = torch.randint(0, 500, (BATCH, LENGTH, 2))
    return text() | image(16) | {"bbox": torch.cat([corner, corner + 20], dim=-1)}


def packed_patches() -> Kwargs:
    """Two images of 24 and 16 patches, packed into one sequence."""
    return {
        "hidden_states": torch.randn(LENGTH, 3 * 2 * 4 * 4),
        "grid_thw": torch.tensor([[1, 4, 6], [1, 4, 4]]),
    }


def waveform() -> Kwargs:
    samples = 4 * LENGTH
    return {
        "input_values": torch.randn(BATCH, samples),
        "attention_mask": padding_mask(samples, padding=4 * PADDING),
    }


def mel_and_target() -> Kwargs:
    return {"input_features": torch.randn(BATCH, 16, 2 * LENGTH)} | target()


# Config fragments. Unless an entry says otherwise: 2 layers, 4 heads, head dim 16.

TOKENS = dict(vocab_size=VOCAB, pad_token_id=PAD_TOKEN, bos_token_id=1, eos_token_id=2)
STACK = dict(hidden_size=64, num_hidden_layers=2, num_attention_heads=4)
LAYERS = STACK | dict(intermediate_size=128)
TEXT = LAYERS | TOKENS
GQA = TEXT | dict(num_key_value_heads=2, head_dim=16)
LOCAL_GLOBAL = GQA | dict(
    sliding_window=WINDOW, layer_types=["sliding_attention", "full_attention"]
)
SOFTCAP = LOCAL_GLOBAL | dict(attn_logit_softcapping=2.0, query_pre_attn_scalar=24)
MOE = dict(moe_intermediate_size=32, num_experts_per_tok=2)
ROUTED = MOE | dict(n_routed_experts=4, n_group=1, topk_group=1)
MLA = (
    TEXT
    | ROUTED
    | dict(
        num_key_value_heads=4,
        first_k_dense_replace=1,
        q_lora_rank=32,
        kv_lora_rank=32,
        qk_nope_head_dim=32,
        qk_rope_head_dim=16,
        v_head_dim=32,
    )
)
INDEXER = dict(index_n_heads=8, index_head_dim=32)
GPT = TOKENS | dict(n_embd=64, n_layer=2, n_head=4, n_positions=256)
DISENTANGLED = TEXT | dict(
    relative_attention=True, pos_att_type=["c2p", "p2c"], position_biased_input=False
)
T5 = TOKENS | dict(
    d_model=64, d_kv=16, d_ff=128, num_layers=2, num_heads=4, decoder_start_token_id=1
)
ENCODER_DECODER = dict(
    d_model=64,
    encoder_layers=2,
    decoder_layers=2,
    encoder_attention_heads=4,
    decoder_attention_heads=4,
    encoder_ffn_dim=128,
    decoder_ffn_dim=128,
)
BART = TOKENS | ENCODER_DECODER | dict(decoder_start_token_id=1)
WAV2VEC = LAYERS | dict(
    vocab_size=32,
    conv_dim=(16, 16),
    conv_stride=(2, 2),
    conv_kernel=(2, 2),
    num_conv_pos_embeddings=8,
    num_conv_pos_embedding_groups=2,
)
PATCHES = dict(image_size=48, patch_size=8)
VIT = LAYERS | PATCHES
SWIN = dict(image_size=48, patch_size=4, embed_dim=64, depths=[2], num_heads=[4], window_size=6)
TWO_TOWERS = dict(text_config=TEXT, vision_config=VIT)


def decoder(model_class: str, sites: int, base: Kwargs, **config: Any) -> Family:
    return Family(model_class, sites, prompt, base | config, "logits")


def encoder(model_class: str, sites: int, base: Kwargs, **config: Any) -> Family:
    return Family(model_class, sites, text, base | config)


def seq2seq(model_class: str, sites: int, base: Kwargs, **config: Any) -> Family:
    return Family(model_class, sites, text_and_target, base | config, "logits")


def vision(model_class: str, sites: int, base: Kwargs, **config: Any) -> Family:
    return Family(model_class, sites, image, base | config)


# fmt: off
FAMILIES: dict[str, Family] = {
    # Decoders that share the attention interface.
    "llama": decoder("LlamaForCausalLM", 2, GQA),  # repeat_kv, additive mask, fp32 softmax
    "llama_packed": Family("LlamaForCausalLM", 2, packed_prompts, GQA, "logits"),  # document mask from position ids
    "mistral": decoder("MistralForCausalLM", 2, GQA, sliding_window=WINDOW),  # sliding window
    "qwen3": decoder("Qwen3ForCausalLM", 2, GQA, head_dim=32),  # normalised q and k
    "qwen3_next": decoder("Qwen3NextForCausalLM", 1, GQA | MOE, num_experts=4, shared_expert_intermediate_size=32, layer_types=["linear_attention", "full_attention"], linear_key_head_dim=16, linear_value_head_dim=16, linear_num_key_heads=2, linear_num_value_heads=4),  # output gate, next to linear attention
    "gemma2": decoder("Gemma2ForCausalLM", 2, SOFTCAP),  # tanh soft cap
    "gemma3": decoder("Gemma3ForCausalLM", 2, LOCAL_GLOBAL, num_key_value_heads=1, query_pre_attn_scalar=24),  # one KV head
    "gpt_oss": decoder("GptOssForCausalLM", 2, LOCAL_GLOBAL, num_local_experts=4, num_experts_per_tok=2),  # sink column
    "granite_swa": decoder("GraniteSWAForCausalLM", 2, LOCAL_GLOBAL, attention_multiplier=0.25),  # sink as a logsumexp gate
    "deepseek_v3": decoder("DeepseekV3ForCausalLM", 2, MLA),  # MLA: qk dim 48, v dim 32
    "deepseek_v32": decoder("DeepseekV32ForCausalLM", 2, MLA | INDEXER, index_topk=WINDOW),  # top-k scattered into the mask
    "deepseek_v4": decoder("DeepseekV4ForCausalLM", 3, TEXT | MOE | INDEXER, num_hidden_layers=3, n_routed_experts=4, head_dim=32, partial_rotary_factor=0.25, q_lora_rank=32, o_groups=2, o_lora_rank=32, sliding_window=WINDOW, index_topk=4, hc_sinkhorn_iters=2, mlp_layer_types=["moe"] * 3, layer_types=["sliding_attention", "compressed_sparse_attention", "heavily_compressed_attention"], compress_rates={"compressed_sparse_attention": 4, "heavily_compressed_attention": 8}),  # window + compressed KV + top-k + sinks, K is V
    "phi3": decoder("Phi3ForCausalLM", 2, TEXT, num_key_value_heads=2),  # q, k, v sliced from one projection
    "diffllama": decoder("DiffLlamaForCausalLM", 4, GQA),  # the same q and k against two halves of v
    "doge": decoder("DogeForCausalLM", 2, TEXT, num_key_value_heads=2, keep_window_size=WINDOW),  # learned per-key bias with top-k
    "llama4": decoder("Llama4ForCausalLM", 2, GQA, intermediate_size_mlp=128, num_local_experts=4, attention_chunk_size=WINDOW, no_rope_layers=[1, 0], floor_scale=8),  # chunks offset by the left padding
    "gpt2": decoder("GPT2LMHeadModel", 2, GPT, scale_attn_by_inverse_layer_idx=True),  # scale differs by layer
    "gpt2_upcast": decoder("GPT2LMHeadModel", 2, GPT, reorder_and_upcast_attn=True),  # fp32 baddbmm into torch.empty
    "gpt_neox": decoder("GPTNeoXForCausalLM", 2, TEXT),  # q, k, v interleaved by head
    "gpt_bigcode": decoder("GPTBigCodeForCausalLM", 2, GPT),  # multi-query
    "opt": decoder("OPTForCausalLM", 2, STACK | TOKENS, ffn_dim=128),  # q scaled before the matmul

    # Decoders with hand-written attention.
    "gptj": decoder("GPTJForCausalLM", 2, GPT, rotary_dim=8),  # fp32 q and k, division
    "gpt_neo": decoder("GPTNeoForCausalLM", 2, TEXT, attention_types=[[["global", "local"], 1]], window_size=WINDOW, max_position_embeddings=256),  # where() on a mask buffer, no scale
    "bloom": decoder("BloomForCausalLM", 2, STACK | TOKENS),  # ALiBi through baddbmm
    "mpt": decoder("MptForCausalLM", 2, STACK | TOKENS, max_seq_len=256),  # ALiBi, masked_fill
    "falcon": decoder("FalconForCausalLM", 2, STACK | TOKENS),  # multi-query by matmul broadcasting
    "openai_gpt": Family("OpenAIGPTLMHeadModel", 2, partial(text, left=True), GPT, "logits"),  # scores * tril - 1e4 * (1 - tril)

    # Text encoders.
    "bert": encoder("BertModel", 2, TEXT),  # key padding only
    "roberta": encoder("RobertaModel", 2, TEXT),
    "distilbert": encoder("DistilBertModel", 2, STACK | TOKENS, hidden_dim=128),
    "deberta": encoder("DebertaModel", 2, DISENTANGLED, max_relative_positions=16),  # gathered position scores
    "deberta_v2": encoder("DebertaV2Model", 2, DISENTANGLED, position_buckets=16, share_att_key=True),  # the same in 3-D, k scaled
    "modernbert": encoder("ModernBertModel", 2, TEXT, local_attention=WINDOW, global_attn_every_n_layers=2, cls_token_id=1, sep_token_id=2),  # two-sided window
    "esm": encoder("EsmModel", 2, TEXT, position_embedding_type="rotary"),  # q scaled before the rotary
    "xlnet": encoder("XLNetModel", 2, STACK | TOKENS, d_model=64, n_head=4, d_head=16, d_inner=128),  # einsum, relative shift, -1e30 * mask
    "funnel": encoder("FunnelBaseModel", 2, TOKENS, block_sizes=[1, 1], d_model=64, n_head=4, d_head=16, d_inner=128),  # einsum, pooled queries
    "convbert": encoder("ConvBertModel", 2, TEXT, embedding_size=64),  # next to a softmax over convolution taps
    "longformer_local": Family("LongformerModel", 2, text, TEXT | dict(attention_window=16)),  # banded chunks alone, as in LED
    "longformer": Family("LongformerModel", 4, text_with_global_token, TEXT | dict(attention_window=8)),  # banded chunks, global rows
    "big_bird": Family("BigBirdModel", 10, partial(text, 48), TEXT | dict(block_size=4, num_random_blocks=2)),  # five block-sparse parts a layer

    # Encoder-decoders.
    "t5": seq2seq("T5ForConditionalGeneration", 6, T5),  # bucket bias shared by layers, no scale
    "longt5": seq2seq("LongT5ForConditionalGeneration", 6, T5, local_radius=7, global_block_size=4, encoder_attention_type="transient-global"),  # 5-D blocks with global keys
    "bart": seq2seq("BartForConditionalGeneration", 6, BART),
    "pegasus": seq2seq("PegasusForConditionalGeneration", 6, BART),

    # Speech.
    "whisper": Family("WhisperForConditionalGeneration", 6, mel_and_target, BART | dict(num_mel_bins=16, max_source_positions=LENGTH, begin_suppress_tokens=None), "logits"),  # q scaled, encoder unmasked
    "wav2vec2": Family("Wav2Vec2Model", 2, waveform, WAV2VEC),
    "wav2vec2_conformer": Family("Wav2Vec2ConformerModel", 2, waveform, WAV2VEC | dict(max_source_positions=256)),  # two score matmuls, relative shift

    # Vision and multimodal.
    "vit": vision("ViTModel", 2, VIT),  # no mask, odd length
    "dinov2": vision("Dinov2Model", 2, STACK | PATCHES),
    "swin": vision("SwinModel", 2, SWIN),  # windows, bias table, shift mask of -100
    "swinv2": vision("Swinv2Model", 2, SWIN),  # cosine scores, learned scale for each head
    "sam": vision("SamVisionModel", 2, STACK | PATCHES, mlp_dim=128, output_channels=32, window_size=4, global_attn_indexes=[1]),  # row and column bias computed from q
    "clip": Family("CLIPModel", 4, text_and_image, TWO_TOWERS, "logits_per_image"),  # causal text tower
    "siglip": Family("SiglipModel", 5, text_and_image, TWO_TOWERS, "logits_per_image"),  # nn.MultiheadAttention pooling, one query
    "gemma3_multimodal": Family("Gemma3ForConditionalGeneration", 4, prompt_with_image, dict(text_config=LOCAL_GLOBAL | dict(query_pre_attn_scalar=16), vision_config=VIT | dict(vision_use_head=False), mm_tokens_per_image=9, image_token_index=IMAGE_TOKEN), "logits"),  # causal, but two-sided within an image
    "layoutlmv3": Family("LayoutLMv3Model", 2, document, TEXT | dict(coordinate_size=12, shape_size=8, input_size=16, patch_size=8)),  # softmax((s / 32 - max) * 32)
    "qwen2_vl_vision": Family("models.qwen2_vl.modeling_qwen2_vl.Qwen2VisionTransformerPretrainedModel", 4, packed_patches, dict(depth=2, embed_dim=64, hidden_size=64, num_heads=4, patch_size=4)),  # one attention for each packed image
}
# fmt: on


def build(
    name: str,
    device: str | torch.device = "cpu",
    dtype: torch.dtype = torch.float32,
    attn: str = "eager",
) -> Case:
    """Build a family in eval mode. Weights and inputs are the same for every device, dtype and `attn`.

    `attn` is the `attn_implementation` of transformers, which raises `ValueError` for one that the
    family does not support. The global random state is left as it was.
    """
    family = FAMILIES[name]
    with torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(SEED)
        inputs = {key: _place(value, device, dtype) for key, value in family.make_inputs().items()}
        model = _instantiate(family, torch.float32, attn)
        _redraw_weights(model)
        if dtype != torch.float32:
            # Unlike model.to(dtype), this leaves the rotary frequencies in fp32, as from_pretrained does.
            weights = model.state_dict()
            model = _instantiate(family, dtype, attn)
            model.load_state_dict(weights)
            for parameter in model.parameters():  # DeBERTa and XLNet fix some at float32.
                parameter.data = parameter.data.to(dtype)
    return Case(name, model.to(device).eval(), inputs, family.sites, attrgetter(family.output))


def supports(name: str, attn: str) -> bool:
    """Whether transformers offers this `attn_implementation` for the family."""
    return attn == "eager" or _class_of(FAMILIES[name])._supports_sdpa


def _class_of(family: Family) -> Any:
    try:
        return attrgetter(family.model_class)(transformers)
    except AttributeError:
        if IS_RELEASE_4:
            pytest.skip(f"transformers 4 has no {family.model_class}")
        raise


def _place(value: Any, device: str | torch.device, dtype: torch.dtype) -> Any:
    if not isinstance(value, Tensor):
        return value
    return value.to(device, dtype if value.is_floating_point() else value.dtype)


def _instantiate(family: Family, dtype: torch.dtype, attn: str) -> nn.Module:
    model_class = _class_of(family)
    config = model_class.config_class(**copy.deepcopy(family.config))
    # Experts are not under test; batched_mm traces in one graph for any dtype and device.
    has_experts = getattr(model_class, "_can_set_experts_implementation", bool)()
    experts = {"experts_implementation": "batched_mm"} if has_experts else {}
    return model_class._from_config(config, dtype=dtype, attn_implementation=attn, **experts)


@torch.no_grad()
def _redraw_weights(model: nn.Module) -> None:
    """Make projections preserve variance, and give weight to tables that start at or near zero."""
    for path, module in model.named_modules():
        for name, parameter in module.named_parameters(recurse=False):
            if not parameter.requires_grad:
                continue
            if name == "weight" and isinstance(module, nn.Linear | transformers.Conv1D):
                fan_in = module.in_features if isinstance(module, nn.Linear) else module.nx
                parameter.normal_(std=fan_in**-0.5)
            elif (
                (isinstance(module, nn.Embedding) and "bias" in path)
                or "sink" in name
                or "bias_table" in name
            ):
                parameter.normal_()
            elif parameter.abs().max() < 0.2:
                parameter.normal_(std=0.125)
