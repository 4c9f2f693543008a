"""Real architectures with seeded random weights."""

import json
from collections.abc import Iterator
from contextlib import contextmanager
from importlib import resources
from typing import Any

import diffusers
import torch

_ARCHITECTURES = json.loads(resources.files(__package__).joinpath("architectures.json").read_text())

# The same blocks with fewer channels or layers, for a CPU.
_SMALL: dict[str, dict[str, Any]] = {
    "sd15-unet": {"block_out_channels": [64, 128, 256, 256], "attention_head_dim": 2},
    "svd-unet": {"block_out_channels": [64, 128, 256, 256], "num_attention_heads": [1, 2, 4, 4]},
    "sdxl-vae": {"block_out_channels": [32, 64, 128, 128]},
    "cogvideox-vae": {"block_out_channels": [32, 64, 64, 128], "layers_per_block": 1},
    "svd-vae": {"block_out_channels": [32, 64, 128, 128]},
    "wan-vae": {"base_dim": 32, "num_res_blocks": 1},
    "flux-transformer": {"num_attention_heads": 2, "num_layers": 2, "num_single_layers": 2},
    "wan-transformer": {"num_attention_heads": 2, "num_layers": 2, "ffn_dim": 1024},
    "wan-vace-transformer": {
        "num_attention_heads": 2,
        "num_layers": 3,
        "ffn_dim": 1024,
        "vace_layers": [0, 2],
    },
    "qwen-image-transformer": {"num_attention_heads": 2, "num_layers": 2},
    "z-image-transformer": {"dim": 384, "n_heads": 3, "n_kv_heads": 3, "n_layers": 2, "n_refiner_layers": 1},
    "flux2-klein-transformer": {"num_attention_heads": 2, "num_layers": 2, "num_single_layers": 2},
    "hunyuan-video15-transformer": {"num_attention_heads": 1, "num_layers": 2, "num_refiner_layers": 1},
    "ltx2-transformer": {
        "num_attention_heads": 2,
        "cross_attention_dim": 256,
        "audio_num_attention_heads": 2,
        "audio_cross_attention_dim": 128,
        "num_layers": 2,
    },
    "sana-transformer": {
        "num_attention_heads": 7,
        "num_cross_attention_heads": 2,
        "cross_attention_dim": 224,
        "num_layers": 2,
    },
    "pixart-transformer": {"num_attention_heads": 2, "cross_attention_dim": 144, "num_layers": 2},
    "ltx2-vae": {
        "block_out_channels": [32, 64, 128, 256],
        "decoder_block_out_channels": [64, 128, 256],
        "layers_per_block": [1] * 5,
        "decoder_layers_per_block": [1] * 4,
    },
    "hunyuan-video15-vae": {"block_out_channels": [16, 32, 64, 64, 64], "layers_per_block": 1},
}
# Their weights alone would fill 80 GB of VRAM in fp32.
_TOO_LARGE_FOR_FP32 = ("qwen-image-transformer", "ltx2-transformer")


def build_model(name: str, device: torch.device, dtype: torch.dtype, small: bool = False) -> Any:
    """Initialized in the default dtype and then cast, so that an fp32 reference has the same weights."""
    architecture = _ARCHITECTURES[name]
    config = architecture["config"] | (_SMALL[name] if small else {})
    with seeded_init(default_dtype(device, name), device):
        model = getattr(diffusers, architecture["class"])(**config)
    # As `from_pretrained` casts. `to` would round Wan's norms and RoPE tables too.
    kept_in_fp32 = set(model._keep_in_fp32_modules or ())
    upcasts_late = name in _TOO_LARGE_FOR_FP32 and dtype == torch.float32 != default_dtype(device, name)
    for weight_name, weight in model.to(device).named_parameters():
        if not (upcasts_late and weight_name.startswith("transformer_blocks.")):
            weight.data = weight.data.to(
                torch.float32 if kept_in_fp32 & set(weight_name.split(".")) else dtype
            )
    if upcasts_late:
        for block in model.transformer_blocks:
            _upcast_while_running(block)
    return model.eval().requires_grad_(False)


def _upcast_while_running(block: torch.nn.Module) -> None:
    """This loses nothing, since the weights were drawn in the dtype that stores them."""
    stored = [(weight, weight.data) for weight in block.parameters()]

    def upcast(*_: Any) -> None:
        for weight, data in stored:
            weight.data = data.float()

    def put_back(*_: Any) -> None:
        for weight, data in stored:
            weight.data = data

    block.register_forward_pre_hook(upcast)
    block.register_forward_hook(put_back)


@contextmanager
def seeded_init(dtype: torch.dtype, device: torch.device) -> Iterator[None]:
    previous = torch.get_default_dtype()
    torch.manual_seed(0)
    torch.set_default_dtype(dtype)
    try:
        with device:
            yield
    finally:
        torch.set_default_dtype(previous)


def default_dtype(device: torch.device, name: str = "") -> torch.dtype:
    """The dtype that people run the architecture or workload `name` in."""
    if device.type != "cuda":
        return torch.float32
    is_bf16 = _ARCHITECTURES.get(name.removeprefix("small-"), {}).get("dtype") == "bfloat16"
    return torch.bfloat16 if is_bf16 else torch.float16


def noise(
    shape: tuple[int, ...], device: torch.device, dtype: torch.dtype, rounded_to: torch.dtype | None = None
) -> torch.Tensor:
    values = torch.randn(shape, generator=torch.Generator().manual_seed(sum(shape)))
    return values.to(rounded_to or default_dtype(device)).to(device, dtype)
