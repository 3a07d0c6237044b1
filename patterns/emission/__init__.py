"""The last stage: a `Site` goes in, and the Dynamo graph comes out with calls in its place.

Read in this order:

    emit           replaces the site with the results of its parts
    calls          writes one part as a Spec and a call of the operator
    operands       prepares its queries, keys and values
    binding        restates its formulas over the leaves of a Spec
    arguments      numbers the tensors and sizes that they read
    builder        adds the nodes, all or none
    sizes          finds the nodes that have symbolic sizes
    arrange        takes views between the program's axes and the operator's
    in_graph       computes small formulas with ordinary nodes
    block_biases   folds some biases into the product
    mild_masks     bounds the scores, so that a mask of -1e4 skips tiles
    bits           keeps a dense mask for backward
    ranges         checks the indices that a call takes over
    dead_code      removes the nodes that were replaced
"""
