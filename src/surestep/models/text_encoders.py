"""CLIP and T5. They have no rewrites: a prompt is so short that their launches take the time."""

from surestep.models.spec import Inputs, ModelSpec

TEXT_ENCODER = ModelSpec(
    role="text_encoder", inputs=Inputs("input_ids"), lora_scale_arg=None, graph_limit=1024
)
