"""The names of the workloads and methods. Imports nothing heavy, so that a typo is caught at once."""

from typing import Literal, NamedTuple

from surestep.errors import SurestepError


class Training(NamedTuple):
    frames: int
    side: int
    has_full_loss: bool = True
    cap_gib: int | None = None
    vae: str = "cogvideox-vae"
    batch_size: int = 1
    # As `train-vae --vram`. diffusers would run out of memory.
    vram_gib: int | None = None


class Streaming(NamedTuple):
    workload: str
    cap_gib: int
    quantize: Literal["fp8"] | None = None


MAIN = ("sd15-unet", "sdxl-unet", "svd-unet", "sdxl-vae", "svd-vae")
SMALL = ("small-sd-unet", "small-sd-vae", "small-svd-unet", "small-svd-vae")
# They have no rewrites, so their blocks go through torch.compile.
GENERIC = ("sana-transformer", "pixart-transformer")
_ALSO_SMALL = (
    "cogvideox-vae",
    "wan-vae",
    "wan-vae-fp32",
    "ltx2-vae",
    "hunyuan-video15-vae",
    "flux-transformer",
    "flux2-klein-transformer",
    "qwen-image-transformer",
    "z-image-transformer",
    "wan-transformer",
    "wan-vace-transformer",
    "ltx2-transformer",
    "hunyuan-video15-transformer",
    *GENERIC,
)
TEXT = ("clip-text", "t5-text")
# The cap on reserved VRAM, in GiB, for every method but "uncapped".
CAPPED = {"wan-vae-8gib": 8}
_OTHER_CALLS = ("sdxl-vae-fp32", *CAPPED, *TEXT, *_ALSO_SMALL, *(f"small-{name}" for name in _ALSO_SMALL))
# 80 GB of VRAM cannot hold these for every method at once.
LARGE = (
    *CAPPED,
    "cogvideox-vae",
    "hunyuan-video15-vae",
    "flux-transformer",
    "qwen-image-transformer",
    "ltx2-transformer",
    "hunyuan-video15-transformer",
)
PIPELINES = ("sdxl-pipeline", "svd-pipeline", "cifar-pipeline", "sdxl-offload")
# With code that surestep does not know, so it may fall back. torch.compile's graph would not run that code.
WITH_USER_CODE = ("sdxl-processor", "sdxl-hook", "sdxl-offload")
EXTRAS = ("sdxl-lora", "sdxl-controlnet", *WITH_USER_CODE)
TRAINING = {
    "train-l1-kl": Training(49, 256, has_full_loss=False),
    "train-17": Training(17, 256),
    "train-49": Training(49, 256, cap_gib=22),
    "train-81": Training(81, 256),
    "train-161": Training(161, 256),
    "train-49-512": Training(49, 512),
    "train-161-22gib": Training(161, 256, vram_gib=22),
    "train-49-512-22gib": Training(49, 512, vram_gib=22),
    "train-49-11gib": Training(49, 256, vram_gib=11),
    "train-49-8gib": Training(49, 256, vram_gib=8),
    "train-wan-17": Training(17, 256, has_full_loss=False, vae="wan-vae"),
    "train-wan-81-22gib": Training(81, 256, has_full_loss=False, vae="wan-vae", vram_gib=22),
    "train-sd": Training(1, 1024, has_full_loss=False, vae="sdxl-vae", batch_size=2),
    "small-train-l1-kl": Training(17, 32, has_full_loss=False),
    "small-train": Training(9, 32),
    "small-train-wan": Training(9, 32, has_full_loss=False, vae="wan-vae"),
    "small-train-sd": Training(1, 64, has_full_loss=False, vae="sdxl-vae", batch_size=2),
}
SWITCHING = ("lora-switch", "small-lora-switch")
STREAMING = {
    "flux-20gib": Streaming("flux-transformer", 20),
    "flux-fp8-11gib": Streaming("flux-transformer", 11, "fp8"),
    "flux-image-22gib": Streaming("flux-image", 22),
    "qwen-image-fp8-20gib": Streaming("qwen-image-transformer", 20, "fp8"),
    "wan-14b-20gib": Streaming("wan-14b-transformer", 20),
    "wan-14b-11gib": Streaming("wan-14b-transformer", 11),
    "small-flux-image": Streaming("small-flux-image", 1),
}
OWN_PIPELINE = "own-pipeline"
# Each method of these has the GPU to itself.
EXCLUSIVE = (*TRAINING, *SWITCHING, *STREAMING)
WORKLOADS = tuple(dict.fromkeys((*MAIN, *_OTHER_CALLS, *PIPELINES, *EXTRAS, *SMALL, *EXCLUSIVE)))
PRESETS = {
    "main": MAIN,
    "small": SMALL,
    "extras": EXTRAS,
    "vram": tuple(name for name in STREAMING if not name.startswith("small")),
    "train-vae": tuple(name for name in TRAINING if not name.startswith("small")),
}
EIGHT_BITS = ("fp8", "int8", "8bit-attention", "all-8bit")
PEERS = ("eager", "compile", "no-graphs", "no-tma", "step-cache", *EIGHT_BITS, "torchao", "uncapped")
_TRANSFORMERS = tuple(
    name for name in WORKLOADS if name.endswith("transformer") and not name.endswith(GENERIC)
)
# The peers that only some workloads have.
_ONLY_FOR = {
    "step-cache": ("sdxl-pipeline", "svd-pipeline"),
    **dict.fromkeys(EIGHT_BITS, (*(name for name in WORKLOADS if name.endswith("unet")), *_TRANSFORMERS)),
    "torchao": ("flux-transformer",),
    "uncapped": tuple(CAPPED),
}


def runs_on_cpu(workload: str) -> bool:
    return workload.startswith("small") or workload == "cifar-pipeline"


def peers_of(workload: str, asked: list[str]) -> list[str]:
    """Those of `asked` that can run it."""
    if workload in TRAINING and (TRAINING[workload].has_full_loss or TRAINING[workload].vram_gib):
        return []
    if workload == OWN_PIPELINE:
        return [peer for peer in asked if peer not in ("torchao", "uncapped")]
    if workload in STREAMING:
        return ["resident", *["group-offload"] * ("eager" in asked)]
    if workload in CAPPED:  # diffusers runs out of memory.
        return [peer for peer in asked if peer == "uncapped"]
    if workload in (*TRAINING, *SWITCHING, *TEXT):
        return [peer for peer in asked if peer == "eager"]
    unsupported = ["compile"] * (workload in WITH_USER_CODE) + [
        peer for peer, supported in _ONLY_FOR.items() if workload not in supported
    ]
    return [peer for peer in asked if peer not in unsupported]


def expand_workloads(names: list[str]) -> list[str]:
    for name in names:
        if name not in WORKLOADS and name not in PRESETS:
            raise SurestepError(f"unknown workload {name}; choose from {', '.join((*PRESETS, *WORKLOADS))}")
    return list(dict.fromkeys(workload for name in names for workload in PRESETS.get(name, (name,))))


def parse_peers(text: str) -> list[str]:
    peers = list(dict.fromkeys(name.strip() for name in text.split(",") if name.strip()))
    for name in peers:
        if name not in PEERS:
            raise SurestepError(f"cannot compare against {name}; choose from {', '.join(PEERS)}")
    return peers
