"""The models of `survey.py`: unchanged library code, tiny, with random weights.

None of them is in `tests/zoo.py`, and they were chosen before any had been compiled. A model stays
in the table whether or not it fuses. Each group imports its own package, which may be missing.
"""

# ruff: noqa: E501  (Tables, with one model on each line.)

from __future__ import annotations

import copy
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from operator import attrgetter
from typing import Any

import torch
from torch import Tensor, nn, randn

Kwargs = dict[str, Any]


@dataclass(frozen=True)
class Model:
    make: Callable[[], nn.Module]
    make_inputs: Callable[[], Kwargs]
    sites: int | None = None  # Given only where the count from the eager run is wrong.

    def build(self) -> tuple[nn.Module, Kwargs]:
        """The same weights and inputs each time, with scores large enough to show a mistake."""
        from tests import zoo

        torch.manual_seed(zoo.SEED)
        inputs, module = self.make_inputs(), self.make()
        zoo._redraw_weights(module)
        module.eval()  # Some of timm's blocks return nothing from this.
        return module, inputs


def transformers_models() -> dict[str, Model]:
    import transformers

    from tests import zoo
    from tests.zoo import BATCH, LENGTH, TOKENS, VOCAB, image, prompt, text, text_and_target

    def model(path: str, inputs: Callable[[], Kwargs], base: Kwargs, sites: int | None = None, **config: Any) -> Model:  # fmt: skip
        def make() -> nn.Module:
            kind = attrgetter(path)(transformers)
            settings = copy.deepcopy(base | config) | {"attn_implementation": "eager"}
            return kind(kind.config_class(**settings))

        return Model(make, inputs, sites)

    def padded(name: str, width: int) -> Callable[[], Kwargs]:
        return lambda: {name: randn(BATCH, LENGTH, width), "attention_mask": zoo.padding_mask(LENGTH)}  # fmt: skip

    def boxes(scale: float | None = None) -> Kwargs:
        corner = torch.randint(0, 500, (BATCH, LENGTH, 2))
        bbox = torch.cat([corner, corner + 20], dim=-1)
        return text() | {"bbox": bbox * scale if scale else bbox}

    def entities() -> Kwargs:
        return text() | {
            "entity_ids": torch.randint(1, 10, (BATCH, 5)),
            "entity_position_ids": torch.randint(0, LENGTH, (BATCH, 5, 3)),
            "entity_attention_mask": zoo.padding_mask(5, padding=2),
        }

    def patches() -> Kwargs:
        places = torch.randint(1, 8, (BATCH, LENGTH, 2))
        values = torch.cat([places, randn(BATCH, LENGTH, 12)], dim=-1)
        return {"flattened_patches": values, "attention_mask": zoo.padding_mask(LENGTH).float()} | zoo.target()  # fmt: skip

    def padded_image() -> Kwargs:
        return image() | {"pixel_mask": zoo.padding_mask(48, padding=16)[:, None].repeat(1, 48, 1)}

    def phonemes() -> Kwargs:
        inputs = text()
        return inputs | {"padding_mask": inputs["attention_mask"][..., None].float()}

    one = dict(num_hidden_layers=1)
    stack, bert, vit, wav = (x | one for x in (zoo.STACK, zoo.TEXT, zoo.VIT, zoo.WAV2VEC))
    llama = bert | dict(num_key_value_heads=2)
    gpt, t5 = zoo.GPT | dict(n_layer=1), zoo.T5 | dict(num_layers=1, num_decoder_layers=1)
    bart = zoo.BART | dict(encoder_layers=1, decoder_layers=1)
    xlm = TOKENS | dict(emb_dim=64, n_layers=1, n_heads=4, pad_index=0)
    pyramid = dict(num_encoder_blocks=2, depths=[1, 1], hidden_sizes=[64, 64], patch_sizes=[4, 2], strides=[4, 2], num_attention_heads=[4, 4], mlp_ratios=[2, 2])  # fmt: skip
    resnet = dict(model_type="resnet", embedding_size=8, hidden_sizes=[8, 8], depths=[1, 1], out_features=["stage2"])  # fmt: skip

    # fmt: off
    return {
        # Text encoders.
        "mpnet": model("MPNetModel", text, bert),
        "albert": model("AlbertModel", text, bert),
        "electra": model("ElectraModel", text, bert),
        "xlm": model("XLMModel", text, xlm, causal=True),
        "flaubert": model("FlaubertModel", text, xlm),
        "luke": model("LukeModel", entities, bert, entity_vocab_size=10, entity_emb_size=32),
        "canine": model("CanineModel", text, bert, num_hash_buckets=64, max_position_embeddings=64, local_transformer_stride=20),
        "roformer": model("RoFormerModel", text, bert, rotary_value=True),
        "rembert": model("RemBertModel", text, bert),
        "megatron_bert": model("MegatronBertModel", text, bert),
        "mobilebert": model("MobileBertModel", text, bert, embedding_size=32, intra_bottleneck_size=32, num_feedforward_networks=1),
        "squeezebert": model("SqueezeBertModel", text, bert, embedding_size=64),
        "ibert": model("IBertModel", text, bert),
        "nystromformer": model("NystromformerModel", text, bert, conv_kernel_size=5),  # The released setting: plain attention.
        "lilt": model("LiltModel", boxes, bert, hidden_size=96, num_hidden_layers=2, sites=3),  # Nothing reads the last layer's layout attention.
        "bros": model("BrosModel", partial(boxes, 1e-3), bert),
        "markuplm": model("MarkupLMModel", text, bert, max_depth=2),
        "tapas": model("TapasModel", text, bert),
        "perceiver": model("PerceiverModel", padded("inputs", 64), {}, num_latents=24, d_latents=64, d_model=64, num_self_attends_per_block=1, num_self_attention_heads=4, num_cross_attention_heads=4),

        # Decoders.
        "ctrl": model("CTRLModel", prompt, gpt, dff=128),
        "codegen": model("CodeGenModel", prompt, gpt, rotary_dim=8),
        "xglm": model("XGLMModel", prompt, TOKENS, d_model=64, ffn_dim=128, num_layers=1, attention_heads=4),
        "cpmant": model("CpmAntModel", prompt, stack, vocab_size=VOCAB, dim_head=16, dim_ff=128, prompt_length=4),
        "imagegpt": model("ImageGPTModel", prompt, gpt),
        "gpt_neox_japanese": model("GPTNeoXJapaneseModel", prompt, stack | TOKENS),
        "cohere2": model("Cohere2Model", prompt, llama, sliding_window=zoo.WINDOW),
        "olmo2": model("Olmo2Model", prompt, llama),
        "recurrent_gemma": model("RecurrentGemmaModel", prompt, llama, block_types=["attention"], attention_window_size=zoo.WINDOW),
        "jetmoe": model("JetMoeModel", prompt, TOKENS | one, hidden_size=64, num_key_value_heads=2, kv_channels=16, intermediate_size=32, num_local_experts=2, sites=1),  # The other softmax is a router's.
        "dbrx": model("DbrxModel", prompt, TOKENS, d_model=64, n_heads=4, n_layers=1, attn_config=dict(kv_n_heads=2, clip_qkv=8.0, rope_theta=1e4), ffn_config=dict(hidden_size=64, ffn_hidden_size=64, moe_num_experts=2)),

        # Encoder-decoders.
        "fsmt": model("FSMTModel", text_and_target, bart, src_vocab_size=VOCAB, tgt_vocab_size=VOCAB),
        "mvp": model("MvpModel", text_and_target, bart, use_prompt=True, prompt_length=5, prompt_mid_dim=16),
        "led": model("LEDModel", text_and_target, bart, attention_window=8, max_encoder_position_embeddings=64),
        "pegasus_x": model("PegasusXModel", text_and_target, bart, num_global_tokens=4, block_size=10, encoder_layers=2, sites=5),  # Nothing reads the last layer's global attention.
        "prophetnet": model("ProphetNetModel", text_and_target, TOKENS, hidden_size=64, encoder_ffn_dim=128, decoder_ffn_dim=128, num_encoder_layers=1, num_decoder_layers=1, num_encoder_attention_heads=4, num_decoder_attention_heads=4),
        "umt5": model("UMT5Model", text_and_target, t5),
        "switch_transformers": model("SwitchTransformersModel", text_and_target, t5, num_experts=2, num_sparse_encoder_layers=0, num_sparse_decoder_layers=0),

        # Speech.
        "wavlm": model("WavLMModel", zoo.waveform, wav),
        "speecht5": model("models.speecht5.modeling_speecht5.SpeechT5EncoderWithoutPrenet", padded("input_values", 64), bart, hidden_size=64, encoder_max_relative_position=8),
        "wav2vec2_bert": model("Wav2Vec2BertModel", padded("input_features", 16), zoo.LAYERS | one, feature_projection_input_dim=16, left_max_position_embeddings=8, right_max_position_embeddings=4),
        "sew_d": model("SEWDModel", zoo.waveform, wav, position_buckets=8),
        "vits": Model(lambda: transformers.VitsModel(transformers.VitsConfig(**stack, vocab_size=VOCAB, flow_size=16, upsample_initial_channel=16)).text_encoder, phonemes),  # The rest draws noise.

        # Vision and multimodal.
        "beit": model("BeitModel", image, vit, use_relative_position_bias=True),
        "cvt": model("CvtModel", image, {}, embed_dim=[64], num_heads=[4], depth=[1], cls_token=[True]),
        "levit": model("LevitModel", partial(image, 96), {}, image_size=96, hidden_sizes=[32, 48, 64], num_attention_heads=[2, 2, 2], depths=[1, 0, 0]),
        "segformer": model("SegformerModel", image, pyramid, sr_ratios=[2, 1]),
        "pvt": model("PvtModel", image, pyramid, image_size=48, sequence_reduction_ratios=[2, 1]),
        "vitdet": model("VitDetModel", image, stack | zoo.PATCHES, pretrain_image_size=48, use_relative_position_embeddings=True, window_block_indices=[0], window_size=3),
        "hiera": model("HieraModel", image, {}, embed_dim=32, image_size=[48, 48], depths=[1, 1], num_heads=[2, 4], num_query_pool=1, masked_unit_size=[6, 6], masked_unit_attention=[True, False]),
        "mobilevit": model("MobileViTModel", partial(image, 128), {}, image_size=128, hidden_sizes=[32, 32, 32], neck_hidden_sizes=[8] * 7, expand_ratio=1.0),
        "detr": model("DetrModel", padded_image, zoo.ENCODER_DECODER, encoder_layers=1, decoder_layers=1, num_queries=10, backbone_config=resnet),
        "pix2struct": model("Pix2StructForConditionalGeneration", patches, {}, text_config=TOKENS | dict(hidden_size=64, d_kv=16, d_ff=128, num_layers=1, num_heads=4), vision_config=stack | dict(patch_embed_hidden_size=12, d_kv=16, d_ff=128, seq_len=8)),
        "blip": model("BlipForImageTextRetrieval", zoo.text_and_image, {}, text_config=bert | dict(sep_token_id=2), vision_config=vit),
        "git": model("GitModel", lambda: zoo.text_and_image() | {"use_cache": False}, bert, vision_config=vit),
    }
    # fmt: on


