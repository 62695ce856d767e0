"""Shape profiles, and the kernels that are compiled for them."""
