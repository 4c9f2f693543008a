"""The nodes. They import diffusers only when they run, since that would slow ComfyUI's start by seconds."""

import logging
import math
from typing import Any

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
        from .fast_vae import accelerated

        return (accelerated(vae),)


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
        from .fast_vae import report_on

        text = report_on(vae)
        _log.info("surestep: %s", text)
        return {"ui": {"text": [text]}, "result": (text,)}
