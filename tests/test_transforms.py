"""Under `torch.func`, sites are fused, and their first derivatives store no weights."""

import math
from functools import partial

import pytest
import torch
import torch.nn.functional as F
from torch.autograd import forward_ad
from torch.autograd.functional import jacobian
from torch.func import grad, jvp, vjp, vmap

import compile_attn
from compile_attn._integration import transforms
from compile_attn._integration.fuse import fuse_attention
from tests.harness import DEVICE, check, slow, some
from tests.programs.case import Maker, causal, grid, logits

Q, K = 21, 27


@pytest.fixture
def only_fused(monkeypatch):
    monkeypatch.delattr(transforms, "differentiable")


def attend(q, k, v):
    return causal(logits(q, k)).softmax(-1) @ v


def featured(q, k, v, bias, table, gate, sink, keep):
    """Each way in which a call reads a tensor."""
    k, v = (x.repeat_interleave(2, 1) for x in (k, v))
    i, j = grid(s := 4 * torch.tanh(logits(q, k) / 4) + bias)
    s = (s + table[:, (i - j).clamp(0, 5)]).masked_fill(~keep[:, None, None] | (j > i + 9), -1e4)
    weights = torch.cat([s, sink.expand(*s.shape[:3], 1)], -1).softmax(-1)[..., :-1]
    return (weights * gate) @ v


def features(m, *samples, queries=Q, keys=K, **options):
    shapes = [(2, 4, queries, 16), (2, 2, keys, 16), (2, 2, keys, 8), (4, queries, keys), (4, 6)]
    shapes += [(2, 1, 1, keys), (4, 1, 1)]
    return *(m.randn(*samples, *x, **options) for x in shapes), m.keep(*samples, 2, keys)


def with_tangents(function, *primals):
    floats = [x for x in primals if x.is_floating_point()]
    moves = tuple(x.detach().flip(-1).cos() for x in floats)
    out, tangent = jvp(lambda *x: function(*x, *primals[len(x) :]), tuple(floats), moves)
    return out, tangent.detach()


def assert_fused(observed, sites=1):
    assert observed.sites == sites and not observed.stores(Q, K)


def qkv(m, *samples, **options):
    return tuple(m.randn(*samples, 2, 3, n, 16, **options) for n in (Q, K, K))


