"""Attaching to models, and everything around a rewritten call: graphs, guards, fallback and the report."""
