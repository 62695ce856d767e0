"""Read, edit and write a model's graph without its weights."""
