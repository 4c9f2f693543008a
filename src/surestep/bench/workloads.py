"""Single calls of one model."""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from surestep.bench import extras
from surestep.bench.inputs import inputs_for
from surestep.bench.models import build_model
from surestep.utils.arguments import tensors_in


class Job(NamedTuple):
    """`target` is what a method speeds up. `run` is timed; `result` is the same work as a float tensor."""

    target: Any
    run: Callable[[], Any]
    result: Callable[[], Tensor]
    run_resized: Callable[[], Any] | None = None


class _Shape(NamedTuple):
    architecture: str
    leading: tuple[int, ...]
    size: tuple[int, int]
    other_size: tuple[int, int]
    extend: Callable[[Any], extras.Extended] = extras.unchanged


_SDXL = _Shape("sdxl-unet", (2, 4), (128, 128), (104, 152))
_SHAPES = {
    "sd15-unet": _Shape("sd15-unet", (2, 4), (64, 64), (75, 57)),
    "sdxl-unet": _SDXL,
    "sdxl-lora": _SDXL._replace(extend=extras.with_lora),
    "sdxl-controlnet": _SDXL._replace(extend=extras.with_controlnet),
    "sdxl-processor": _SDXL._replace(extend=extras.with_processor),
    "sdxl-hook": _SDXL._replace(extend=extras.with_hook),
    "svd-unet": _Shape("svd-unet", (2, 25, 8), (72, 128), (64, 88)),
    "sdxl-vae": _Shape("sdxl-vae", (1, 4), (128, 128), (105, 151)),
    "sdxl-vae-fp32": _Shape("sdxl-vae", (1, 4), (128, 128), (105, 151)),
    "svd-vae": _Shape("svd-vae", (8, 4), (72, 128), (64, 88)),
    "cogvideox-vae": _Shape("cogvideox-vae", (1, 16, 13), (60, 90), (45, 67)),
    "wan-vae": _Shape("wan-vae", (1, 16, 21), (60, 104), (45, 67)),
    "flux-transformer": _Shape("flux-transformer", (1, 64), (64, 64), (51, 77)),
    "wan-transformer": _Shape("wan-transformer", (1, 16, 21), (60, 104), (46, 70)),
    "wan-14b-transformer": _Shape("wan-14b-transformer", (1, 16, 21), (60, 104), (46, 70)),
    "wan-vae-fp32": _Shape("wan-vae", (1, 16, 21), (60, 104), (45, 67)),
    "wan-vae-8gib": _Shape("wan-vae", (1, 16, 21), (90, 160), (88, 156)),
    "ltx2-vae": _Shape("ltx2-vae", (1, 128, 16), (16, 24), (13, 21)),
    "hunyuan-video15-vae": _Shape("hunyuan-video15-vae", (1, 32, 5), (30, 53), (23, 41)),
    "qwen-image-transformer": _Shape("qwen-image-transformer", (1, 64), (64, 64), (51, 77)),
    "z-image-transformer": _Shape("z-image-transformer", (1, 16, 1), (128, 128), (102, 154)),
    "flux2-klein-transformer": _Shape("flux2-klein-transformer", (1, 128), (64, 64), (51, 77)),
    "wan-vace-transformer": _Shape("wan-vace-transformer", (1, 16, 21), (60, 104), (46, 70)),
    "ltx2-transformer": _Shape("ltx2-transformer", (2, 128, 16), (16, 24), (13, 21)),
    "hunyuan-video15-transformer": _Shape("hunyuan-video15-transformer", (1, 32, 13), (30, 53), (23, 41)),
    "sana-transformer": _Shape("sana-transformer", (2, 32), (32, 32), (26, 38)),
    "pixart-transformer": _Shape("pixart-transformer", (2, 4), (128, 128), (104, 152)),
    "small-sd-unet": _Shape("sd15-unet", (2, 4), (32, 32), (27, 35)),
    "small-svd-unet": _Shape("svd-unet", (2, 4, 8), (16, 24), (24, 24)),
    "small-sd-vae": _Shape("sdxl-vae", (1, 4), (32, 32), (27, 35)),
    "small-svd-vae": _Shape("svd-vae", (4, 4), (16, 16), (13, 19)),
    "small-cogvideox-vae": _Shape("cogvideox-vae", (1, 16, 5), (8, 8), (5, 9)),
    "small-wan-vae": _Shape("wan-vae", (1, 16, 3), (8, 8), (5, 9)),
    "small-flux-transformer": _Shape("flux-transformer", (1, 64), (16, 16), (13, 19)),
    "small-wan-transformer": _Shape("wan-transformer", (1, 16, 3), (16, 16), (14, 22)),
    "small-wan-vae-fp32": _Shape("wan-vae", (1, 16, 3), (8, 8), (5, 9)),
    "small-ltx2-vae": _Shape("ltx2-vae", (1, 128, 2), (4, 4), (3, 5)),
    "small-hunyuan-video15-vae": _Shape("hunyuan-video15-vae", (1, 32, 2), (4, 4), (3, 5)),
    "small-qwen-image-transformer": _Shape("qwen-image-transformer", (1, 64), (16, 16), (13, 19)),
    "small-z-image-transformer": _Shape("z-image-transformer", (1, 16, 1), (32, 32), (26, 38)),
    "small-flux2-klein-transformer": _Shape("flux2-klein-transformer", (1, 128), (16, 16), (13, 19)),
    "small-wan-vace-transformer": _Shape("wan-vace-transformer", (1, 16, 3), (16, 16), (14, 22)),
    "small-ltx2-transformer": _Shape("ltx2-transformer", (2, 128, 3), (8, 8), (5, 9)),
    "small-hunyuan-video15-transformer": _Shape("hunyuan-video15-transformer", (1, 32, 3), (8, 8), (5, 9)),
    "small-sana-transformer": _Shape("sana-transformer", (2, 32), (16, 16), (13, 19)),
    "small-pixart-transformer": _Shape("pixart-transformer", (2, 4), (32, 32), (26, 38)),
}


def build_call(name: str, device: torch.device, dtype: torch.dtype) -> Job:
    shape = _SHAPES[name]
    if name.endswith("fp32") or name == "wan-vae-8gib":
        dtype = torch.float32
    model = build_model(shape.architecture, device, dtype, small=name.startswith("small"))
    target, denoise = shape.extend(model)

    def caller(size: tuple[int, int]) -> Callable[[], Any]:
        sample, conditions = inputs_for(shape.architecture, model, (*shape.leading, *size), device, dtype)
        if shape.architecture.endswith("vae"):
            return lambda: model.decode(sample, **conditions, return_dict=False)[0]
        return lambda: denoise(sample, **conditions, return_dict=False)

    run = caller(shape.size)
    return Job(target, run, lambda: _joined(run()), caller(shape.other_size))


def _joined(output: Any) -> Tensor:
    """LTX-2 returns audio beside its video, and Z-Image a list of images."""
    tensors = tensors_in(output)
    return tensors[0] if len(tensors) == 1 else torch.cat([tensor.flatten() for tensor in tensors])
