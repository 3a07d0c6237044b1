"""What an attention site means: the language in which `patterns` and `lowerings` meet.

`patterns` and `functional` put a score formula into a `Spec`. Its masks and gradients are derived
here, and a lowering takes them out. Read in this order:

    expr        scalar expressions of the indices b, h, i and j
    ops         their operators: value, derivative, interval bounds and printed form
    spec        the `Spec`: the score, the weight after the softmax, and flags
    calculus    gradients of a formula, and its bounds over a tile
    masking     splits a score into its mask and the score without that
    affine      reads a score as a scale and a bias, for PyTorch's own kernels
    linear      integer formulas as sums of terms, from which bands are read
    band        the diagonals between which a mask leaves keys visible
    block_mask  the format that says which tiles are empty, partial or full
    call        a Spec with the tensors of one call
    original    the work of the site as the program wrote it, for the cost model
    serial      a Spec as JSON, which is how an operator carries it
    invoke      calls the operators on real tensors
"""
