"""Choose static kernels, and change to others while models serve."""
