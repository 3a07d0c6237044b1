"""`enable`, `disable` and the Dynamo back end, and what an error in the pass leaves."""

import subprocess
import sys
import warnings
from concurrent.futures import ThreadPoolExecutor
from unittest import mock

import pytest
import torch
from torch._inductor import config

import compile_attn
from compile_attn import lowerings
from compile_attn._integration import fuse
from tests.harness import DEVICE, observe
from tests.programs import BY_NAME

CASE = BY_NAME["causal_top_left"]


def inputs():
    return CASE.make_inputs(DEVICE, torch.float32)


def test_switching_reaches_a_function_that_is_already_compiled():
    with observe() as observed:
        compiled, calls = torch.compile(CASE.fn), []
        for switch in (compile_attn.disable, compile_attn.enable, compile_attn.disable):
            switch()
            observed.ran.clear()
            compiled(*inputs())
            calls.append(sum(observed.ran.values()))
    assert calls == [0, 1, 0]


def test_changing_the_backend_takes_effect_with_warm_caches():
    compiled = torch.compile(BY_NAME["matmul_divide"].fn)
    for backend in ("tiled", "triton", "tiled"):
        compile_attn.enable(backend)
        with (
            mock.patch.object(lowerings, "choose", wraps=lowerings.choose) as choose,
            torch.no_grad(),
        ):
            compiled(*BY_NAME["matmul_divide"].make_inputs(DEVICE, torch.float32))
        assert [call.args[0] for call in choose.call_args_list] == [backend]


def test_enabling_twice_compiles_nothing_again_and_one_disable_restores_all():
    before = torch._TorchCompileInductorWrapper.__call__, config.get_config_copy()
    compile_attn.enable()
    with observe() as observed:
        compiled = torch.compile(CASE.fn)
        compiled(*inputs())
        compile_attn.enable()
        compiled(*inputs())
    compile_attn.disable()
    compile_attn.disable()
    assert (len(observed.graphs), observed.sites) == (1, 1)
    assert (torch._TorchCompileInductorWrapper.__call__, config.get_config_copy()) == before


def test_another_librarys_wrapper_of_the_hook_survives(monkeypatch):
    inductor, seen = torch._TorchCompileInductorWrapper, []
    compile_attn.enable()
    ours = inductor.__call__
    with monkeypatch.context() as patch:
        patch.setattr(inductor, "__call__", lambda *args: seen.append(1) or ours(*args))
        for switch, sites in ((compile_attn.disable, 0), (compile_attn.enable, 1)):
            switch()
            with observe() as observed:
                torch.compile(CASE.fn)(*inputs())
            assert observed.sites == sites
    assert len(seen) == 2


def test_it_reaches_a_thread_that_is_already_running():
    with ThreadPoolExecutor(1) as pool, observe() as observed:
        pool.submit(int).result()
        compile_attn.enable()
        pool.submit(lambda: torch.compile(CASE.fn)(*inputs())).result()
    assert sum(observed.ran.values()) == 1


@pytest.mark.parametrize("setting", ["pre_grad_custom_pass", "joint_custom_pre_pass"])
def test_the_users_own_passes_still_run(setting):
    users_pass = mock.Mock(spec=["__call__"], return_value=None)
    compile_attn.enable()
    with config.patch({setting: lambda graph: users_pass(graph)}), observe() as observed:
        torch.compile(CASE.fn)(*inputs())
    assert (users_pass.call_count, observed.sites) == (1, 1)


def test_the_dynamo_backend_needs_no_global_state():
    with observe() as observed:
        got = torch.compile(CASE.fn, backend="compile_attn", mode="default")(*inputs())
        torch.compile(CASE.fn)(*inputs())
    torch.testing.assert_close(got, CASE.fn(*inputs()), atol=1e-4, rtol=1e-4)
    assert (len(observed.graphs), observed.sites) == (2, 1)


@pytest.mark.parametrize("wrong", ["cuda", "Triton", None, ["auto"]])
def test_a_wrong_backend_lists_the_choices_and_changes_nothing(wrong):
    before = torch._TorchCompileInductorWrapper.__call__
    with pytest.raises(ValueError, match="'auto', 'triton', 'tiled'"):
        compile_attn.enable(wrong)
    assert torch._TorchCompileInductorWrapper.__call__ is before


def test_asking_for_triton_without_it_says_what_to_install():
    with (
        mock.patch.object(lowerings, "is_installed", lambda _: False),
        pytest.raises(ImportError, match="pip"),
    ):
        compile_attn.enable("triton")


@pytest.mark.parametrize("broken", ["trace", "Recogniser.recognise", "Builder.replace"])
def test_an_error_in_the_pass_leaves_the_site_and_warns_once(broken, monkeypatch):
    monkeypatch.setattr(f"compile_attn.patterns.{broken}", mock.Mock(side_effect=KeyError("bug")))
    monkeypatch.setattr(fuse, "_warned", set())
    compile_attn.enable()
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        for _ in range(2):
            with observe() as observed:
                got = torch.compile(CASE.fn)(*inputs())
    torch.testing.assert_close(got, CASE.fn(*inputs()))
    assert observed.sites == 0 and not observed.calls("tile_plan")
    assert sum("KeyError('bug')" in str(warning.message) for warning in caught) == 1


def test_an_error_at_one_site_does_not_stop_the_next_even_when_warnings_are_errors(
    monkeypatch, caplog
):
    emit = compile_attn.patterns.emit
    attempts = []

    def fails_once(*args):
        attempts.append(emit(*args))
        assert len(attempts) > 1
        return attempts[-1]

    monkeypatch.setattr(compile_attn.patterns, "emit", fails_once)
    compile_attn.enable()

    def two_sites(q, k, v):
        return CASE.fn(CASE.fn(q, k, v), k, v)

    with observe() as observed:
        got = torch.compile(two_sites)(*inputs())
    torch.testing.assert_close(got, two_sites(*inputs()), atol=1e-4, rtol=1e-4)
    assert observed.sites == 1
    assert "hit an internal error" in caplog.text
    caplog.clear()


@pytest.mark.builds
def test_a_cpu_needs_no_triton():
    script = """
import sys
sys.modules["triton"] = None
import torch, compile_attn
from tests.programs import BY_NAME
compile_attn.enable()
case = BY_NAME["matmul_divide"]
with torch.no_grad(), compile_attn._switch.fusing_all():
    torch.compile(case.fn)(*case.make_inputs("cpu", torch.float32))
assert compile_attn.lowerings.dispatch.forward.cache_info().currsize
"""
    subprocess.run([sys.executable, "-c", script], check=True)


def test_compiled_autograd_passes_through_without_a_warning(caplog):
    compile_attn.enable()
    tensors = inputs()
    wanted = torch.autograd.grad(CASE.fn(*tensors).square().sum(), tensors)
    with observe(), torch._dynamo.compiled_autograd._enable(torch.compile):
        torch.compile(CASE.fn)(*tensors).square().sum().backward()
    torch.testing.assert_close([x.grad for x in tensors], list(wanted), atol=1e-3, rtol=1e-3)
    assert "internal error" not in caplog.text
