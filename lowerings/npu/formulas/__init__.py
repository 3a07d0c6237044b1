"""A Spec goes in, and the variant that the vendor supports comes out. No tensor is read.

`variants` splits the score into scale, bias and mask, with the logic in `conditions`. `band` then
finds a causal mask or a window, `ranges` finds each query's keys, and `alibi` finds slopes.
"""
