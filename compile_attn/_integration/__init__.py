"""The PyTorch integration: what joins `patterns` and `lowerings` to PyTorch's compiler.

A Dynamo graph goes in, and one that calls our operators comes out. Read in this order:

fuse               the pass over a Dynamo graph, with `exclusion` and `strict`
competition        decides between a fused call and the program as it was written
operators          the `torch.library` operators that the pass writes into the graph
autograd           their gradients
transforms         their behaviour under `torch.func`, where `batching` folds `vmap` into the batch
inductor           their lowering to calls in Inductor's generated code
alignment          pads the rows of dense masks and biases for them; `shaped` has its stand-ins
aoti               their C++ for an AOTInductor package, or else their `decomposition`
shared_block_masks merges the equal masks of several layers
checkpoint_policy  makes selective checkpointing treat a fused call like what it replaced
export_examples    example values for the graphs of `torch.export`
flops              formulas for PyTorch's FLOP counter
stock              checks Inductor's own SDPA rewrite, on the sites that we leave
vendors            finds a vendor's own passes, in the package of its lowering's name
"""
