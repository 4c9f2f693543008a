"""Share a budget of VRAM among a pipeline's parts, leaving each call the room that its activations need."""

import math
import threading
import weakref
from collections import deque
from collections.abc import Iterator
from contextlib import contextmanager
from itertools import groupby
from typing import Protocol

from surestep.weights.streaming.gpu import Gpu

# Sizes within about 4% of each other count as one.
_STEPS_PER_DOUBLING = 16
# The allocator does not reserve the same for each call. As a share of what was measured, and of the budget.
_MARGIN, _SLACK = 0.1, 0.01
_REMEMBERED_CALLS = 8


class Part(Protocol):
    is_denoiser: bool

    @property
    def is_running(self) -> bool: ...

    @property
    def total(self) -> int:
        """The bytes of all its weights."""

    @property
    def least(self) -> int:
        """What it needs in order to run."""

    @property
    def held(self) -> int: ...

    def shrink(self, room: int, is_active: bool) -> None: ...

    def grow(self, room: int) -> None: ...


class Activations:
    """The VRAM that one part's calls have needed besides its weights, by method and size."""

    def __init__(self) -> None:
        self.measured: dict[tuple[str, int], int] = {}
        self.latest = ("", 0)

    def expect(self, method: str, elements: int) -> None:
        self.latest = method, round(math.log2(max(elements, 1)) * _STEPS_PER_DOUBLING)

    def note(self, nbytes: int) -> None:
        self.measured[self.latest] = max(nbytes, self.measured.get(self.latest, 0))

    def bound(self) -> float:
        """For the latest size. Nothing grows faster than attention, with the square of the size."""
        if self.latest in self.measured:
            return self.measured[self.latest]
        method, size = self.latest
        bounds = (
            nbytes * 4 ** (max(size - known, 0) / _STEPS_PER_DOUBLING)
            for (own, known), nbytes in self.measured.items()
            if own == method
        )
        return min(bounds, default=math.inf)


class Planner:
    def __init__(self, gpu: Gpu, budget: int | None) -> None:
        self.gpu, self.budget, self.lock = gpu, budget, threading.RLock()
        # The least recently used comes first.
        self.activations: weakref.WeakKeyDictionary[Part, Activations] = weakref.WeakKeyDictionary()
        self._calls: deque[weakref.ref[Part]] = deque(maxlen=_REMEMBERED_CALLS)
        # What the present plan was made for: the parts that run, and the room left to their activations.
        self._plan: tuple[frozenset[int], int] | None = None
        self.limit = self.current_limit()
        # Besides these parts' weights, when the plan was made.
        self._allocated_then = self._reserved_then = 0
        # By how much calls have raised the reserved memory since, and what it was before the present one.
        self._growth = self._reserved = 0

    def add(self, part: Part) -> None:
        self.activations[part] = Activations()

    def current_limit(self) -> int:
        return min(self.gpu.capacity(), self.budget or 2**62)

    def forget_plan(self) -> None:
        self._plan = None

    @contextmanager
    def call(self, part: Part, size: tuple[str, int]) -> Iterator[None]:
        own = self.activations[part] = self.activations.pop(part)
        own.expect(*size)
        active = self._taking_turns_with(part)
        needed = max(self._needs(each) for each in active)
        is_new = own.latest not in own.measured
        has_grown = self.gpu.allocated() - self._held() > self._allocated_then + _SLACK * self.limit / 2
        if is_new or has_grown or not self._serves(active, needed):
            self._make_plan(active, needed)
        self._reserved = self.gpu.reserved() - self._held()
        yield
        reserved = self.gpu.reserved() - self._held()
        # Neither alone: other code may empty the allocator's cache between calls, or fill it.
        self._growth = max(
            min(self._growth + max(reserved - self._reserved, 0), reserved - self._reserved_then), 0
        )
        own.note(self._growth)

    def make_room(self, part: Part) -> bool:
        """The call that ran out of memory gets all that weights can do without."""
        before = self._held()
        if self._plan is not None:
            self.activations[part].note(self._plan[1])
        self._make_plan([part], self.limit, including=part)
        self._reserved = self.gpu.reserved() - self._held()
        return self._held() < before

    def _taking_turns_with(self, part: Part) -> list[Part]:
        """A ControlNet alternates with its denoiser. Wan's second expert only follows the first."""
        if not part.is_denoiser:
            if not any(each.is_running for each in self.activations):  # Unlike a preview within a step.
                self._calls.clear()
            return [part]
        self._calls.append(weakref.ref(part))
        turns = [each for each, _ in groupby(call() for call in self._calls) if each is not None]
        return list(dict.fromkeys(turns)) if len(turns) > len(set(turns)) else [part]

    def _needs(self, part: Part) -> int:
        bound = self.activations[part].bound()
        if bound == math.inf and sum(each.total for each in self.activations) <= self.limit / 2:
            return 0  # Evicting would gain too little.
        return int(min(bound * (1 + _MARGIN), self.limit))

    def _serves(self, active: list[Part], needed: int) -> bool:
        if self._plan is None or self._plan[0] != frozenset(map(id, active)):
            return False
        return abs(needed - self._plan[1]) <= _SLACK * self.limit / 2

    def _held(self) -> int:
        return sum(part.held for part in self.activations)

    def _make_plan(self, active: list[Part], needed: int, including: Part | None = None) -> None:
        self._plan = None
        self.gpu.empty_cache()
        self.limit = self.current_limit()
        parts = [part for part in self.activations if not part.is_running or part is including]
        others = max(self.gpu.reserved() - sum(part.held for part in parts), 0)
        active = [part for part in active if part in parts]
        rooms = share(int(self.limit * (1 - _SLACK)) - others - needed, active, parts)
        for part in parts:
            part.shrink(rooms[part], part in active)
        self.gpu.empty_cache()
        for part in active:
            part.grow(rooms[part])
        held, self._growth = self._held(), 0
        self._allocated_then, self._reserved_then = self.gpu.allocated() - held, self.gpu.reserved() - held
        self._plan = frozenset(map(id, active)), needed


def share(room: int, active: list[Part], parts: list[Part]) -> dict[Part, int]:
    """Denoisers come first, since every step reads them. A part that runs once takes only what is free."""
    rooms = {part: part.least if part in active else 0 for part in parts}
    room -= sum(rooms.values())

    def give(wishes: dict[Part, int]) -> None:
        nonlocal room
        wished = sum(wishes.values())
        granted = max(min(room, wished), 0)
        for part, wish in wishes.items():
            rooms[part] += wish * granted // max(wished, 1)
        room -= granted

    give({part: part.total - part.least for part in active if part.is_denoiser})
    latest_first = parts[::-1]
    for part in sorted(latest_first, key=lambda part: not part.is_denoiser):
        if part not in active:
            give({part: part.held})
        elif not part.is_denoiser:
            give({part: part.total - part.least})
    return rooms
