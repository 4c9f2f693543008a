"""The settings that `tune` has found, what it measured, and their file."""

import hashlib
import json
import math
import os
from collections.abc import Mapping
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import Any, get_args

import torch
from torch import nn

from surestep.errors import SurestepError, one_line
from surestep.runtime.options import Attention, Options, Quantize
from surestep.utils.files import replacing

PROFILE_FORMAT = 1
_MOST_BYTES = 2**20
# Of each of the first, the middle and the last matrix.
_SAMPLED_WEIGHTS = 16
# A cast to bf16 moves a weight by up to 0.4%.
_WEIGHT_TOLERANCE = 0.01


@dataclass(frozen=True)
class TunedModel:
    """Enough of a denoiser to tell another from it, and its steps."""

    architecture: str
    weights: tuple[float, ...]
    # How many of the pipeline's steps call it, and which of those run in full. With None, all do.
    steps: int = 0
    full_steps: tuple[int, ...] | None = None

    @classmethod
    def of(cls, model: nn.Module) -> "TunedModel":
        matrices = [each for name, each in model.named_parameters() if each.dim() > 1 and "lora_" not in name]
        shapes = hashlib.sha256(repr([tuple(each.shape) for each in matrices]).encode()).hexdigest()[:12]
        sampled = [matrices[index] for index in (0, len(matrices) // 2, -1) if matrices]
        weights = [value for each in sampled for value in _first_values(each)]
        return cls(f"{type(model).__name__}-{shapes}", tuple(weights))

    def why_not(self, other: "TunedModel") -> str | None:
        if self.architecture != other.architecture:
            return "another architecture"
        if len(self.weights) != len(other.weights):  # One of them could not be read.
            return None
        is_alike = math.dist(self.weights, other.weights) <= _WEIGHT_TOLERANCE * math.hypot(*self.weights)
        return None if is_alike else "other weights"


def _first_values(weight: torch.Tensor) -> list[float]:
    is_packed = not type(weight).__module__.startswith(("torch.", "surestep."))  # By another quantizer.
    if is_packed or weight.is_meta or not weight.is_floating_point():
        return []
    return weight.detach().flatten()[:_SAMPLED_WEIGHTS].float().nan_to_num().tolist()


@dataclass(frozen=True)
class Profile:
    """What `tune` returns, and `accelerate` takes as `profile`."""

    quantize: Quantize | None
    # The denoisers and ControlNets, by their names in the pipeline.
    models: Mapping[str, TunedModel]
    # The scheduler's. None if there was no pipeline to ask.
    steps: int | None
    min_psnr: float
    # Measured on `device`. `psnr` is None if the images did not change.
    psnr: float | None
    seconds: float
    exact_seconds: float
    device: str
    attention: Attention = "exact"

    @property
    def is_exact(self) -> bool:
        has_all_steps = all(model.full_steps is None for model in self.models.values())
        return self.quantize is None and self.attention == "exact" and has_all_steps

    @property
    def share_of_full_steps(self) -> float:
        cached = [(len(model.full_steps), model.steps) for model in self.models.values() if model.full_steps]
        return sum(full for full, _ in cached) / sum(steps for _, steps in cached) if cached else 1

    def __str__(self) -> str:
        if self.is_exact:
            return f"The exact path: nothing faster kept {self.min_psnr:g} dB on {self.device}."
        quality = "the same images" if self.psnr is None else f"{self.psnr:.1f} dB"
        lines = [
            f"{self.exact_seconds / self.seconds:.2f}× as fast as the exact path on {self.device} "
            f"({self.seconds:.2f} s against {self.exact_seconds:.2f} s), "
            f"with {quality} for a bound of {self.min_psnr:g} dB",
            f"  quantize: {self.quantize or 'no'}",
            f"  attention: {self.attention}",
        ]
        for name, model in self.models.items():
            if (full := model.full_steps) is not None:
                steps = ", ".join(map(str, full))
                lines.append(
                    f"  {name or 'the model'}: {len(full)} of {model.steps} steps run in full: {steps}"
                )
        return "\n".join(lines)

    def save(self, path: str | os.PathLike[str]) -> None:
        with replacing(Path(path), is_shared=True) as partial:
            text = json.dumps({"format": PROFILE_FORMAT} | asdict(self), indent=1)
            partial.write_text(text + "\n", encoding="utf-8")

    def options_for(self, name: str, options: Options) -> Options:
        model = self.models.get(name)
        if model is None or model.full_steps is None:
            return options
        return replace(options, full_steps=model.full_steps, tuned_steps=(self.steps, model.steps))

    def mismatches(self, denoisers: Mapping[str, nn.Module]) -> list[str]:
        """How these differ from the models that were tuned."""
        problems = [f"there is no {name or 'bare model'}" for name in self.models if name not in denoisers]
        for name, model in denoisers.items():
            if name not in self.models:
                problems.append(f"{name or 'the model'} was not tuned")
            elif difference := self.models[name].why_not(TunedModel.of(model)):
                problems.append(f"{name or 'the model'} has {difference}")
        return problems


def as_profile(source: Any) -> Profile:
    if isinstance(source, Profile):
        return source
    if not isinstance(source, str | os.PathLike):
        raise SurestepError(f"profile must be what tune returned, or its file, not a {type(source).__name__}")
    try:
        with open(source, "rb") as file:
            content = file.read(_MOST_BYTES)
    except OSError as error:
        raise SurestepError(f"cannot read the profile {source}: {error.strerror}") from error
    try:
        return _parse(source, json.loads(content))
    except (ArithmeticError, AttributeError, KeyError, RecursionError, TypeError, ValueError) as error:
        raise SurestepError(f"{source} is not a profile, or is damaged: {one_line(error)}") from error


def _parse(source: Any, fields: Any) -> Profile:
    if fields["format"] > PROFILE_FORMAT:
        raise SurestepError(
            f"{source} is a profile in format {fields['format']}, and this surestep reads up to format "
            f"{PROFILE_FORMAT}: install a newer surestep"
        )
    if fields["quantize"] not in (None, *get_args(Quantize)):
        raise ValueError(f"quantize is {fields['quantize']!r}")
    if (attention := fields.get("attention", "exact")) not in get_args(Attention):
        raise ValueError(f"attention is {attention!r}")
    seconds = [float(fields[name]) for name in ("seconds", "exact_seconds")]
    if not min(seconds) > 0:
        raise ValueError("its times are not positive")
    return Profile(
        fields["quantize"],
        {name: _parse_model(model) for name, model in fields["models"].items()},
        None if fields["steps"] is None else int(fields["steps"]),
        float(fields["min_psnr"]),
        None if fields["psnr"] is None else float(fields["psnr"]),
        seconds[0],
        seconds[1],
        str(fields["device"]),
        attention,
    )


def _parse_model(fields: Any) -> TunedModel:
    steps, full = int(fields["steps"]), fields["full_steps"]
    if full is not None and not (0 in full and all(type(step) is int and 0 <= step < steps for step in full)):
        raise ValueError(f"full_steps must hold 0, and only whole numbers below {steps}")
    full_steps = None if full is None else tuple(sorted(set(full)))
    return TunedModel(str(fields["architecture"]), tuple(map(float, fields["weights"])), steps, full_steps)
