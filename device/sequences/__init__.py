"""What a model carries from one step of a sequence to the next."""
