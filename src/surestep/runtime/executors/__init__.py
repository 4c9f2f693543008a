"""The ways of running a model's call."""
