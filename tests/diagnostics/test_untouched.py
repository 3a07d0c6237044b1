"""`explain` leaves everything as it was."""

import copy
import random

import pytest
import torch
import transformers
from torch import nn
from torch._dynamo.utils import counters

import compile_attn
from tests import zoo
from tests.harness import DEVICE, observe


class Restless(nn.Module):
    def __init__(self):
        super().__init__()
        self.norm, self.table = nn.BatchNorm1d(6), nn.Embedding(6, 8, max_norm=0.1)
        self.register_buffer("last", torch.zeros(2, 6, 8))
        self.calls, self.history = 0, []

    def forward(self, x, fail=False):
        x.mul_(2)
        self.calls += 1
        self.history.append(random.random())
        x = self.norm(x) + self.table(torch.arange(6, device=x.device))
        self.last = torch.dropout((x @ x.mT).softmax(-1), 0.5, True) @ x
        self.last.sum().backward()
        if fail:
            raise KeyError("the model's own")
        return self.last


def state_of(model, x):
    tensors = {**model.state_dict(), "x": x, "random": torch.get_rng_state()}
    plain = model.calls, model.history, random.getstate(), [w.grad for w in model.parameters()]
    return copy.deepcopy((tensors, plain))


@pytest.mark.parametrize("fail", [False, True])
def test_buffers_weights_inputs_and_random_state(fail):
    model, x = Restless().to(DEVICE), torch.randn(2, 6, 8, device=DEVICE)
    before = state_of(model, x)
    if fail:
        with pytest.raises(KeyError, match="the model's own"):
            compile_attn.explain(model)(x, fail=True)
    else:
        report = compile_attn.explain(model)(x)
        assert [site.fused for site in report.sites] == [True]
        assert {found.location.file for found in report.graph_breaks} == {__file__}
    after = state_of(model, x)
    torch.testing.assert_close(after[0], before[0], atol=0, rtol=0)
    assert after[1] == before[1]


class Labelled(torch.Tensor):
    pass


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
@pytest.mark.parametrize(
    ("wrap", "values_of"),
    [
        (lambda x: x.as_subclass(Labelled), lambda x: x.as_subclass(torch.Tensor)),
        (lambda x: torch.nested.as_nested_tensor(x[None], layout=torch.jagged), lambda x: x[0]),
        (lambda x: torch.nested.nested_tensor([x]), lambda x: x[0]),
        (torch.Tensor.to_sparse_coo, torch.Tensor.to_dense),
        (torch.Tensor.to_sparse_csr, torch.Tensor.to_dense),
    ],
    ids=["subclass", "jagged", "nested", "coo", "csr"],
)
def test_other_kinds_of_tensor(wrap, values_of, mode):
    values = torch.randn(4, 6, device=DEVICE)
    with mode():
        held = [wrap(values.clone())]
        compile_attn.explain(lambda held: held[0].mul_(2))(held)
        assert torch.equal(values_of(held[0]), values)


def test_a_cache_of_keys_and_values():
    case = zoo.build("llama", DEVICE)
    cache, tokens = transformers.DynamicCache(), case.inputs["input_ids"]
    with torch.no_grad():
        case.model(tokens, past_key_values=cache)
        report = compile_attn.explain(case.model)(tokens[:, :1], past_key_values=cache)
    assert [site.shapes["key"][2] for site in report.sites] == [zoo.LENGTH + 1] * 2
    assert cache.get_seq_length() == zoo.LENGTH


def attention(x):
    return (x @ x.mT).softmax(-1) @ x


@pytest.mark.parametrize("enabled", [False, True])
def test_compiled_code_stays_and_has_room_for_more(enabled):
    if enabled:
        compile_attn.enable(strict=True)
    with observe() as observed, torch._dynamo.config.patch(recompile_limit=2):
        compiled = torch.compile(attention)
        compiled(torch.randn(2, 5, 8))
        counted = copy.deepcopy(counters)
        for length in range(6, 10):
            [site] = compile_attn.explain(compiled)(torch.randn(2, length, 8)).sites
            assert site.shapes["query"][2] == length
        assert counters == counted
        compiled(torch.randn(2, 5, 8))
        assert len(observed.graphs) == 1
        compiled(torch.randn(2, 5, 8, dtype=torch.float64))
    assert (len(observed.graphs), observed.sites) == (2, 2 * enabled)


def test_a_later_compilation_does_not_learn_its_shapes():
    compile_attn.explain(attention)(torch.randn(2, 7, 8))
    seen = []
    torch.compile(attention, backend=lambda graph, inputs: seen.extend(inputs) or graph)(
        torch.randn(2, 5, 8)
    )
    assert [type(x) for x in seen] == [torch.Tensor]
