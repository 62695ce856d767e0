"""One version of a model: its admission, its runner and its trial of batching."""