@pytest.mark.usefixtures("only_fused")
class TestFirstDerivatives:
    def test_vmap_is_one_more_batch_axis(self):
        assert_fused(check(vmap(vmap(attend)), lambda m: qkv(m, 2, 3)))

    @pytest.mark.skipif(torch.__version__ < "2.13", reason="its own vmap fails on such sizes")
    def test_the_samples_and_the_lengths_may_vary(self):
        def inputs(m):
            for x in (found := qkv(m, 5)):
                torch._dynamo.mark_dynamic(x, [0, 3])
            return found

        assert_fused(check(vmap(attend), inputs))

    @pytest.mark.parametrize("batched", [(0, 4, 7), (1, 3, 5, 6)])
    def test_vmap_over_some_tensors(self, batched):
        def inputs(m):
            return [x if n in batched else x[0] for n, x in enumerate(features(m, 3))]

        dims = tuple(0 if n in batched else None for n in range(8))
        assert check(vmap(featured, dims), inputs).sites == 1

    @pytest.mark.parametrize("batched", [0, 1])
    def test_vmap_over_keys_that_are_looked_up(self, batched):
        def paged(q, pages):
            table = torch.arange(4, device=DEVICE).view(2, 2).flip(0) * 2
            k = pages[table].flatten(1, 2).transpose(1, 2)
            return logits(q, k).softmax(-1) @ k

        def inputs(m):
            both = m.randn(3, 2, 2, 1, 16, grad=False), m.randn(3, 7, 8, 2, 16, grad=False)
            return [x if n == batched else x[0] for n, x in enumerate(both)]

        dims = tuple(0 if n == batched else None for n in range(2))
        [spec] = check(vmap(paged, dims), inputs, train=False).specs
        assert spec.lookup

    def test_gradients_for_each_sample(self):
        per_sample = vmap(
            grad(lambda *x: featured(*x).sin().sum(), tuple(range(7))), (0, *[None] * 7)
        )

        def inputs(m):
            return features(m, 3, grad=False)[0], *features(m, grad=False)[1:]

        assert check(per_sample, inputs).sites == 1

    def test_vjp(self):
        def pulled_back(q, k, v):
            out, pull = vjp(attend, q, k, v)
            return out, *pull(out.cos())

        assert_fused(check(pulled_back, lambda m: qkv(m, grad=False)))

    def test_one_can_train_through_the_primal_of_a_jvp(self):
        assert_fused(check(partial(with_tangents, attend), qkv))

    @pytest.mark.parametrize(
        ("backend", "dtype"),
        [
            ("tiled", torch.float32),
            ("triton", torch.float16),
            pytest.param("triton", torch.float32, marks=slow),
        ],
    )
    def test_every_tensor_may_have_a_tangent(self, backend, dtype):
        def inputs(m):
            q, *rest, keep = features(m, queries=130, keys=260)
            keep[0], keep[1, :5] = True, False  # That gives full tiles, and fully masked rows.
            return q, *rest, keep

        program = partial(with_tangents, featured)
        observed = check(program, inputs, backend=backend, dtype=dtype, train=False)
        assert len(observed.calls("attention_tangent")) == 1

    @pytest.mark.parametrize("moved", some(range(3)))
    def test_one_operand_alone_may_have_a_tangent(self, moved):
        def program(*operands):
            with forward_ad.dual_level():
                duals = [*operands]
                duals[moved] = forward_ad.make_dual(duals[moved], duals[moved].cos())
                return tuple(forward_ad.unpack_dual(attend(*duals)))

        assert_fused(check(program, qkv, backend="triton", train=False))
        inputs = qkv(Maker(DEVICE, torch.float32), grad=False)
        uncompiled = torch.compile(program, backend=fusing)(*inputs)
        torch.testing.assert_close(uncompiled, program(*inputs), atol=1e-4, rtol=1e-4)

    def test_tangents_for_each_sample_and_of_the_log_sum_exp(self):
        def with_lse(q, k, v, bias):
            s = logits(q, k) + bias
            return s.softmax(-1) @ v + s.logsumexp(-1, keepdim=True)

        def program(q, k, v, bias, moves):
            return vmap(lambda t: jvp(partial(with_lse, q, k, v), (bias,), (t,))[1])(moves)

        assert_fused(check(program, lambda m: (*qkv(m), m.randn(K), m.randn(4, K)), train=False))

    @pytest.mark.parametrize("shape", [(), (K,)], ids=str)
    def test_a_view_may_have_a_tangent(self, shape):
        def program(q, k, v, factors):
            def scaled(factor):
                return (logits(q, k) * factor).softmax(-1) @ v

            with forward_ad.dual_level():
                dual = forward_ad.unpack_dual(scaled(forward_ad.make_dual(factors[2], factors[0])))
            return *jvp(scaled, (factors[1],), (factors[0].cos(),)), *dual

        assert_fused(check(program, lambda m: (*qkv(m), m.randn(3, *shape)), train=False), 2)

    def test_a_bias_from_no_grad_keeps_its_tangent(self):
        def biased(q, k, v):
            with torch.no_grad():
                bias = q[..., :1] * k[..., :1].mT
            return (logits(q, k) + bias).softmax(-1) @ v

        assert check(partial(with_tangents, biased), qkv).sites == 1

    @pytest.mark.parametrize("randomness", ["same", "different"])
    def test_dropout_follows_the_randomness_of_vmap(self, randomness):
        def dropped(q, k, v):
            return F.dropout(logits(q, k).softmax(-1), 0.5) @ v

        twins = [x.expand(2, *x.shape) for x in qkv(Maker(DEVICE, torch.float32))]
        program = vmap(dropped, randomness=randomness)
        first, second = torch.compile(program, backend=fusing)(*twins)
        assert torch.allclose(first, second, atol=1e-5) == (randomness == "same")


