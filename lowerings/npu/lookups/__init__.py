"""A request with a `Lookup` goes in, and a form that one of the operators reads comes out.

`pages` and `entries` find keys that an operator reads in place. `picks` and `runs` restate keys
that differ by query. `copies` gathers them, as the last resort.
"""
