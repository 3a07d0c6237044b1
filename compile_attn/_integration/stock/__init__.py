"""Inductor's own rewrite of attention to SDPA, kept exact on the sites that we leave.

patterns  hooks each of Inductor's patterns
match     reads the scale and the mask of a matched site
sdpa      writes the SDPA call that computes what the program wrote
"""
