"""WGMMAs on operands whose head_dim comes in pieces. Each piece is one group to wait for."""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import warpgroup_mma as mma
from triton.experimental.gluon.language.nvidia.hopper import warpgroup_mma_wait as mma_wait

from compile_attn.lowerings.triton.hopper.kernels.language import (
    HALF,
    as_operand,
    by_row,
    matrix,
    zeros,
)


@gluon.jit
def matrices(boxes: gl.tuple, LAST: gl.constexpr) -> gl.tuple:
    """The pieces in these boxes. The last has LAST columns."""
    found = ()
    for n in gl.static_range(len(boxes) - 1):
        found += (matrix(boxes[n]),)
    found += (first_columns(boxes[len(boxes) - 1], LAST),)
    return found


@gluon.jit
def first_columns(box: gl.tensor, COLUMNS: gl.constexpr) -> gl.tensor:
    found = matrix(box)
    if box.shape[3] > COLUMNS:
        found = found.slice(0, COLUMNS, dim=1)
    return found


@gluon.jit
def own_halves(pieces: gl.tuple, W: gl.constexpr) -> gl.tuple:
    """Consumer W's rows of each piece."""
    found = ()
    for n in gl.static_range(len(pieces)):
        found += (pieces[n].slice(W * HALF, HALF),)
    return found


@gluon.jit
def zero_pieces(COUNT: gl.constexpr, LAST: gl.constexpr, C: gl.constexpr) -> gl.tuple:
    found = ()
    for n in gl.static_range(COUNT):
        found += (zeros(LAST if n == COUNT - 1 else C.width),)
    return found


@gluon.jit
def scaled(accs: gl.tuple, factor: gl.tensor) -> gl.tuple:
    found = ()
    for n in gl.static_range(len(accs)):
        found += (accs[n] * factor,)
    return found


@gluon.jit
def scaled_by_row(accs: gl.tuple, factors: gl.tensor) -> gl.tuple:
    found = ()
    for n in gl.static_range(len(accs)):
        found += (accs[n] * by_row(factors, accs[n]),)
    return found


@gluon.jit
def multiply_rows(own: gl.tuple, streamed: gl.tuple) -> gl.tensor:
    """Start `own @ streamed.T`, which sums over the pieces."""
    product = zeros(streamed[0].shape[0])
    for n in gl.static_range(len(streamed)):
        product = mma(own[n], streamed[n].permute((1, 0)), product, use_acc=n > 0, is_async=True)
    return product


@gluon.jit
def accumulate(accs: gl.tuple, weights: gl.tensor, streamed: gl.tuple) -> gl.tuple:
    """Start `accs += weights @ streamed`, with the weights in registers."""
    found = ()
    for n in gl.static_range(len(accs)):
        operand = as_operand(weights, weights.dtype, accs[n].shape[1])
        found += (mma(operand, streamed[n], accs[n], is_async=True),)
    return found


@gluon.jit
def finished(accs: gl.tuple, weights: gl.tensor, PENDING: gl.constexpr) -> gl.tuple:
    """Wait for `accumulate`, but not for so many later groups. That keeps its weights alive."""
    found = ()
    for n in gl.static_range(len(accs)):
        acc, weights = mma_wait(PENDING, deps=[accs[n], weights])
        found += (acc,)
    return found


@gluon.jit
def write_pieces(pieces: gl.tuple, accs: gl.tuple) -> None:
    """Round results into shared memory."""
    for n in gl.static_range(len(accs)):
        pieces[n].store(accs[n].to(pieces[n].dtype))
