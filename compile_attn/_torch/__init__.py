"""Every private PyTorch name that we rely on, so that a new release is met in one place."""
