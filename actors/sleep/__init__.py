"""Lazy models: sleeping, waking, and the limit on the weights that are in memory."""
