"""The host's side of an isolated model."""
