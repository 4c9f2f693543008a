"""What a user asked of one model, and the record of what happened."""

from dataclasses import dataclass, field
from typing import Literal

import torch

from surestep.errors import SurestepError


@dataclass(frozen=True)
class Options:
    # Names of modules within the model.
    ignored: tuple[str, ...] = ()
    graphs: bool | Literal["auto"] = "auto"
    strict: bool = False


@dataclass
class Ledger:
    """Modules go by their names within the model. The model's own is empty."""

    fast_calls: int = 0
    plain_calls: int = 0
    graphs_captured: int = 0
    # An ordered set of (name, reason).
    fallbacks: dict[tuple[str, str], None] = field(default_factory=dict)
    # Of the latest call: the blocks that ran their own forward, and the device.
    declined: set[str] = field(default_factory=set)
    device: torch.device | None = None
    # Whether these weights have overflowed half precision.
    overflows: bool = False

    def fall_back(self, name: str, reason: str, is_error: bool) -> None:
        if is_error:
            raise SurestepError(f"strict mode: {name or 'the model'} {reason}")
        self.fallbacks[name, reason] = None

    def forget_model(self) -> None:
        """What was noted of its blocks and weights need not hold once the model has changed."""
        self.declined, self.overflows = set(), False
        self.fallbacks = {(name, reason): None for name, reason in self.fallbacks if not name}
