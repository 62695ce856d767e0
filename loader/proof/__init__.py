"""The static proof that joining requests changes no answer. `verdict` is the way in."""
