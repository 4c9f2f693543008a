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
WITHOUT_GRAPH = ["Gemma2", "Gemma3Text", "Glm", "Llama", "Mistral", "Qwen2_5_VLText", "Qwen3VLText"]
PARTS = [*PIPELINE_PARTS, *LANGUAGE_MODELS, *WITHOUT_GRAPH]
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
    if name in WITHOUT_GRAPH:
        rope = {"rope_scaling": {"rope_type": "default", "mrope_section": [2, 1, 1]}} if "VL" in name else {}
        ids = {"pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 1}
        config = getattr(transformers, f"{name}Config")(**QWEN3 | ids | rope | settings)
        return seeded(getattr(transformers, f"{name}Model"), config)
    pipeline, part = PIPELINE_PARTS[name]
    return getattr(getattr(tiny_pipelines, pipeline)(), part)
