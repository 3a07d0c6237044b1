"""Puts tensors, masks, biases and dropout in the forms that the vendor's operators take."""
