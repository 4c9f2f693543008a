"""A tiny text encoder of each supported class."""

import tiny_pipelines

PARTS = {
    "clip": ("flux", "text_encoder"),
    "projected clip": ("sd3", "text_encoder"),
    "t5": ("flux", "text_encoder_2"),
    "umt5": ("wan", "text_encoder"),
}


def build_text_encoder(name):
    pipeline, part = PARTS[name]
    return getattr(getattr(tiny_pipelines, pipeline)(), part)