def timm_models() -> dict[str, Model]:
    from timm import layers, models
    from timm.layers import bottleneck_attn, halo_attn
    from timm.models import (  # fmt: skip
        beit,
        cait,
        convit,
        davit,
        eva,
        levit,
        maxxvit,
        mvitv2,
        twins,
        volo,
        xcit,
    )

    def block(kind: Callable[..., nn.Module], inputs: Callable[[], Kwargs], *args: Any, sdpa: bool = False, sites: int | None = None, **options: Any) -> Model:  # fmt: skip
        def make() -> nn.Module:
            layers.set_fused_attn(sdpa)  # Blocks read it when they are built.
            return kind(64, *args, **options)

        return Model(make, inputs, sites)

    def x(*shape: int, **others: Any) -> Callable[[], Kwargs]:
        return lambda: {"x": randn(2, *shape)} | others

    def rotated() -> Kwargs:
        return x(37, 64)() | {"rope": layers.RotaryEmbeddingCat(16, in_pixels=False).get_embed([6, 6])}  # fmt: skip

    tokens, with_class, maps, grid = x(36, 64), x(37, 64), x(64, 6, 6), x(12, 12, 64)
    swin = partial(block, models.swin_transformer.SwinTransformerBlock, grid, (12, 12), window_size=6, shift_size=3)  # fmt: skip
    coatnet = partial(block, maxxvit.Attention2d, maps, dim_head=16, rel_pos_cls=partial(layers.RelPosBias, window_size=(6, 6)))  # fmt: skip

    # fmt: off
    return {
        "timm_vit": block(layers.Attention, with_class, 4, qk_norm=True, norm_layer=nn.LayerNorm),
        "timm_beit": block(beit.Attention, with_class, 4, qkv_bias=True, window_size=(6, 6)),
        "timm_swin": swin(),
        "timm_swinv2": block(models.swin_transformer_v2.SwinTransformerV2Block, grid, (12, 12), 4, window_size=6, shift_size=3),
        "timm_cait_talking_heads": block(cait.TalkingHeadAttn, tokens, 4),
        "timm_cait_class": block(cait.ClassAttn, with_class, 4),
        "timm_xcit": block(xcit.XCA, tokens, 4),
        "timm_levit": block(levit.Attention, maps, 16, 4, resolution=6, use_conv=True),
        "timm_coatnet": coatnet(),
        "timm_maxvit": block(maxxvit.AttentionCl, x(6, 6, 64), dim_head=16, rel_pos_cls=partial(layers.RelPosBiasTf, window_size=(6, 6))),
        "timm_halo": block(halo_attn.HaloAttn, x(64, 12, 12), num_heads=4, block_size=6, halo_size=2),
        "timm_bottleneck": block(bottleneck_attn.BottleneckAttn, maps, feat_size=(6, 6)),
        "timm_twins": block(twins.LocallyGroupedAttn, x(100, 64, size=(10, 10)), 4, ws=6),
        "timm_davit": block(davit.ChannelAttention, tokens, 4),
        "timm_mvitv2": block(mvitv2.MultiScaleAttention, x(37, 64, feat_size=[6, 6]), 64, (6, 6), 4, kernel_q=(3, 3), kernel_kv=(3, 3), stride_kv=(2, 2)),
        "timm_volo": block(volo.OutlookAttention, grid, 4, stride=2, sites=0),  # A linear layer gives the scores: there are no keys.
        "timm_eva": block(eva.EvaAttention, rotated, 4, scale_norm=False),
        "timm_vit_relpos": block(models.vision_transformer_relpos.RelPosAttention, with_class, 4, rel_pos_cls=partial(layers.RelPosMlp, window_size=(6, 6), prefix_tokens=1)),
        "timm_convit": block(convit.GPSA, tokens, 4, sites=1),  # Of its two softmaxes, one is of positions alone.
        "timm_vit_sdpa": block(layers.Attention, with_class, 4, sdpa=True),
        "timm_beit_sdpa": block(beit.Attention, with_class, 4, window_size=(6, 6), sdpa=True),
        "timm_swin_sdpa": swin(sdpa=True),
        "timm_coatnet_sdpa": coatnet(sdpa=True),
    }
    # fmt: on


