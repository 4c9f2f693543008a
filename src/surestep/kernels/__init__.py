"""Triton kernels and their launchers. Importing this package's modules needs Triton."""
