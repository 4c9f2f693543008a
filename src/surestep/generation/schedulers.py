"""Choose a scheduler by name. One that does not suit the model would make noise, so it is refused."""

import inspect
from collections.abc import Mapping
from typing import Any

import diffusers
from diffusers.schedulers.scheduling_utils import KarrasDiffusionSchedulers

from surestep.generation.messages import Field, RequestError, shorten

_DPM, _KARRAS = "DPMSolverMultistepScheduler", {"use_karras_sigmas": True}
_DPM_2M = {"algorithm_type": "dpmsolver++", "solver_order": 2, "use_karras_sigmas": False}
_DPM_SDE = _DPM_2M | {"algorithm_type": "sde-dpmsolver++"}
_DIFFUSION: dict[str, tuple[str, dict[str, Any]]] = {
    "ddim": ("DDIMScheduler", {}),
    "euler": ("EulerDiscreteScheduler", {}),
    "euler-a": ("EulerAncestralDiscreteScheduler", {}),
    "heun": ("HeunDiscreteScheduler", {}),
    "dpmpp-2m": (_DPM, _DPM_2M),
    "dpmpp-2m-karras": (_DPM, _DPM_2M | _KARRAS),
    "dpmpp-2m-sde": (_DPM, _DPM_SDE),
    "dpmpp-2m-sde-karras": (_DPM, _DPM_SDE | _KARRAS),
    "unipc": ("UniPCMultistepScheduler", {}),
    "lcm": ("LCMScheduler", {}),
    "tcd": ("TCDScheduler", {}),
}
_DIFFUSION_CLASSES = {it.name for it in KarrasDiffusionSchedulers if "EDM" not in it.name} | {
    name for name, _ in _DIFFUSION.values()
}
_FLOW_SIGMAS = {"use_flow_sigmas": True, "prediction_type": "flow_prediction"}
_FLOW: dict[str, tuple[str, dict[str, Any]]] = {
    "euler": ("FlowMatchEulerDiscreteScheduler", {}),
    "dpmpp-2m": (_DPM, _DPM_2M | _FLOW_SIGMAS),
    "unipc": ("UniPCMultistepScheduler", _FLOW_SIGMAS),
}
# Only Euler follows these.
_EULER_SETTINGS = ("use_dynamic_shifting", "shift_terminal", "invert_sigmas")


def choose(
    config: Mapping[str, Any], name: str | None, flow_shift: float | None
) -> tuple[Any, dict[str, Any]]:
    """From the config of the model's own scheduler: the class to use, and the changes to that config."""
    own = str(config.get("_class_name"))
    is_flow = own.startswith("FlowMatch") or bool(config.get("use_flow_sigmas"))
    class_name, changes = (own, {}) if name is None else _look_up(name, own, _choices(config, own, is_flow))
    if flow_shift is not None and (not is_flow or config.get("use_dynamic_shifting")):
        reason = "shifts by the image's size" if is_flow else "is not a flow-matching model"
        raise RequestError(f"this model {reason}, so it takes no ", Field("flow_shift"))
    cls = getattr(diffusers, class_name)
    if is_flow:
        shift = flow_shift or config.get(_shift_key(own), 1.0)
        changes = changes | {_shift_key(class_name): shift}
    elif class_name != own and "clip_sample" in inspect.signature(cls.__init__).parameters:
        changes = changes | {"clip_sample": False}  # Latents do not lie between -1 and 1.
    return cls, changes


def _choices(config: Mapping[str, Any], own: str, is_flow: bool) -> dict[str, tuple[str, dict[str, Any]]]:
    if is_flow:
        choices = {"euler": _FLOW["euler"]} if any(map(config.get, _EULER_SETTINGS)) else _FLOW
    elif own.startswith("CogVideoX"):
        choices = {"ddim": ("CogVideoXDDIMScheduler", {}), "dpm": ("CogVideoXDPMScheduler", {})}
    elif own in _DIFFUSION_CLASSES and config.get("timestep_type") != "continuous":
        choices = _DIFFUSION | {name: (name, {}) for name in sorted(_DIFFUSION_CLASSES)}
    else:
        choices = {}
    return {name: choice for name, choice in choices.items() if hasattr(diffusers, choice[0])}


def _look_up(
    name: str, own: str, choices: dict[str, tuple[str, dict[str, Any]]]
) -> tuple[str, dict[str, Any]]:
    if name == own:
        return own, {}
    # Other tools write "DPM++ 2M Karras" and "euler_a".
    short = "-".join(name.lower().replace("++", "pp").replace("_", " ").split())
    by_class = (choice for choice in choices.values() if choice[0] == name)
    if found := choices.get(name) or choices.get(short) or next(by_class, None):
        return found
    names = ", ".join(it for it in choices if it.islower()) or f"only {own}"
    raise RequestError(Field("scheduler"), f" cannot be {shorten(name)}: this model takes {names}")


def _shift_key(class_name: str) -> str:
    return "shift" if class_name.startswith("FlowMatch") else "flow_shift"
