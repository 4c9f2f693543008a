"""Check that the tensors which a file has for a layer belong together, and make a delta of them."""

from collections.abc import Mapping
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from surestep.errors import SurestepError, one_line
from surestep.lora.deltas import Delta, Hadamard, Kronecker, LowRank, Replacement
from surestep.lora.keys import UNKNOWN, keys_by_layer, unknown_key


@dataclass(frozen=True)
class Entry:
    """What a file holds for one of its layers. Its deltas are not scaled yet."""

    name: str
    # By role.
    keys: dict[str, str]
    weight: Delta | None = None
    bias: Delta | None = None
    alpha: float | None = None
    # What alpha is divided by. A LoKr with two full factors has none, and ignores its alpha.
    rank: int | None = None

    @property
    def rows(self) -> int:
        delta = self.weight or self.bias
        return delta.shape[0] if delta else 0

    @property
    def has_factors(self) -> bool:
        return isinstance(self.weight, LowRank | Kronecker | Hadamard)


def read_entries(tensors: Mapping[str, Tensor]) -> list[Entry]:
    entries = []
    for name, keys in keys_by_layer(tensors).items():
        try:
            entries.append(_entry(name, keys, {role: tensors[key] for role, key in keys.items()}))
        except (KeyError, IndexError, RuntimeError, ValueError) as error:
            shapes = ", ".join(f"{key} {list(torch.as_tensor(tensors[key]).shape)}" for key in keys.values())
            cause = f"it has no {error.args[0]}" if isinstance(error, KeyError) else one_line(error)
            raise SurestepError(f"the tensors of {name} do not fit together ({cause}): {shapes}") from error
    changed = {entry.name for entry in entries if entry.rows}
    lacks_alpha = any(entry.has_factors and entry.alpha is None for entry in entries)
    for entry in entries:
        if UNKNOWN in entry.keys and _starts_with_any(entry.name, changed):
            raise unknown_key(entry.name)
        if entry.alpha is not None and not entry.rows and lacks_alpha:
            raise SurestepError(f"the alpha of {entry.name} belongs to none of its factors")
    return entries


def _starts_with_any(key: str, names: set[str]) -> bool:
    return any(key[:place] in names for place, letter in enumerate(key) if letter == ".")


def _entry(name: str, keys: dict[str, str], unread: dict[str, Tensor]) -> Entry:
    """Takes each tensor out of `unread` as it uses it, so that none is overlooked."""
    if UNKNOWN in keys:
        return Entry(name, keys)
    alpha = float(unread.pop("alpha")) if "alpha" in unread else None
    weight, rank = _weight_delta(unread)
    if weight and (role := next((role for role in ("magnitude", "dora_scale") if role in unread), None)):
        weight = replace(weight, magnitude=_magnitude(unread.pop(role), role, weight.shape[0]))
    bias_role = "bias" if "bias" in unread else "diff_b"
    bias = _dense(Delta, unread.pop(bias_role)) if bias_role in unread else None
    if unread:
        raise ValueError(f"{keys[min(unread)]} has no use among them")
    if weight and bias and bias.shape != weight.shape[:1]:
        raise ValueError(f"the bias has shape {list(bias.shape)}, but there are {weight.shape[0]} outputs")
    return Entry(name, keys, weight, bias, alpha, rank)


def _weight_delta(unread: dict[str, Tensor]) -> tuple[Delta | None, int | None]:
    if "down" in unread or "up" in unread:
        if not {"down", "up"} <= unread.keys():
            raise ValueError("it has only one factor")
        up, down = unread.pop("up"), unread.pop("down")
        if "mid" in unread:
            down = _with_core(unread.pop("mid"), down)
        return LowRank(_factors(up, down), (len(up), *down.shape[1:])), len(down)
    if any(role.startswith("hada_") for role in unread):
        (up, down), (other_up, other_down) = (_lycoris_factors(unread, "hada", side) for side in "12")
        if len(up) != len(other_up) or down.shape[1:] != other_down.shape[1:]:
            raise ValueError("its two LoHa factor pairs give different shapes")
        tensors = _factors(up, down) + _factors(other_up, other_down)
        return Hadamard(tensors, (len(up), *down.shape[1:])), len(down)
    if any(role.startswith("lokr_") for role in unread):
        (left, left_rank), (right, right_rank) = (_kronecker_factor(unread, side) for side in "12")
        left, rows = left.flatten(1), len(left) * len(right)
        shape = (rows, left.shape[1] * right.shape[1], *right.shape[2:])
        return Kronecker((torch.arange(rows), left, right.flatten(1)), shape), right_rank or left_rank
    if "diff" in unread:
        return _dense(Delta, unread.pop("diff")), None
    if "norm" in unread:
        return _dense(Replacement, unread.pop("norm")), None
    return None, None


def _dense(cls: type[Delta], tensor: Tensor) -> Delta:
    return cls((tensor.reshape(tensor.shape[0], -1),), tuple(tensor.shape))


def _factors(up: Tensor, down: Tensor) -> tuple[Tensor, Tensor]:
    """As matrices: files disagree with models on which projections are 1×1 convolutions."""
    up, down = up.flatten(1), down.flatten(1)
    if up.shape[1] != len(down) or not len(down):
        raise ValueError(f"its factors have the ranks {up.shape[1]} and {len(down)}")
    return up, down


def _with_core(core: Tensor, down: Tensor) -> Tensor:
    """A Tucker decomposition keeps a convolution's kernel in a third tensor, between the factors."""
    return torch.einsum("ij...,jk->ik...", core.float(), down.flatten(1).float())


def _lycoris_factors(unread: dict[str, Tensor], prefix: str, side: str) -> tuple[Tensor, Tensor]:
    up, down = unread.pop(f"{prefix}_w{side}_a"), unread.pop(f"{prefix}_w{side}_b")
    core = unread.pop(f"{prefix}_t{side}", None)
    return (up, down) if core is None else (up.T, _with_core(core, down))


def _kronecker_factor(unread: dict[str, Tensor], side: str) -> tuple[Tensor, int | None]:
    if f"lokr_w{side}_a" not in unread:
        return unread.pop(f"lokr_w{side}"), None
    up, down = _lycoris_factors(unread, "lokr", side)
    return torch.tensordot(up.float(), down.float(), dims=1), len(down)


def _magnitude(tensor: Tensor, role: str, rows: int) -> Tensor:
    """PEFT's is always for the outputs. LyCORIS's shape says which axis it is for."""
    if role == "dora_scale" and tensor.dim() > 1 and len(tensor) == 1:
        return tensor.reshape(1, -1, 1)
    return tensor.reshape(rows, 1, 1)
