"""An exported function serves other lengths, and other gradients, than those of its example."""

import pytest
from torch.export import Dim, export

from compile_attn.functional import flash_attn_func, flash_attn_with_kvcache
from tests.functional.plain import HEADS, slopes_of
from tests.functional.test_compiled import assert_close
from tests.functional.test_flash import dense
from tests.harness import run
from tests.stacks.test_export import Wrapped


@pytest.mark.parametrize("strict", [False, True])
def test_inputs_may_gain_gradients(strict):
    def program(q, k, v, slopes):
        return flash_attn_func(q, k, v, alibi_slopes=slopes)

    given = (*dense(), slopes_of(HEADS).requires_grad_())
    exported = export(Wrapped(program), tuple(x.detach() for x in given), strict=strict)
    assert_close(run(exported.module(), given), run(program, given))


@pytest.mark.parametrize(
    "options",
    [
        lambda n: {},
        lambda n: {"cache_seqlens": n - 2},
        lambda n: {"window_size": (n // 2, 0)},
        lambda n: {"window_size": (9, 0)},
    ],
    ids=["all", "length", "window", "fixed_window"],
)
def test_arguments_may_follow_a_dynamic_length(options):
    def program(q, k, v):
        return flash_attn_with_kvcache(q, k, v, **options(k.shape[1]))

    sizes = (None, {1: Dim.AUTO}, {1: Dim.AUTO})
    exported = export(Wrapped(program), tuple(dense(1, 20, grad=False)), dynamic_shapes=(sizes,))
    given = dense(1, 31, grad=False)
    assert_close(exported.module()(*given), program(*given))
