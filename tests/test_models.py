"""Unchanged transformers models give eager's outputs and gradients, with every site fused."""

import pytest
import torch

import compile_attn
from tests import quickly, zoo
from tests.harness import DEVICE, ROUNDING_FLOOR, assert_agree, evaluate, observe, slow, some

BACKEND = "triton" if DEVICE == "cuda" else "tiled"
MODEL_FLOOR = 3e-4  # float32 models are compared with eager itself, through several layers.
FAMILIES = [
    *(
        "llama_packed",  # Plain Llama has a test of its own.
        "mistral",
        "gemma2",
        pytest.param("gpt_oss", marks=zoo.needs_release_5),
        "gpt2",
        "bloom",
        "bert",
        "vit",
        pytest.param(
            "longformer_local",
            marks=pytest.mark.skipif(torch.__version__ < "2.13", reason="Dynamo fails on it"),
        ),
    ),
    *some(["granite_swa", "gptj", "falcon", "xlnet", "swin", "sam", "siglip", "layoutlmv3"]),
]


def check_model(name, attn="eager", dtype=torch.float32, backend=BACKEND, prepare=None, **options):
    def results(dtype, compiled=False):
        case = zoo.build(name, DEVICE, dtype, attn)
        if prepare:
            prepare(case.model)
        model = torch.compile(case.model, **options) if compiled else case.model
        return evaluate(
            lambda: case.output(model(**case.inputs)), dict(case.model.named_parameters())
        )

    compile_attn.enable(backend)
    with torch.backends.cudnn.flags(enabled=True, allow_tf32=False):
        with observe() as observed:
            got = results(dtype, compiled=True)
        eager = results(dtype)
        exact = eager if dtype == torch.float32 else results(torch.float32)
    assert_agree(got, eager, exact, max(MODEL_FLOOR, ROUNDING_FLOOR[dtype]))
    assert observed.sites == zoo.FAMILIES[name].sites
    assert observed.lowerings == {backend}
    return observed


@pytest.mark.parametrize("name", FAMILIES)
def test_eager_attention(name):
    check_model(name)


@pytest.mark.parametrize("name", ["llama", "bert"])
def test_the_default_sdpa_attention(name):
    check_model(name, attn="sdpa")


def test_left_padded_rows_in_float16_through_the_kernels():
    check_model("llama", dtype=torch.float16, backend="triton")


@slow
def test_dynamic_shapes():
    check_model("gpt2", dynamic=True)


def test_gradient_checkpointing():
    def prepare(model):
        model.train().gradient_checkpointing_enable({"use_reentrant": False})

    # Later releases of transformers set a variable in each layer, which breaks the graph otherwise.
    with torch._dynamo.config.patch(skip_fwd_side_effects_in_bwd_under_checkpoint=True):
        check_model("llama", prepare=prepare)


@pytest.mark.parametrize("name", ["llama", "bloom"])
def test_layers_compiled_one_by_one(name):
    def results(compiled):
        case = zoo.build(name, DEVICE)
        layers = next(x for x in case.model.modules() if isinstance(x, torch.nn.ModuleList))
        for layer in layers if compiled else ():
            layer.compile()
        return evaluate(
            lambda: case.output(case.model(**case.inputs)), dict(case.model.named_parameters())
        )

    compile_attn.enable(BACKEND)
    with observe() as observed:
        got = results(compiled=True)
    eager = results(compiled=False)
    assert_agree(got, eager, eager, MODEL_FLOOR)
    assert observed.ran == {(BACKEND, "forward"): 2, (BACKEND, "backward"): 2}


@pytest.mark.parametrize("name", ["gpt_oss", "bert"])
def test_output_attentions(name):
    case = zoo.build(name, DEVICE)

    def results(model):
        def call():
            out = model(**case.inputs, output_attentions=True)
            return case.output(out), *out.attentions

        return evaluate(call, dict(case.model.named_parameters()))

    eager = results(case.model)
    compile_attn.enable(BACKEND)
    with observe() as observed:
        assert_agree(results(torch.compile(case.model)), eager, eager, MODEL_FLOOR)
    assert [spec.returned_weights for spec in observed.specs] == [torch.float32] * 2


def test_autocast():
    def results(compiled, enabled=True):
        case = zoo.build("llama", DEVICE)
        model = torch.autocast(DEVICE, torch.bfloat16, enabled)(
            torch.compile(case.model) if compiled else case.model
        )
        return evaluate(
            lambda: case.output(model(**case.inputs)), dict(case.model.named_parameters())
        )

    compile_attn.enable(BACKEND)
    with observe() as observed:
        got = results(compiled=True)
    assert_agree(got, results(False), results(False, enabled=False), ROUNDING_FLOOR[torch.bfloat16])
    assert [x.args[2][0].meta["val"].dtype for x in observed.calls("attention")] == [
        torch.bfloat16
    ] * 2


@slow
def test_a_relative_bias_is_a_table_by_distance():
    assert not check_model("t5").stores(zoo.LENGTH, zoo.LENGTH)


def test_layers_share_one_block_mask_and_one_spec_and_copy_no_mask_or_key():
    observed = check_model("llama")
    for call in observed.calls("attention"):
        q, k, v = (x.meta["val"] for x in call.args[2][:3])
        assert (q.shape[1], k.shape[1], v.shape[1]) == (4, 2, 2)
    pytest.importorskip("transformers", minversion="5")  # Earlier ones build masks with vmap.
    assert len(observed.calls("tile_plan")) == 1
    assert len(set(observed.specs)) == 1
    assert not observed.stores(zoo.LENGTH, zoo.LENGTH)


@pytest.mark.parametrize("cache", ["dynamic", "static"])
@slow
def test_greedy_generation_from_left_padded_prompts(cache):
    case = zoo.build("llama", DEVICE)
    options = {"max_new_tokens": 5, "do_sample": False, "disable_compile": True}
    options |= {name: case.inputs[name] for name in ("input_ids", "attention_mask")}
    eager = case.model.generate(**options, cache_implementation=cache)
    compile_attn.enable(BACKEND)
    with observe() as observed:
        case.model.compile()
        assert torch.equal(case.model.generate(**options, cache_implementation=cache), eager)
    assert observed.ran == {(BACKEND, "forward"): 5 * case.sites}


@pytest.mark.parametrize(
    ("name", "pools"), [("deepseek_v32", [1, 1]), ("deepseek_v4", [None, 2, 2])]
)
def test_sparse_layers_look_their_keys_up(name, pools):
    """The batch is padded on the left, so some rows are wholly masked."""
    case = zoo.build(name, DEVICE)

    def results(model):
        weights = dict(case.model.named_parameters())
        return evaluate(lambda: case.output(model(**case.inputs)), weights)

    eager = results(case.model)
    with quickly.observe() as observed:
        assert_agree(results(torch.compile(case.model)), eager, eager, MODEL_FLOOR)
    assert [spec.lookup and spec.lookup.pools for spec in observed.specs] == pools
    assert all(spec.lookup.is_by_query for spec in observed.specs if spec.lookup)
