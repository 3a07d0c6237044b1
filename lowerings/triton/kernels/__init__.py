"""The Triton templates. `F` is the generated `Formulas` of a Spec, and `C` a `Config`."""
