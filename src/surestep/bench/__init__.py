"""Benchmarks of surestep beside eager PyTorch and torch.compile."""
