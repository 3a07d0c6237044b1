"""What the vendor gets wrong or leaves out, put right around its calls.

`masked_rows` wraps both passes. It takes closed forms from `uniform_rows`, and the gradients of
biases from `bias_grads`. `rounding` corrects dQ.
"""
