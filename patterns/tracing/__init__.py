"""The first stage: a Dynamo graph goes in, and a `Trace` of pure ATen values comes out.

Read in this order:

    trace           runs the graph on fake tensors
    recorder        turns the operators that run into values
    library_calls   decomposes PyTorch's own attention calls
    flex            spells out `flex_attention`
    by_hand         turns a multiplication and a sum into a matmul
    added_products  turns a `baddbmm` of weights and values into a matmul and a sum
    joined_queries  turns scores that are joined along the queries into one product
    relative_keys   turns a product with a table's row for each pair into a lookup
    relative_values turns weights that meet such rows into attention with one-hot values
    table_rows      finds those rows
    chunked_bands   turns a window that is computed in overlapping chunks into plain attention
    moves           checks where its pads, skews and edits put each element
    derivatives     finds the transforms of `torch.func`, which the trace leaves out
    names           tells from the names of its calls whether a graph is worth tracing
"""
