"""Paged and sparse attention: a `Site` goes in, and one that reads its keys in place comes out.

Its call has a `Lookup`, so the keys are never gathered into a copy. Read in this order:

    indexed     keys that the program gathers by index: a paged KV cache, or top-k
    origins     follows the gathered copy back to the tensor that it came from
    pools       arranges that tensor as pages and slots
    chosen      keys that a mask leaves: it visits only those, as `runs`
    listings    a mask that was scattered from indices; `bands` finds a sliding window
    scores      takes the masks out of a score
    tables      has the graph precompute the slots
"""
