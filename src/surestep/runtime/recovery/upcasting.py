"""Pipelines cast an fp16 VAE to fp32 for one call. If that raises it stays so, and every later call fails."""

import sys
import traceback
from contextlib import suppress

import torch
from torch import nn


def undo(model: nn.Module, error: BaseException) -> None:
    """Cast back the VAE that `model` is part of, if the pipeline that called it was about to."""
    # Only its own variable tells a pipeline's cast from one that the user wants to keep.
    for frame, _ in traceback.walk_stack(sys._getframe()):
        if "needs_upcasting" in frame.f_code.co_varnames and frame.f_locals.get("needs_upcasting"):
            vae = getattr(frame.f_locals.get("self"), "vae", None)
            if isinstance(vae, nn.Module) and model in vae.children():
                traceback.clear_frames(error.__traceback__)  # They hold the failed call's tensors.
                with suppress(torch.OutOfMemoryError):
                    nn.Module.to(vae, torch.float16)
                return
