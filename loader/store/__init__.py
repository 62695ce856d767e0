"""Weights by their content, and the cache that outlasts the process."""
