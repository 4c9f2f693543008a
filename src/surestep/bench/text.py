"""One prompt through a text encoder with seeded random weights."""

from typing import Any

import torch

from surestep.bench.models import default_dtype, seeded_init
from surestep.bench.workloads import Job

_OPEN_CLIP_G = {
    "hidden_size": 1280,
    "intermediate_size": 5120,
    "num_hidden_layers": 32,
    "num_attention_heads": 20,
    "hidden_act": "gelu",
}
_T5_XXL = {
    "d_model": 4096,
    "d_ff": 10240,
    "num_layers": 24,
    "num_heads": 64,
    "feed_forward_proj": "gated-gelu",
}
_SMALL_T5 = {"d_ff": 64, "num_layers": 2, "num_heads": 2, "vocab_size": 128}


def build_encoder(name: str, device: torch.device, dtype: torch.dtype) -> Job:
    import transformers

    model: Any
    with seeded_init(default_dtype(device), device):
        if name == "clip-text":
            model, length = (
                transformers.CLIPTextModel(transformers.CLIPTextConfig.from_dict(_OPEN_CLIP_G)),
                77,
            )
        else:
            config = _T5_XXL | (_SMALL_T5 if name.startswith("small") else {})
            model, length = transformers.T5EncoderModel(transformers.T5Config.from_dict(config)), 512
    model.to(device, dtype).eval().requires_grad_(False)
    words = min(32_000, model.config.vocab_size)
    tokens = torch.randint(words, (1, length), generator=torch.Generator().manual_seed(0)).to(device)

    def run() -> torch.Tensor:
        return model(tokens)[0]

    return Job(model, run, run)