def fusing(graph, _):
    assert all(x.call for x in fuse_attention(graph, "tiled"))
    return graph


def test_a_common_part_of_keys_and_values_does_not_spoil_the_tangent():
    def inputs(m):
        return m.randn(1, 1, 32, 16), *m.many(2, 1, 1, 256, 16, mean=4)

    def program(q, k, v):
        return jvp(lambda q: logits(q, k).float().softmax(-1).to(v.dtype) @ v, (q,), (q.cos(),))[1]

    check(program, inputs, backend="triton", dtype=torch.float16, train=False)


def twice(q, k, v):
    return jvp(attend, (q, k, v), (q.cos(), k.cos(), v.cos()))[1]


def inner_gradient(q, k, v):
    return grad(lambda q: attend(q, k, v).sin().sum())(q)


def nested(q, k, v):
    return jvp(lambda q: inner_gradient(q, k, v), (q,), (q.cos(),))[1].detach()


@pytest.mark.parametrize(
    "program", [twice, *(pytest.param(x, marks=slow) for x in (inner_gradient, nested))]
)
def test_a_second_derivative_is_right_and_auto_leaves_it_to_the_program(program):
    check(program, qkv, lowering="tiled")
    compile_attn.disable()
    [site] = compile_attn.explain(program)(*qkv(Maker(DEVICE, torch.float32))).sites
    assert site.reason.code == "derivative"


def test_a_tangent_of_a_tangent_stays_with_the_program():
    def program(q, k, v):
        return jvp(lambda q: twice(q, k, v), (q,), (q.sin(),))[1]

    assert check(program, lambda m: m.qkv(4, b=1, h=1, grad=False), train=False).sites == 0


@pytest.mark.competes
def test_the_cost_model_prices_a_site_whose_operands_are_reshaped():
    [site] = compile_attn.explain(vmap(attend))(*qkv(Maker(DEVICE, torch.float32))).sites
    assert site.fused or site.reason.code == "faster-as-written"


def test_tangents_by_autograd_may_be_batched_or_differentiated():
    q, k, v = Maker(DEVICE, torch.float32).qkv(4, b=1, h=1, d=2, grad=False)
    v.requires_grad_()

    class Layer(torch.nn.Module):
        def forward(self, v):
            return attend(q, k, v)

    def derivatives(layer):
        with forward_ad.dual_level():
            tangent = forward_ad.unpack_dual(layer(forward_ad.make_dual(v, v.cos()))).tangent
            second = torch.autograd.grad(tangent.sin().sum(), v)
        return second, jacobian(layer, v, vectorize=True, strategy="forward-mode")

    fused = compile_attn.fuse_exported(torch.export.export(Layer(), (v,)), "tiled", strict=True)
    torch.testing.assert_close(derivatives(fused.module()), derivatives(Layer()))


def test_explain_describes_a_site_under_transforms():
    def padded(q, k, v, keep):
        return logits(q, k).masked_fill(~keep, -math.inf).softmax(-1) @ v

    inputs = *qkv(m := Maker(DEVICE, torch.float32), 4), m.keep(4, K)
    [site] = compile_attn.explain(vmap(partial(with_tangents, padded)))(*inputs).sites
    assert site.fused and site.features == "key padding" and site.mask.partial == 1
    assert site.memory_saved == 4 * 2 * 3 * Q * K * 4


def test_weights_that_need_a_tangent_stay_with_the_program():
    def with_weights(q, k, v):
        weights = logits(q, k).softmax(-1)
        return torch.cat([weights @ v, weights], -1)

    assert check(partial(with_tangents, with_weights), qkv, train=False).sites == 0
