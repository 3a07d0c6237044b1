"""The warp-specialised kernels, in Gluon. Only their formulas, `F`, are generated.

TMA descriptors and a block mask go in, and results or gradients come out. A *work tile* is what the
scheduler hands out, and a *step* is one tile of its scores. Read in this order:

    pipelines      mbarrier pipelines in shared memory
    work           the persistent tile scheduler
    forward        the forward kernel's producers; `softmax` is its consumer
    backward       the backward kernel's producers; `gradients` is its consumer, with `one_pass`
    statistics     how that gets each row's maximum, sum and delta
    read_sums      its gradients of reads by row or by column
    products       matmuls on a head_dim that comes in pieces
    selection      which pairs of a partial tile count
    staging        brings what the formulas read into shared memory
    mla_forward    MLA's consumers, which `mla_loading` feeds; `mla_backward` has its gradients
    language       layouts, and Gluon's names across releases
"""
