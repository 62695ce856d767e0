"""What ops a model has, and an instance for each of their nodes."""
