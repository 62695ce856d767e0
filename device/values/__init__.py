"""Check what callers give, and convert it to what the core takes."""
