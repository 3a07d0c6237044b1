"""Every private PyTorch name that we rely on, so that a new release is met in one place.

Each file wraps one part of PyTorch in plain functions, and they can be read in any order:

    operators, fakes, host      the dispatcher, fake tensors, and what a launch needs
    views                       what a traced tensor is a view of
    unbacked                    guesses at sizes that depend on data
    nodes, regions              the nodes of a captured graph, and its subgraphs
    compiler, inductor, aoti    the hook into `torch.compile`, and the lowerings
    checkpoints, post_grad      selective checkpointing, and device graphs
    dtensors, collectives       DTensors under Dynamo, and functional collectives
    watching                    Dynamo at work, for the diagnostics
    patching                    replaces an attribute for a while
    releases                    the error for a name that has moved
"""
