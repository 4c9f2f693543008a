"""What the ways of running a model have in common."""

from abc import ABC, abstractmethod
from collections.abc import Iterator
from typing import Any, Generic, NamedTuple, TypeVar

from torch import Tensor, nn

from surestep.runtime import dispatch, patching, quantizing
from surestep.runtime.dispatch import Invocation
from surestep.runtime.guards.scan import Scan
from surestep.runtime.options import Options
from surestep.runtime.stats import Stats
from surestep.utils import arguments

S = TypeVar("S", bound=Scan)


class Outcome(NamedTuple):
    """An output and its largest magnitudes, both perhaps still being computed."""

    output: Any
    magnitudes: Tensor

    @classmethod
    def of(cls, output: Any, scale: float = 1.0) -> "Outcome":
        if scale != 1:
            output = arguments.map_tensors(lambda tensor: tensor * scale, output)
        return cls(output, arguments.largest_magnitudes(output))


class Attempt(NamedTuple):
    """How the engine wants a call made. `upcasts` and `slice_elements` are as `Call` has them."""

    # The input that gives the call its device and dtype.
    sample: Tensor
    upcasts: bool = False
    slice_elements: int = 0


class Executor(ABC, Generic[S]):
    """Is handed its model each time: holding it would keep it alive until the garbage collector runs."""

    def __init__(self, options: Options, stats: Stats) -> None:
        self._options, self._stats = options, stats
        self._prepared: S | None = None
        self._unprepared: S | None = None

    def scan(self, model: nn.Module) -> S:
        """The model as it is now. This changes nothing."""
        for known in (self._prepared, self._unprepared):
            if known is not None and known.snapshot.holds(model, every_weight=False):
                return known
        scan = self._new_scan(model)
        scan.snapshot = scan.take_snapshot(model)
        self._unprepared = scan
        return scan

    def has_changed(self, scan: S) -> bool:
        """Whether the model is no longer what the latest call found."""
        old = self._prepared
        return old is not None and old is not scan and not old.snapshot.equals(scan.snapshot)

    def prepare(self, model: nn.Module, every_weight: bool = False) -> S:
        """Patch the blocks and lay out the weights, unless nothing has changed since that was done."""
        old = self._prepared
        if old is not None and old.snapshot.holds(model, every_weight):
            return old
        scan = self._new_scan(model)
        for module in scan.unpatched:
            patching.uninstall(module)
        for module in scan.patched:
            dispatch.patch(module)
        self._prepare_weights(model, scan)
        scan.snapshot = scan.take_snapshot(model)
        if old is None or self.has_changed(scan):
            self.reset()
            self._stats.forget_model()
        self._prepared, self._unprepared = (
            scan,
            None,
        )  # Last, so that no interrupt leaves it beside old graphs.
        return scan

    def replay_early(self, model: nn.Module, call: Invocation) -> Invocation:
        """Give the GPU its work before any check. Only `run` can tell whether the outcome holds."""
        return call

    @abstractmethod
    def run(self, model: nn.Module, call: Invocation, attempt: Attempt) -> Outcome: ...

    @abstractmethod
    def reset(self) -> None:
        """Drop all that holds for only one state of the model."""

    @abstractmethod
    def notes(self, model: nn.Module, scan: S) -> Iterator[str]:
        """For the report's last column."""

    @abstractmethod
    def _new_scan(self, model: nn.Module) -> S: ...

    def _prepare_weights(self, model: nn.Module, scan: S) -> None:
        if self._options.quantize:
            quantizing.settle(model, self._options)
