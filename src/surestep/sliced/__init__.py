"""Only for old pickles. The code is in `recompute`."""
