"""The blend of a video block's spatial and temporal results."""

from typing import Any

import torch
from diffusers.models.resnet import AlphaBlender
from torch import Tensor

from surestep.blocks.call import Call, NotUnderstoodError


def require_usual_mixer(call: Call, mixer: Any) -> None:
    call.require_plain(mixer)
    if type(mixer) is not AlphaBlender or mixer.merge_strategy not in (
        "fixed",
        "learned",
        "learned_with_images",
    ):
        raise NotUnderstoodError("has an unusual time mixer")


def temporal_share(call: Call, mixer: Any, image_only_indicator: Tensor) -> Tensor:
    """The weight that `mixer` gives its temporal input, in fp32, for each frame of each clip."""
    alpha = call.parameter(mixer, "mix_factor").float()
    if mixer.merge_strategy != "fixed":
        alpha = alpha.sigmoid()
    if mixer.merge_strategy == "learned_with_images":
        alpha = torch.where(image_only_indicator.flatten() != 0, 1.0, alpha)
    share = alpha if mixer.switch_spatial_to_temporal_mix else 1 - alpha
    return share.expand(image_only_indicator.numel())
