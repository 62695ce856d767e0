"""Rewrite an optimised graph so that its products run on the tuned kernels."""
