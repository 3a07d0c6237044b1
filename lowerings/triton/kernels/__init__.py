"""The portable Triton kernels. `F` is the generated `Formulas` of a Spec, and `C` a `Config`.

Tensors and a block mask go in, and results or gradients come out. Read in this order:

    forward              the online softmax; `arguments` and `memory` are its helpers
    block_masks          builds the block mask, and reads its runs of tiles
    backward             dQ, dK, dV and the gradients of biases, after `preprocess`
    short                both passes, where all keys fit in one tile
    tangent              forward-mode differentiation
    functions            what generated formulas may call
    packed_gqa_forward   decoding and lookups, with `pack_gqa` and `packed_gqa_backward`
    rounding, deltas     two ways to an exact delta
    isolation            keeps a NaN within its sequence, with `recompute`
    weights              writes the attention weights out
    cache_lengths        checks the lengths of a KV cache
"""
