"""`exclude` leaves modules and regions as they are written."""

import pytest
import torch
from torch import nn

import compile_attn
from tests.harness import DEVICE, observe


class Layer(nn.Module):
    def __init__(self, breaks):
        super().__init__()
        self.breaks = breaks

    def forward(self, x):
        if self.breaks:
            torch._dynamo.graph_break()
        x = x / 2
        return (x @ x.mT).softmax(-1) @ x


class Stack(nn.Module):
    def __init__(self, breaks):
        super().__init__()
        self.layers = nn.ModuleList(Layer(breaks) for _ in range(3))

    def forward(self, x):
        for layer in self.layers:
            x = layer(x)
        return x


@pytest.mark.parametrize("breaks", [False, True])
def test_exclusion_holds_for_its_block_alone(breaks):
    model, x = Stack(breaks), torch.randn(2, 9, 8, device=DEVICE)
    compile_attn.enable("tiled")

    def fused_calls():
        observed.ran.clear()
        torch.testing.assert_close(compiled(x), model(x))
        return observed.ran.total()

    with observe() as observed:
        compiled = torch.compile(model)
        calls = [fused_calls()]
        for modules in ([model.layers[1]], [model.layers[0], model.layers[2]], [model.layers], []):
            with compile_attn.exclude(*modules):
                calls.append(fused_calls())
        calls.append(fused_calls())
    assert calls == [3, 2, 1, 0, 0, 3]


def test_exclude_takes_only_modules():
    with pytest.raises(TypeError, match="takes modules, not str"):
        compile_attn.exclude("layers.3")
