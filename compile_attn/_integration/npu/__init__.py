"""Graph passes that only Ascend needs: `dropout` before autograd, and `uncaptured` after it."""
