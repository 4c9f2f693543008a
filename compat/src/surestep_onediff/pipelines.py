"""`compile_pipe`, `save_pipe` and `load_pipe`."""

import os
import warnings
from collections.abc import Callable, Iterable
from functools import cache, reduce
from pathlib import Path
from typing import Any

from torch import nn

import surestep
from surestep_onediff.deployable import DeployableModule, compile, has_run
from surestep_onediff.options import read_options
from surestep_onediff.quantization import DENOISERS, is_quantized

_PARTS = (
    "text_encoder",
    "text_encoder_2",
    "image_encoder",
    "unet",
    "controlnet",
    "fast_unet",
    "prior",
    "decoder",
    "transformer",
    "vqgan.down_blocks",
    "vqgan.up_blocks",
    "vae.decoder",
    "vae.encoder",
)


def compile_pipe(
    pipe: Any,
    *,
    backend: str | Callable[..., Any] = "oneflow",
    options: Any = None,
    ignores: Iterable[str] = (),
    fuse_qkv_projections: bool = False,
) -> Any:
    """In place. `fuse_qkv_projections` is not needed: surestep always fuses the three projections."""
    ignores = tuple(ignores)
    for name, part in _parts(pipe, ignores).items():
        owner, _, last = name.rpartition(".")
        setattr(_find(pipe, owner), last, compile(part, backend=backend, options=options))
    if callable(backend) or (choices := read_options(backend, options)).is_disabled:
        return pipe
    eager = [name for name, part in _parts(pipe).items() if not isinstance(part, DeployableModule)]
    if "image_processor" not in ignores:  # This converts images to uint8 on the device.
        _accelerate_parts(pipe, eager, choices.graphs)
    if "vae.decoder" in eager and surestep.report(pipe.vae).blocks_total:
        _recommend_the_vae()
    return pipe


def save_pipe(
    pipe: Any,
    dir: str | os.PathLike[str] = "cached_pipe",
    *,
    ignores: Iterable[str] = (),
    overwrite: bool = True,
) -> None:
    Path(dir).mkdir(parents=True, exist_ok=True)
    for name, part in _parts(pipe, tuple(ignores)).items():
        if has_run(part) and (overwrite or not Path(dir, name).exists()):
            part.save_graph(Path(dir, name))


def load_pipe(pipe: Any, dir: str | os.PathLike[str] = "cached_pipe", *, ignores: Iterable[str] = ()) -> None:
    for name, part in _parts(pipe, tuple(ignores)).items():
        if Path(dir, name).exists():
            surestep.load_warmup(part, Path(dir, name))


def _accelerate_parts(pipe: Any, eager: list[str], graphs: Any) -> None:
    """Quantized parts stay quantized throughout: the GPU may have no room for their 16-bit weights."""
    parts = {name: part for name, part in vars(pipe).items() if isinstance(part, nn.Module)}
    quantized = [name for name, part in parts.items() if is_quantized(part)]
    ignored = [name for name in eager if name not in quantized]
    surestep.accelerate(pipe, ignore=ignored, graphs=graphs, fp8=bool(quantized))
    for name in DENOISERS:
        if quantized and name in parts and name not in (*quantized, *ignored):
            surestep.accelerate(parts[name], graphs=graphs)


def _parts(pipe: Any, ignores: tuple[str, ...] = ()) -> dict[str, Any]:
    return {
        name: part
        for name in _PARTS
        if not any(f"{name}.".startswith(f"{ignored}.") for ignored in ignores)
        and isinstance(part := _find(pipe, name), nn.Module)
        and (name != "fast_unet" or part is not _find(pipe, "unet"))
    }


def _find(pipe: Any, path: str) -> Any:
    return reduce(lambda owner, name: getattr(owner, name, None), filter(None, path.split(".")), pipe)


@cache
def _recommend_the_vae() -> None:
    warnings.warn(
        'surestep: with "vae" out of `ignores`, decoding on an H100 is more than twice as fast as eager, '
        "and takes about half the memory",
        stacklevel=3,
    )
