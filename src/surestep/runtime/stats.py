"""The record of what has happened to one model's calls."""

from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any

import torch

from surestep.errors import SurestepError
from surestep.ops import Format
from surestep.runtime.dispatch import Invocation
from surestep.utils.call_shapes import outline
from surestep.utils.reasons import Reason

_MOST_CALLS = 8


@dataclass
class Stats:
    """Modules go by their names within the model. The model's own is empty."""

    fast_calls: int = 0
    plain_calls: int = 0
    graphs_captured: int = 0
    # Those that drew on the step cache.
    cached_calls: int = 0
    # An ordered set of (name, reason).
    fallbacks: dict[tuple[str, str], None] = field(default_factory=dict)
    # Of the latest call: the blocks that ran their own forward, whether any was fast, whether it took
    # diffusers' code throughout, and the device.
    declined: set[str] = field(default_factory=set)
    was_fast: bool = True
    ran_plain: bool = False
    device: torch.device | None = None
    # Whether these weights have overflowed half precision.
    overflows: bool = False
    # The 8-bit formats in which the latest call's matmuls ran.
    matmul_formats: tuple[Format, ...] = ()
    # What has come of `attention="8bit"`: its format, or why no call has used it.
    attention: Format | str | None = None
    # Weakly, by name: what other code had put in place of the model's methods when a call last reached us.
    entry_points: dict[str, Any] = field(default_factory=dict)
    # The outline of one call at each of the latest sizes.
    calls: dict[torch.Size, Any] = field(default_factory=dict)

    def note_call(self, sample: torch.Tensor, call: Invocation) -> None:
        self.ran_plain = False
        if self.was_fast:
            self.fast_calls += 1
        else:
            self.plain_calls += 1
        if call.forward is None and sample.shape not in self.calls:
            with suppress(TypeError):
                place = {"device": sample.device.type, "dtype": str(sample.dtype)}
                self.calls[sample.shape] = place | {"arguments": outline((call.args, call.kwargs))}
            if len(self.calls) > _MOST_CALLS:
                del self.calls[next(iter(self.calls))]

    def note_plain_call(self) -> None:
        self.plain_calls += 1
        self.ran_plain = True

    def fall_back(self, name: str, reason: Reason, is_strict: bool = False) -> None:
        if is_strict and not reason.is_expected:
            raise SurestepError(f"strict mode: {name or 'the model'} {reason}")
        self.fallbacks[name, reason.text] = None

    def forget_model(self) -> None:
        """What was noted of its blocks and weights need not hold once the model has changed."""
        self.declined, self.overflows = set(), False
        self.fallbacks = {(name, reason): None for name, reason in self.fallbacks if not name}
