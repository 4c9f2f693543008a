"""What the families share."""

import re
from collections.abc import Iterable, Sequence
from typing import Any, ClassVar, NamedTuple

import torch
from torch import Tensor, nn

Weights = dict[str, Tensor]
# For cuDNN's workspace and the allocator's gaps.
_MARGIN = 1.2


class UnsupportedError(Exception):
    """Leaves the work to ComfyUI's own code. Its text follows the word "because"."""


class Footprint(NamedTuple):
    """The most numbers that are alive at once for each pixel of one frame, counted at the released widths."""

    image: int
    clip: int = 0
    per_frame: int = 0


class Family(nn.Module):
    """diffusers' model, with the `encode` and `decode` of ComfyUI's."""

    title: ClassVar[str]
    # The name of a weight that tells the family, and its number of axes.
    marker: ClassVar[tuple[str, int]]
    encoding: ClassVar[Footprint]
    decoding: ClassVar[Footprint]
    # How many frames, and how many rows or columns, one latent stands for.
    compression: ClassVar[tuple[int, int]]
    # Whether the decoder takes the images of a batch for the frames of one clip.
    batch_is_clip: ClassVar[bool] = False

    vae: Any

    def __init__(self, core: Any, weights: Weights) -> None:
        """Builds `vae` on the meta device. `weights` have diffusers' names."""
        super().__init__()

    @classmethod
    def convert(cls, weights: Weights) -> Weights:
        """To diffusers' names, without writing to any tensor."""
        raise NotImplementedError

    @classmethod
    def copy_of(cls, core: Any, dtype: torch.dtype) -> "Family":
        """On the CPU, with weights of its own."""
        original = dict(core.state_dict())
        try:
            weights = cls.convert(dict(original))
            with torch.device("meta"):
                model = cls(core, weights)
        except KeyError as missing:
            raise cls._misfit(missing.args[0]) from None
        own = model.vae.state_dict()
        for name in sorted(own.keys() | weights.keys()):
            if name not in own or name not in weights or own[name].shape != weights[name].shape:
                raise cls._misfit(name)
        copies = {name: torch.empty(each.shape, dtype=dtype).copy_(each) for name, each in weights.items()}
        model.vae.load_state_dict(copies, assign=True)
        return model.eval().requires_grad_(False)

    def clear_cache(self) -> None:
        """Frees what a call that was cut short has left behind."""

    def memory_for(self, half: str, shape: Sequence[int], dtype: torch.dtype) -> float:
        """The bytes that one sample of a batch needs without bands."""
        frames, pixels = shape[2] if len(shape) == 5 else 1, shape[-2] * shape[-1]
        footprint = self.encoding
        if half == "decode":
            footprint, (in_time, in_space) = self.decoding, self.compression
            frames, pixels = 1 + (frames - 1) * in_time, pixels * in_space**2
        numbers = footprint.image if frames == 1 else footprint.clip + frames * footprint.per_frame
        return _MARGIN * numbers * pixels * dtype.itemsize

    @classmethod
    def _misfit(cls, name: str) -> UnsupportedError:
        return UnsupportedError(f"it resembles the VAE of {cls.title}, but differs in the weight {name}")


def renamed(weights: Weights, rules: Iterable[tuple[str, str]]) -> Weights:
    """Each rule is a regular expression and its replacement. They apply in turn."""
    for pattern, replacement in rules:
        weights = {re.sub(pattern, replacement, name): weight for name, weight in weights.items()}
    return weights


def count(weights: Weights, prefix: str) -> int:
    """How many numbered layers follow `prefix`."""
    return len({match[1] for name in weights if (match := re.match(rf"{prefix}\.(\d+)\.", name))})


def widths(weights: Weights, levels: str, name: str) -> list[int]:
    """The length of the weight `name` in each of the numbered `levels`."""
    return [len(weights[f"{levels}.{level}.{name}"]) for level in range(count(weights, levels))]