def diffusers_models() -> dict[str, Model]:
    import diffusers
    from diffusers.models import attention_processor as processors

    from tests.zoo import padding_mask

    def attention(processor: object, inputs: Callable[[], Kwargs], **options: Any) -> Model:
        make = partial(processors.Attention, 64, heads=4, dim_head=16, processor=processor, **options)  # fmt: skip
        return Model(make, inputs)

    def model(kind: type, inputs: Callable[[], Kwargs], processor: object = None, **config: Any) -> Model:  # fmt: skip
        def make() -> nn.Module:
            module = kind(**config)
            if processor:
                module.set_attn_processor(processor)
            return module

        return Model(make, inputs)

    def bias(length: int) -> Tensor:
        return (1.0 - padding_mask(length)[:, None]) * -1e4

    def cross(*shape: int) -> Callable[[], Kwargs]:
        return lambda: dict(hidden_states=randn(2, *shape), encoder_hidden_states=randn(2, 24, 64), attention_mask=bias(24))  # fmt: skip

    def prompted(name: str, *shape: int) -> Kwargs:
        return {name: randn(2, *shape), "timestep": torch.tensor([1.0, 5.0]), "encoder_hidden_states": randn(2, 24, 64)}  # fmt: skip

    def masked(name: str) -> Callable[[], Kwargs]:
        return lambda: prompted(name, 4, 12, 12) | {"encoder_attention_mask": padding_mask(24)}

    def pooled(*shape: int, **others: Tensor) -> Callable[[], Kwargs]:
        return lambda: prompted("hidden_states", *shape) | {"pooled_projections": randn(2, 16)} | others  # fmt: skip

    def prior() -> Kwargs:
        return prompted("hidden_states", 64) | dict(proj_embedding=randn(2, 64), attention_mask=padding_mask(24))  # fmt: skip

    classic = processors.AttnProcessor()
    heads = dict(num_layers=1, num_attention_heads=4, attention_head_dim=16)
    joint = heads | dict(in_channels=4, joint_attention_dim=64, pooled_projection_dim=16)
    unet = dict(block_out_channels=[32], down_block_types=["DownBlock2D"], up_block_types=["UpBlock2D"], layers_per_block=1, cross_attention_dim=64, attention_head_dim=2)  # fmt: skip
    added = dict(added_kv_proj_dim=64, norm_num_groups=8)
    places = torch.arange(180.0).view(60, 3)

    # fmt: off
    return {
        "classic_self": attention(classic, lambda: {"hidden_states": randn(2, 36, 64)}),
        "classic_cross": attention(classic, cross(36, 64), upcast_attention=True, upcast_softmax=True),
        "sdpa_cross": attention(processors.AttnProcessor2_0(), cross(36, 64)),
        "sliced": attention(processors.SlicedAttnProcessor(4), cross(36, 64)),
        "added_kv": attention(processors.AttnAddedKVProcessor(), cross(64, 6, 6), **added),
        "unet": model(diffusers.UNet2DConditionModel, masked("sample"), **unet),
        "unet_classic": model(diffusers.UNet2DConditionModel, masked("sample"), classic, **unet),
        "vae_classic": model(diffusers.AutoencoderKL, lambda: {"sample": randn(2, 3, 6, 6)}, classic, block_out_channels=[32]),
        "pixart": model(diffusers.PixArtTransformer2DModel, masked("hidden_states"), **heads, cross_attention_dim=64, sample_size=12),
        "sd3": model(diffusers.SD3Transformer2DModel, pooled(4, 12, 12), **joint, caption_projection_dim=64, sample_size=12),
        "flux": model(diffusers.FluxTransformer2DModel, pooled(36, 4, txt_ids=places[:24], img_ids=places[24:]), **joint, num_single_layers=1, axes_dims_rope=(4, 6, 6)),
        "prior": model(diffusers.PriorTransformer, prior, **heads, embedding_dim=64, num_embeddings=24),
    }
    # fmt: on


GROUPS = {"transformers": transformers_models, "timm": timm_models, "diffusers": diffusers_models}
