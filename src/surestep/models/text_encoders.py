"""Text encoders have no rewrites: a prompt is so short that their launches take the time."""

from dataclasses import dataclass, replace

from surestep.models.spec import Inputs, ModelSpec


@dataclass(frozen=True, kw_only=True)
class LanguageModelSpec(ModelSpec):
    """It serves text of any length, so by default only prompts padded to a fixed one get a graph."""


TEXT_ENCODER = ModelSpec(
    role="text_encoder", inputs=Inputs("input_ids"), lora_scale_arg=None, graph_limit=1024
)
LANGUAGE_MODEL = LanguageModelSpec(**vars(TEXT_ENCODER))
# Known only so that it can be quantized.
WITHOUT_GRAPH = replace(TEXT_ENCODER, graph_limit=None)
