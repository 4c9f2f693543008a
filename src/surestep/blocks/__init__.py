"""Rewrites of the blocks that several model families share."""
