"""Dropout has its own random stream, so these check what must hold for any stream."""

import pytest
import torch

import compile_attn
from tests.harness import DEVICE, cotangent, observe, run
from tests.programs import BY_NAME


def seeded_runs(name, backend, seeds):
    case = BY_NAME[name]
    compile_attn.enable(backend)
    with observe(codegen=True) as observed:  # Inductor follows the seed only in generated code.
        compiled, runs = torch.compile(case.fn, fullgraph=True), []
        for seed in seeds:
            torch.manual_seed(seed)
            runs.append(run(compiled, case.make_inputs(DEVICE, torch.float32)))
    return observed, runs


@pytest.mark.parametrize("backend", ["tiled", "triton"])
@pytest.mark.parametrize("name", ["dropout_identity_values", "checkpointed_dropout"])
def test_the_mask_follows_the_seed_and_is_replayed_in_backward(name, backend):
    observed, (first, again, other) = seeded_runs(name, backend, [1, 1, 2])
    assert (observed.sites, observed.lowerings) == (1, {backend})
    weights = first["output 0"]  # The values are the identity.
    assert torch.equal(weights, again["output 0"])
    assert not torch.equal(weights, other["output 0"])
    assert (weights == 0).float().mean().item() == pytest.approx(0.25, abs=0.01)

    q, k, v = BY_NAME[name].make_inputs(DEVICE, torch.float32)
    out = ((q @ k.mT * 32**-0.5).softmax(-1) * (weights != 0) / 0.75) @ v
    wanted = (out, *torch.autograd.grad(out, (q, k, v), cotangent(out, 0)))
    got = (weights, *(first[f"gradient of input {n}"] for n in range(3)))
    torch.testing.assert_close(got, wanted, atol=1e-4, rtol=1e-4)


def test_neighbouring_draws_are_independent():
    _, [results] = seeded_runs("dropout_identity_values", "tiled", [3])
    dropped = (results["output 0"] == 0).float()
    for dim in range(4):
        assert (dropped * dropped.roll(1, dim)).mean().item() == pytest.approx(0.25**2, abs=0.008)


def test_weights_that_are_returned_are_the_ones_that_were_used():
    observed, [results] = seeded_runs("dropout_returned_probabilities", "tiled", [1])
    assert observed.sites == 1
    torch.testing.assert_close(results["output 0"], results["output 1"] @ results["input 2"])
