"""LPIPS (Zhang et al., 2018) on VGG16, without the dropout that EasyAnimate leaves on by accident."""

import re
from collections.abc import Callable, Mapping
from importlib import resources
from pathlib import Path

import safetensors.torch
import torch
from torch import Tensor, nn

from surestep.errors import SurestepError, one_line
from surestep.recompute.prologues import upcast
from surestep.train.weights import read_tensors

TRUNK_URL = "https://download.pytorch.org/models/vgg16-397923af.pth"
_LEVELS = ((64, 64), (128, 128), (256, 256, 256), (512, 512, 512), (512, 512, 512))
SMALLEST_SIDE = 2 ** (len(_LEVELS) - 1)
# torchvision's names, and those within an EasyAnimate checkpoint. Both number the layers alike.
_TRUNK_KEY = re.compile(r"(?:features|loss\.perceptual_loss\.net\.slice\d)\.(\d+\.(?:weight|bias))")
# Of the frames compared at once: four of 256².
PIXELS_AT_ONCE = 4 * 256 * 256


class Lpips(nn.Module):
    shift: Tensor
    scale: Tensor

    def __init__(self, trunk: Mapping[str, Tensor] | None) -> None:
        """With no `trunk` it is a seeded random one, which says nothing of how images look."""
        super().__init__()
        self.features = nn.Sequential()
        self._taps: list[int] = []
        in_channels = 3
        for level in _LEVELS:
            if self._taps:
                self.features.append(nn.MaxPool2d(2))
            for out_channels in level:
                self.features.extend(
                    [nn.Conv2d(in_channels, out_channels, 3, padding=1), nn.ReLU(inplace=True)]
                )
                in_channels = out_channels
            self._taps.append(len(self.features) - 1)
        self.features.load_state_dict(trunk or self._random_trunk())
        heads = safetensors.torch.load(
            resources.files(__package__).joinpath("lpips_heads.safetensors").read_bytes()
        )
        self.heads = nn.ParameterList(heads[str(level)].view(-1, 1, 1) for level in range(len(_LEVELS)))
        self.register_buffer("shift", torch.tensor([-0.030, -0.088, -0.188]).view(3, 1, 1))
        self.register_buffer("scale", torch.tensor([0.458, 0.448, 0.450]).view(3, 1, 1))
        self.requires_grad_(False)

    def forward(self, first: Tensor, second: Tensor) -> Tensor:
        """One distance for each pair of images."""
        first, second = ((images - self.shift) / self.scale for images in (first, second))
        distances: list[Tensor] = []
        for index, layer in enumerate(self.features):
            first, second = layer(first), layer(second)
            if index in self._taps:
                squares = (_unit(first) - _unit(second)).square()
                distances.append((squares * self.heads[len(distances)]).sum(1).mean((1, 2)))
        return torch.stack(distances).sum(0)

    def _random_trunk(self) -> dict[str, Tensor]:
        generator = torch.Generator().manual_seed(0)
        trunk = {name: torch.zeros(weight.shape) for name, weight in self.features.state_dict().items()}
        for weight in trunk.values():
            if weight.dim() > 1:
                nn.init.kaiming_normal_(weight, generator=generator)
        return trunk


def frame_chunks(clips: Tensor) -> tuple[Tensor, ...]:
    """As images, few enough at a time for LPIPS."""
    return clips.transpose(1, 2).flatten(0, 1).split(max(1, PIXELS_AT_ONCE // clips[0, 0, 0].numel()))


def _unit(features: Tensor) -> Tensor:
    # `vector_norm` has a finite gradient at zero, where the root of a sum of squares has none.
    features = upcast(features)
    return features / (torch.linalg.vector_norm(features, dim=1, keepdim=True) + 1e-10)


def load_lpips(choice: str | None, start: Mapping[str, Tensor], log: Callable[[str], None]) -> Lpips:
    """With the trunk that is named, or that `start`, the starting weights, hold, or else torchvision's."""
    if choice == "random":
        log("LPIPS has a random VGG16, so its values are not a perceptual distance.")
        return Lpips(None)
    source = choice or ("the starting weights" if _trunk_in(start) else _downloaded_trunk())
    trunk = _trunk_in(start if not choice and _trunk_in(start) else read_tensors(Path(source)))
    try:
        if trunk:
            return Lpips(trunk)
    except RuntimeError:
        pass
    raise SurestepError(f"no complete VGG16 in {source}; pass --vgg-weights a copy of {TRUNK_URL}")


def _trunk_in(tensors: Mapping[str, Tensor]) -> dict[str, Tensor]:
    return {match[1]: tensor for name, tensor in tensors.items() if (match := _TRUNK_KEY.fullmatch(name))}


def _downloaded_trunk() -> str:
    path = Path(torch.hub.get_dir(), "checkpoints", TRUNK_URL.rpartition("/")[2])
    try:
        if not path.is_file():
            path.parent.mkdir(parents=True, exist_ok=True)
            torch.hub.download_url_to_file(TRUNK_URL, str(path), hash_prefix=path.stem.rpartition("-")[2])
    except (OSError, RuntimeError) as error:
        raise SurestepError(
            f"LPIPS needs VGG16, and fetching {TRUNK_URL} failed ({one_line(error)}). Fetch it elsewhere and "
            "pass --vgg-weights FILE, or set model.params.lossconfig.params.perceptual_weight=0"
        ) from error
    return str(path)
