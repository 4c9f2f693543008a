"""A tiny text encoder of each supported class."""

import tiny_pipelines
import transformers
from seeding import seeded

PIPELINE_PARTS = {
    "clip": ("flux", "text_encoder"),
    "projected clip": ("sd3", "text_encoder"),
    "t5": ("flux", "text_encoder_2"),
    "umt5": ("wan", "text_encoder"),
}
LANGUAGE_MODELS = {"qwen3": "Qwen3Model", "qwen3 with its head": "Qwen3ForCausalLM"}
PARTS = [*PIPELINE_PARTS, *LANGUAGE_MODELS]
QWEN3 = {
    "vocab_size": 32,
    "hidden_size": 32,
    "intermediate_size": 48,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 8,
    "initializer_range": 0.2,
}


def build_text_encoder(name, **settings):
    if name in LANGUAGE_MODELS:
        config = transformers.Qwen3Config(**QWEN3 | settings)
        return seeded(getattr(transformers, LANGUAGE_MODELS[name]), config)
    pipeline, part = PIPELINE_PARTS[name]
    return getattr(getattr(tiny_pipelines, pipeline)(), part)
