"""Compile op libraries from source."""
