"""The VAE that the node returns, and the choice in each call between surestep and ComfyUI's own code."""

from functools import partial
from typing import Any

import comfy.model_management
import comfy.sd
import torch

from surestep import NonFiniteError

from .call_log import CallLog, reason_for
from .comparison import distance_from_core, require_close
from .families import UnsupportedError, family_of
from .loading import unload
from .patches import fingerprint, why_patched
from .runner import Runner

_Interrupt = comfy.model_management.InterruptProcessingException


class FastVAE(comfy.sd.VAE):
    """It keeps the input's model and patcher, so other nodes can still read, save and patch those."""

    def __init__(self, vae: Any) -> None:
        self.__dict__.update(vars(vae))
        self.surestep = Dispatcher()

    def encode(self, *args: Any, **kwargs: Any) -> Any:
        return self.surestep.call(self, "encode", args, kwargs)

    def decode(self, *args: Any, **kwargs: Any) -> Any:
        return self.surestep.call(self, "decode", args, kwargs)

    def encode_tiled(self, *args: Any, **kwargs: Any) -> Any:
        return self.surestep.call(self, "encode_tiled", args, kwargs)

    def decode_tiled(self, *args: Any, **kwargs: Any) -> Any:
        return self.surestep.call(self, "decode_tiled", args, kwargs)


class Dispatcher:
    """Is handed its VAE in each call, since other nodes make shallow copies with other models in them."""

    def __init__(self) -> None:
        self._fingerprint: Any = None
        self._runner: Runner | None = None
        # By "encode" and "decode", from their first use: how far ours was from ComfyUI's, or why it failed.
        self._distances: dict[str, float] = {}
        self._refusals: dict[str, str] = {}
        self._calls = CallLog()

    def __reduce__(self) -> tuple[Any, ...]:
        """A deep copy of the VAE starts afresh."""
        return Dispatcher, ()

    def call(self, vae: FastVAE, method: str, args: Any, kwargs: Any) -> Any:
        try:
            reason = _why_altered(vae) or self._prepare(vae, method.removesuffix("_tiled"))
            if reason is None and self._runner is not None:
                result = self._runner.run(vae, method, *args, **kwargs)
                self._calls.note(method, None)
                return result
        except (_Interrupt, NonFiniteError):
            raise
        except Exception as error:
            reason = reason_for(error)
        self._calls.note(method, reason)
        if self._runner is not None:
            unload(self._runner.patcher)
        return getattr(comfy.sd.VAE, method)(vae, *args, **kwargs)

    def report(self) -> str:
        lines = self._calls.lines()
        for half, distance in self._distances.items():
            lines.append(f"At first use, a small {half} differed from ComfyUI's by {distance:.1e}")
        if self._runner is not None:
            lines.append(self._runner.report())
        return "\n".join(lines) or "The VAE has not been used yet. Connect the decoded images to `after`."

    def _prepare(self, vae: FastVAE, half: str) -> str | None:
        """Returns why this half has to run ComfyUI's code."""
        if fingerprint(vae) != self._fingerprint:
            unload(vae.patcher)  # Another branch's patches are merged into the shared model while loaded.
            if (present := fingerprint(vae)) != self._fingerprint:
                if self._runner is not None:
                    unload(self._runner.patcher)
                self._fingerprint, self._runner, self._distances, self._refusals = present, None, {}, {}
        if half not in self._distances and half not in self._refusals:
            try:
                self._compare(vae, half)
            except (_Interrupt, torch.OutOfMemoryError):
                raise  # The next call tries again.
            except Exception as error:
                self._refusals[half] = reason_for(error)
        return self._refusals.get(half)

    def _compare(self, vae: FastVAE, half: str) -> None:
        self._runner = runner = self._runner or Runner(vae)
        distance = distance_from_core(vae, half, partial(runner.run, vae, half))
        self._distances[half] = require_close(distance, vae.vae_dtype)


def why_unfit(vae: Any) -> str | None:
    if type(vae) not in (comfy.sd.VAE, FastVAE):
        return _has_own_class(vae)
    if not isinstance(vae.first_stage_model, torch.nn.Module):
        return "it has no model"
    try:
        family_of(vae.first_stage_model)
    except UnsupportedError as error:
        return str(error)
    unload(vae.patcher)  # Or another branch's patches could pass for this one's.
    return why_patched(vae)


def _why_altered(vae: FastVAE) -> str | None:
    return why_patched(vae) if type(vae) is FastVAE else _has_own_class(vae)


def _has_own_class(vae: Any) -> str:
    return f"it is a {type(vae).__name__}, and not ComfyUI's own class of VAE"
