"""What makes the next start fast: compiled kernels, and the sizes that a model has seen."""
