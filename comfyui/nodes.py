"""The nodes. They import diffusers only when they run, since that would slow ComfyUI's start by seconds."""

import logging
import math
import os
from typing import Any

from surestep.runtime.support import why_unsupported

_log = logging.getLogger("surestep")


class SurestepVAE:
    CATEGORY = "surestep"
    DESCRIPTION = "Makes a VAE encode and decode faster, with the same result. Other VAEs pass through."
    FUNCTION = "accelerate"
    RETURN_TYPES = ("VAE",)

    @classmethod
    def INPUT_TYPES(cls) -> dict[str, Any]:  # noqa: N802
        return {"required": {"vae": ("VAE",)}}

    def accelerate(self, vae: Any) -> tuple[Any]:
        if reason := _why_vae_passes(vae):
            _log.warning("surestep: the VAE passes through unchanged, because %s", reason)
            return (vae,)
        from .fast_vae import FastVAE

        return (vae if isinstance(vae, FastVAE) else FastVAE(vae),)


class SurestepModel:
    CATEGORY = "surestep"
    DESCRIPTION = (
        "Makes the UNet of SD 1.5, SDXL or SVD faster, with the same result. Other models pass through."
    )
    FUNCTION = "accelerate"
    RETURN_TYPES = ("MODEL",)

    @classmethod
    def INPUT_TYPES(cls) -> dict[str, Any]:  # noqa: N802
        return {"required": {"model": ("MODEL",)}}

    def accelerate(self, model: Any) -> tuple[Any]:
        if reason := _why_model_passes(model):
            _log.warning("surestep: the model passes through unchanged, because %s", reason)
            return (model,)
        from .fast_model import accelerated

        return (accelerated(model),)


class SurestepReport:
    CATEGORY = "surestep"
    DESCRIPTION = "Says which calls of a VAE or a model ran fast, and why the others did not."
    FUNCTION = "report"
    OUTPUT_NODE = True
    RETURN_TYPES = ("STRING",)
    RETURN_NAMES = ("report",)

    @classmethod
    def INPUT_TYPES(cls) -> dict[str, Any]:  # noqa: N802
        after = {"tooltip": "Connect the decoded images, so that the report is written after them."}
        return {"required": {}, "optional": {"vae": ("VAE",), "after": ("*", after), "model": ("MODEL",)}}

    @classmethod
    def IS_CHANGED(cls, **inputs: Any) -> float:  # noqa: N802
        """NaN equals nothing, so a report never comes from ComfyUI's cache."""
        return math.nan

    def report(self, vae: Any = None, after: Any = None, model: Any = None) -> dict[str, Any]:
        parts = (report(each) for report, each in ((_report_on_model, model), (_report_on_vae, vae)) if each)
        text = "\n\n".join(parts) or "Connect the output of Surestep VAE or Surestep Model."
        _log.info("surestep: %s", text)
        return {"ui": {"text": [text]}, "result": (text,)}


def _report_on_vae(vae: Any) -> str:
    if hasattr(vae, "surestep"):
        return vae.surestep.report()
    reason = _why_vae_passes(vae) or "it did not come from the Surestep VAE node"
    return f"The VAE runs ComfyUI's own code, because {reason}"


def _report_on_model(model: Any) -> str:
    if (reason := _why_model_passes(model)) is None:
        from .fast_model import dispatcher_of

        if dispatcher := dispatcher_of(model):
            return dispatcher.report()
    reason = reason or "it did not come from the Surestep Model node"
    return f"The model runs ComfyUI's own code, because {reason}"


def _why_off() -> str | None:
    """The rest of the pack may then fail to import."""
    return (
        "SURESTEP_DISABLE is set"
        if os.environ.get("SURESTEP_DISABLE", "") not in ("", "0")
        else why_unsupported()
    )


def _why_vae_passes(vae: Any) -> str | None:
    if reason := _why_off():
        return reason
    from .fast_vae import why_unfit

    return why_unfit(vae)


def _why_model_passes(model: Any) -> str | None:
    if reason := _why_off():
        return reason
    from .fast_model import why_unfit

    return why_unfit(model)
