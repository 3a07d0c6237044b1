"""diffusers' own callers of kernel libraries, given our functions, against its native attention."""

from unittest import mock

import pytest
import torch

from compile_attn import functional
from tests.harness import DEVICE, evaluate
from tests.programs.case import Maker

diffusers = pytest.importorskip("diffusers")
dispatch = pytest.importorskip("diffusers.models.attention_dispatch")

# By back end: the name that diffusers imports, and our function for it.
CALLERS = {
    "flash": ("flash_attn_func", "flash_attn_func"),
    "flash_varlen": ("flash_attn_varlen_func", "flash_attn_varlen_func"),
    "_flash_varlen_3": ("flash_attn_3_varlen_func", "flash_attn_varlen_func"),
    "_native_npu": ("npu_fusion_attention", "npu_fusion_attention"),
}


def assert_same_as_native(backend, call, leaves):
    imported, ours = CALLERS[backend]
    wanted = evaluate(call, leaves)
    with (
        mock.patch.object(dispatch, imported, wraps=getattr(functional, ours)) as spy,
        mock.patch.object(dispatch, "_check_attention_backend_requirements"),
        dispatch.attention_backend(backend),
    ):
        torch.testing.assert_close(evaluate(call, leaves), wanted, atol=1e-4, rtol=1e-4)
    assert spy.called


@pytest.mark.parametrize("backend", CALLERS)
def test_a_model_and_its_gradients(backend):
    model = diffusers.FluxTransformer2DModel(
        in_channels=4,
        num_layers=1,
        num_single_layers=1,
        attention_head_dim=16,
        num_attention_heads=2,
        joint_attention_dim=8,
        pooled_projection_dim=8,
        axes_dims_rope=(4, 4, 8),
    ).to(DEVICE)
    m = Maker(DEVICE, torch.float32)
    shapes = [(2, 12, 4), (2, 5, 8), (2, 8), (2,), (12, 3), (5, 3)]
    inputs = [m.randn(*shape, grad=False) for shape in shapes]
    assert_same_as_native(backend, lambda: model(*inputs).sample, dict(model.named_parameters()))


@pytest.mark.parametrize("backend", list(CALLERS)[1:])
def test_padded_keys_of_another_length(backend):
    m = Maker(DEVICE, torch.float32)
    qkv, keep = m.qkv(9, 14, order="blhd"), m.first([14, 6], 14)[:, None, None]
    assert_same_as_native(
        backend, lambda: dispatch.dispatch_attention_fn(*qkv, keep, scale=0.3), dict(enumerate(qkv))
    )
