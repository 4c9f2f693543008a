"""Write adapters into weights, all or nothing. A weight is made anew from its original, so nothing drifts."""

import warnings
from collections.abc import Iterable, Mapping
from typing import Any

import torch
from torch import Tensor, nn

from surestep.errors import SurestepError
from surestep.lora.state import Adapted, Slot, store
from surestep.utils.interrupts import uninterrupted
from surestep.weights.host import HostWeight

_BITS = {torch.float16: torch.int16, torch.bfloat16: torch.int16, torch.float32: torch.int32}
# While a switch is under way, the states to go back to. Emptying it is what completes the switch.
_undo: dict[Slot, Adapted] = {}


def require_mergeable(slots: Iterable[Slot], modules: Iterable[Any]) -> None:
    """Where a model reads a copy of a weight, merging would change nothing."""
    layers = set()
    for slot in slots:
        layers.add(slot.layer)
        if (tensor := slot.tensor).is_meta:
            raise SurestepError(
                "LoRAs cannot be merged under sequential CPU offload; use enable_model_cpu_offload()"
            )
        is_plain = type(tensor) in (Tensor, nn.Parameter) or isinstance(tensor, HostWeight)
        if not is_plain or tensor.dtype not in _BITS:
            raise SurestepError(
                "LoRAs can be merged only into plain fp16, bf16 or fp32 weights, not into a "
                f"{type(tensor).__name__} of {tensor.dtype}; use load_lora_weights"
            )
    for module in modules:
        attributes = vars(module)
        # The older `Attention` keeps its flag after unfusing, so only its processor tells.
        is_fused = "processor" in attributes and (
            type(attributes["processor"]).__name__.startswith("Fused")
            or (attributes.get("fused_projections") and hasattr(module, "unfuse_projections"))
        )
        if is_fused and not layers.isdisjoint(module.modules()):
            raise SurestepError(
                "LoRAs cannot be merged into fused projections: call unfuse_qkv_projections()"
            )
        hooks = getattr(attributes.get("_diffusers_hook"), "hooks", ())
        if "group_offloading" in hooks and not layers.isdisjoint(module.modules()):
            raise SurestepError(
                "LoRAs cannot be merged under group offloading; use enable_model_cpu_offload()"
            )


def switch(before: Mapping[Slot, Adapted], after: Mapping[Slot, Adapted], rewrite: list[Slot]) -> None:
    """Store the states `after`, and make the weights in `rewrite` anew. If that fails, go back."""
    with torch.inference_mode():
        # All copies first: an OOM then finds every weight as it was.
        originals = _originals({slot: before[slot] for slot in rewrite})
    old, new = dict(before), dict(after)
    for slot, original in originals.items():
        old[slot], new[slot] = old[slot].with_weight(original, None), new[slot].with_weight(original, None)
    with uninterrupted():
        try:
            _undo.update(old)
            _write(new)
            _undo.clear()
        except BaseException:
            roll_back()
            raise


def roll_back() -> None:
    """Undo a switch that did not complete. If this fails too, the next call takes it up again."""
    if not _undo:
        return
    with uninterrupted():
        try:
            _write(_undo)
        except BaseException:
            # Merging needs memory, and copying the originals back does not.
            _undo.update({slot: it._replace(scales={}) for slot, it in _undo.items() if _is_stale(it)})
            _write(_undo)
            _undo.clear()
            raise
        _undo.clear()


def _is_stale(state: Adapted) -> bool:
    """Whether the weight has yet to be made from this state."""
    return state.original is not None and state.checksum is None


def _write(states: Mapping[Slot, Adapted]) -> None:
    """In place, so that graphs and views of the weights stay valid."""
    with torch.inference_mode():
        for slot, state in states.items():
            if _is_stale(state):
                weight = slot.tensor
                if state.scales:
                    weight.copy_(state.merged(weight.device))
                    state = state.with_weight(state.original, _checksum(weight))
                else:
                    weight.copy_(state.original)
                    state = state.with_weight(None, None)
            store(slot, state)


def _originals(states: Mapping[Slot, Adapted]) -> dict[Slot, Tensor]:
    kept = _kept_originals({slot: state for slot, state in states.items() if state.scales})
    return {
        slot: kept[slot]
        if slot in kept
        else slot.tensor.detach().to(state.storage_device(slot.tensor), copy=True)
        for slot, state in states.items()
    }


def _kept_originals(states: Mapping[Slot, Adapted]) -> dict[Slot, Tensor]:
    """Those that still hold. Otherwise a switch would bring back a checkpoint that has been replaced."""
    if not states:
        return {}
    weights = [slot.tensor for slot in states]
    sums = [state.checksum for state in states.values()] + [_checksum(weight) for weight in weights]
    # Gathered on one device, so that the host waits for the GPU only once.
    device = weights[0].device
    then, now = torch.stack([it if it.device == device else it.to(device) for it in sums]).chunk(2)
    kept = {}
    for (slot, state), weight, is_same in zip(states.items(), weights, (then == now).tolist(), strict=True):
        if is_same and weight.dtype == state.original.dtype:
            kept[slot] = state.original
            continue
        ours = state.merged(state.checksum.device).to(state.original.dtype).to(weight.device)
        for dtype in (weight.dtype, *_BITS):
            if weight.equal(ours.to(dtype).to(weight.dtype)):  # It was only cast.
                kept[slot] = state.original.to(dtype).to(weight.dtype)
                break
    if replaced := len(states) - len(kept):
        warnings.warn(
            f"surestep: {replaced} weights changed while LoRAs were merged into them. They count as the new "
            "originals, so deactivate the LoRAs before a change that builds on the old values",
            stacklevel=6,
        )
    return kept


def _checksum(weight: Tensor) -> Tensor:
    """Of the bits, whatever their layout. A write through `.data` leaves no other trace."""
    return weight.detach().view(_BITS[weight.dtype]).sum(dtype=torch.int32)
