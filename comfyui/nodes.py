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
        if reason := _why_passed_through(vae):
            _log.warning("surestep: the VAE passes through unchanged, because %s", reason)
            return (vae,)
        from .fast_vae import FastVAE

        return (vae if isinstance(vae, FastVAE) else FastVAE(vae),)


class SurestepReport:
    CATEGORY = "surestep"
    DESCRIPTION = "Says which of a VAE's calls ran fast, and why the others did not."
    FUNCTION = "report"
    OUTPUT_NODE = True
    RETURN_TYPES = ("STRING",)
    RETURN_NAMES = ("report",)

    @classmethod
    def INPUT_TYPES(cls) -> dict[str, Any]:  # noqa: N802
        after = {"tooltip": "Connect the decoded images, so that the report is written after the decode."}
        return {"required": {"vae": ("VAE",)}, "optional": {"after": ("*", after)}}

    @classmethod
    def IS_CHANGED(cls, **inputs: Any) -> float:  # noqa: N802
        """NaN equals nothing, so a report never comes from ComfyUI's cache."""
        return math.nan

    def report(self, vae: Any, after: Any = None) -> dict[str, Any]:
        if hasattr(vae, "surestep"):
            text = vae.surestep.report()
        else:
            reason = _why_passed_through(vae) or "it did not come from the Surestep VAE node"
            text = f"The VAE runs ComfyUI's own code, because {reason}"
        _log.info("surestep: %s", text)
        return {"ui": {"text": [text]}, "result": (text,)}


def _why_passed_through(vae: Any) -> str | None:
    if os.environ.get("SURESTEP_DISABLE", "") not in ("", "0"):
        return "SURESTEP_DISABLE is set"
    if reason := why_unsupported():  # The rest of the pack may then fail to import.
        return reason
    from .fast_vae import why_unfit

    return why_unfit(vae)
