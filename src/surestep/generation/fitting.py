"""What a pipeline needs of a GPU, from its configs alone."""

from collections.abc import Iterator, Mapping
from functools import partial
from typing import Any, NamedTuple

import diffusers
import torch
import transformers
from torch import nn

from surestep.errors import SurestepError
from surestep.generation import hub, loading
from surestep.generation.checkpoints import open_checkpoint
from surestep.models import spec_for
from surestep.runtime import budget, quantizing
from surestep.runtime.attachment import models_in
from surestep.utils.sizes import format_size
from surestep.weights.streaming.spread import spread

# Only a call shows what its activations need. This is room for an image of about 1024².
ACTIVATIONS = 2 * 2**30


class Fit(NamedTuple):
    # Bytes of weights, by part.
    sizes: dict[str, int]
    least: int
    # The bytes that the largest denoiser copies to the GPU in each step. None if it cannot run.
    streamed: int | None


def explain(model: str, vram: int) -> Iterator[str]:
    parts, unknown = empty_parts(model)
    exact = _fit(parts, vram)
    for part in parts.values():
        _shrink_to_eight_bits(part)
    quantized = _fit(parts, vram)
    yield f"{'part':18}{'weights':>10}{'quantized':>12}"
    for name, size in exact.sizes.items():
        yield f"{name:18}{format_size(size):>10}{format_size(quantized.sizes[name]):>12}"
    yield from (f"{name} is not counted: its class is not diffusers' or transformers'." for name in unknown)
    yield ""
    yield f"In {format_size(vram)} of VRAM, with {format_size(ACTIVATIONS)} of it left for activations:"
    total = sum(exact.sizes.values())
    verdict = (
        "fits" if total + ACTIVATIONS <= vram else f"does not fit: the weights take {format_size(total)}"
    )
    yield f"""  {'pipe.to("cuda")':32}{verdict}"""
    yield f"""  {'vram="auto"':32}{_verdict(exact)}"""
    if quantized.sizes != exact.sizes:
        yield f"""  {'vram="auto", quantize="auto"':32}{_verdict(quantized)}"""
    yield f"With vram, the weights also take {format_size(total)} of host RAM."
    yield "A video or a larger image needs more for activations."


def empty_parts(model: str) -> tuple[dict[str, nn.Module], list[str]]:
    """Its models, in the dtypes that `generate` takes but with no values, and the names of any others."""
    checkpoint = open_checkpoint(model)
    dtypes, parts, unknown = loading.choose_dtypes(checkpoint, "cuda"), {}, []
    for name, (library, class_name) in checkpoint.parts.items():
        source = {"diffusers": diffusers, "transformers": transformers}.get(library)
        cls = getattr(source or getattr(diffusers.pipelines, library, None), class_name, None)
        if cls is None:
            unknown.append(name)
        elif isinstance(cls, type) and issubclass(cls, nn.Module):
            parts[name] = _empty_part(cls, checkpoint.repository, name, dtypes.get(name, dtypes["default"]))
    if not parts:
        raise SurestepError(f"{model} has no model of a class that diffusers or transformers knows")
    return parts, unknown


def _empty_part(cls: Any, model: str, name: str, dtype: torch.dtype) -> nn.Module:
    is_diffusers = hasattr(cls, "load_config")
    read = cls.load_config if is_diffusers else cls.config_class.from_pretrained
    problem = f"cannot read the config of {model}'s {name}"
    try:
        config = hub.fetch(partial(read, model, subfolder=name), problem)
    except SurestepError:
        if not is_diffusers:
            raise
        # Older pipelines have no folder for their model.
        config = hub.fetch(partial(read, model), problem)
    with torch.device("meta"):
        part = cls.from_config(config) if is_diffusers else cls(config)
    _give_shapes(
        part, {weight: dtype if weight.is_floating_point() else weight.dtype for weight in part.parameters()}
    )
    return part


def _give_shapes(part: nn.Module, dtypes: Mapping[Any, torch.dtype]) -> None:
    """One element stands for each of these weights. On the meta device, none would count as quantizable."""
    stand_ins = {
        old: nn.Parameter(torch.empty((), dtype=dtype).expand(old.shape), False)
        for old, dtype in dtypes.items()
    }
    for layer in part.modules():
        layer._parameters.update({name: stand_ins.get(old, old) for name, old in layer._parameters.items()})


def _shrink_to_eight_bits(part: nn.Module) -> None:
    layers: list[Any] = [
        layer for model in models_in(part).values() for layer in quantizing.chosen_layers(model, ())
    ]
    _give_shapes(part, {layer.weight: torch.int8 for layer in layers})


def _fit(parts: Mapping[str, nn.Module], vram: int) -> Fit:
    layout = budget.lay_out(parts, vram)
    sizes = {name: own.total for name, own in layout.sizes.items()}
    if layout.least > vram:
        return Fit(sizes, layout.least, None)
    streamed = [0]
    for name in layout.offloaded:
        if any(spec_for(model).is_denoiser for model in models_in(parts[name]).values()):
            blocks, outer, _ = layout.sizes[name]
            resident = spread(blocks, vram - ACTIVATIONS - layout.fixed - outer).resident
            streamed.append(sum(size for index, size in enumerate(blocks) if index not in resident))
    return Fit(sizes, layout.least, max(streamed))


def _verdict(fit: Fit) -> str:
    if fit.streamed is None:
        return f"does not fit: it needs at least {format_size(fit.least, rounds_up=True)}"
    if fit.streamed:
        return f"fits, and copies {format_size(fit.streamed)} to the GPU in each step"
    return "fits, with the whole denoiser on the GPU"
