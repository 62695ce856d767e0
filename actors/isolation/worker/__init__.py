"""The worker's side of an isolated model."""
