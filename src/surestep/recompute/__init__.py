"""VAEs for training, computed a few frames at a time with the same outputs and gradients.

Within this package a clip is [samples, frames, height, width, channels].
"""
