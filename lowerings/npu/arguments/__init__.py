"""A `Request` goes in, and the arguments of the vendor's operators come out.

`layouts` packs the tensors, `masks` picks a sparse mode, `documents` finds packed sequences for it
in each row's `reach`, `biases` builds `pse`, and `dropout` passes the seed.
"""
