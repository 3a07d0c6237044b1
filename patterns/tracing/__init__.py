"""The first stage: a Dynamo graph goes in, and a `Trace` of pure ATen values comes out.

Read in this order:

    trace           runs the graph on fake tensors
    recorder        turns the operators that run into values
    library_calls   decomposes PyTorch's own attention calls
    flex            spells out `flex_attention`
    by_hand         turns a multiplication and a sum into a matmul
    derivatives     finds the transforms of `torch.func`, which the trace leaves out
    names           tells from the names of its calls whether a graph is worth tracing
"""
