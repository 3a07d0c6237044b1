"""Reads the formulas of a Spec as what the vendor offers. Nothing here sees a tensor."""
