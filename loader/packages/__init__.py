"""A model, its libraries and its ops' state in one file."""
