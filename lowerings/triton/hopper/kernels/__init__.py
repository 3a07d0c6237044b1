"""Warp-specialised kernels in Gluon. Only their formulas are generated."""
