"""What a rewrite is, and what it may know of the model call that it runs in."""

import re
import weakref
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from torch import Tensor, nn

from surestep.blocks.side_stream import Result, SideStream
from surestep.ops import FeatureMap, Format, Quantized
from surestep.ops.backend import HALVES
from surestep.utils.reasons import Code, Reason
from surestep.weights.source import Resident, WeightSource

ScaleKey = tuple[nn.Module, Any]
# A linear layer's weight may be an `ops.Quantized`.
Weights = tuple[Any, Tensor | None]
_TIDIED_AT = 32


class NotUnderstoodError(Exception):
    """Sends a block down diffusers' own forward. Raise it before calling any layer."""

    def __init__(self, reason: Reason | str) -> None:
        super().__init__(str(reason))
        self.reason = Reason(reason) if isinstance(reason, str) else reason


class Noise(tuple[int, ...]):
    """The shape of an example's random input."""


def _call_once(forward: Any, inputs: dict[str, Any]) -> Any:
    return forward(**inputs)


class Example(NamedTuple):
    """How to build and call a block like a given one, to compare its rewrite with its own forward."""

    settings: dict[str, Any]
    inputs: dict[str, Any]
    # Calls a forward on the inputs. A block that keeps a cache is called more than once.
    drive: Callable[[Any, dict[str, Any]], Any] = _call_once
    # The block is built on the meta device. This makes its tensors that are neither parameters nor buffers.
    complete: Callable[[Any], None] | None = None


class Rewrite(NamedTuple):
    """`forward` takes the `Call`, the block, and then the arguments of the block's own forward."""

    forward: Callable[..., Any]
    example: Callable[[Any], Example] | None = None
    applies: Callable[[Any], bool] = lambda block: True
    # Whether it hands images straight to the modules within it, and not through `layers`.
    calls_blocks: bool = False
    # Matches the names, within the block, of the layers to quantize. Modulation layers need no mention.
    quantizes: re.Pattern[str] | None = None
    # The block's groups of linear layers that read the same input. Each group's weights are packed together.
    packs: Callable[[Any], Iterable[Sequence[nn.Module]]] = lambda block: ()
    # Whether it also stands in for a subclass that inherits the forward.
    serves_subclasses: bool = False
    # False for a small layer that is rewritten only so that a graph can hold it. The report leaves it out.
    is_block: bool = True


@dataclass
class Call:
    """One call of a whole model."""

    # Layers that run code we do not know (a hook, a wrapper, a processor), each with the reason.
    opaque: Mapping[nn.Module, Reason]
    # Blocks whose rewrite failed its probe, each with the reason.
    failed_probe: Mapping[nn.Module, Reason] = field(default_factory=dict)
    # No unknown code runs in this call, so nothing changes between blocks behind our backs.
    trusted: bool = False
    scales: Mapping[ScaleKey, Tensor] = field(default_factory=dict)
    source: WeightSource = field(default_factory=Resident)
    fallbacks: dict[nn.Module, Reason] = field(default_factory=dict)
    side_stream: SideStream | None = None
    # After running out of memory: about how many elements a slice of a large tensor may have.
    slice_elements: int = 0
    # Attention layers whose processor the user has declared safe to capture. Calling one is no fallback.
    capturable: Collection[nn.Module] = ()
    # Weights that are stored in one of these formats are also multiplied in it. Others are dequantized first.
    matmul_formats: Collection[Format] = ()
    # Whether a cache of frames is never read again by the code that handed it to a block.
    owns_caches: bool = False
    # Whether half-precision weights are read in fp32, after an overflow.
    upcasts: bool = False
    # Whether other code may look at the images between blocks, which are then contiguous as it expects.
    is_watched: bool = False
    # Set by a rewrite that ran code which may wait for the GPU.
    why_no_graph: str | None = None
    _latest_input: Any = None
    _derived: dict[tuple[str, int], tuple[weakref.ref[Tensor], int, Any]] = field(default_factory=dict)

    def owns(self, layer: nn.Module, cls: type) -> bool:
        """Whether `layer` is a plain `cls`, whose work we may do ourselves instead of calling it."""
        if layer in self.opaque:
            if self.opaque[layer].code is not Code.PREQUANTIZED:
                self.fallbacks[layer] = self.opaque[layer]
            return False
        return type(layer) is cls

    def weights(self, layer: nn.Module, cls: type) -> Weights | None:
        """The weight and bias of `layer`, if it is a plain `cls` that has them."""
        if not self.owns(layer, cls):
            return None
        weight = self.parameter(layer, "weight")
        has_both = weight is not None and "bias" in layer._parameters
        return (weight, self.parameter(layer, "bias")) if has_both else None

    def parameter(self, layer: nn.Module, name: str) -> Any:
        """In the form that ops take, or `None`. Rewrites read weights in no other way."""
        value: Any = self.source.get(layer, name)
        if type(value) is Quantized:
            if self.input_format(layer):
                return value
            outputs, depth, *filter_size = layer._parameters[name].shape  # type: ignore[union-attr]
            value = value.dequantize().view(outputs, *filter_size, depth).movedim(-1, 1)
        return value.float() if self.upcasts and value is not None and value.dtype in HALVES else value

    def weight_and_bias(self, layer: nn.Module) -> tuple[Any, Any]:
        """Of a layer that is known to be plain."""
        return self.parameter(layer, "weight"), self.parameter(layer, "bias")

    def input_format(self, *layers: Any) -> Format | None:
        """The quantized format in which all of these linear layers take their input, if there is one."""
        if not self.matmul_formats:
            return None
        first, *others = (self._format_of(each) if type(each) is nn.Linear else None for each in layers)
        return first if all(other is first for other in others) else None

    def conv_format(self, layer: Any) -> Format | None:
        """As `input_format`, for a convolution."""
        return self._format_of(layer) if self.matmul_formats else None

    def _format_of(self, layer: Any) -> Format | None:
        """If it is plain and stored in one of `matmul_formats`, with channels that such matmuls take."""
        weight = None if layer in self.opaque else self.source.get(layer, "weight")
        if not isinstance(weight, Quantized) or (stored := weight.format) not in self.matmul_formats:
            return None
        return (
            None if any(side % stored.alignment for side in layer._parameters["weight"].shape[:2]) else stored
        )

    def require_plain(self, *layers: nn.Module) -> None:
        for layer in layers:
            if layer in self.opaque:
                raise NotUnderstoodError(self.opaque[layer].after(f"has a {type(layer).__name__} that"))

    def scale(self, key: ScaleKey, value: float) -> Tensor | float:
        """An adapter's strength: in a trusted call a tensor, so that a graph follows its changes."""
        return self.scales.get(key, value)

    def aside(self, work: Callable[[], Result], source: Tensor) -> Result:
        """Do `work`, which reads only weights and `source`. In a graph it runs beside the main branch."""
        return work() if self.side_stream is None else self.side_stream.run(work, source)

    def remember(self, name: str, source: Tensor, derived: Any) -> None:
        """Keep something derived from `source` for later blocks that are handed the same tensor."""
        if self.trusted and derived is not None and not source.is_inference():
            if len(self._derived) >= _TIDIED_AT:
                self._derived = {key: kept for key, kept in self._derived.items() if kept[0]() is not None}
            self._derived[name, id(source)] = (weakref.ref(source), source._version, derived)

    def recall(self, name: str, source: Tensor) -> Any:
        kept = self._derived.get((name, id(source)))
        return kept[2] if kept and kept[0]() is source and kept[1] == source._version else None

    @contextmanager
    def watched(self) -> Iterator[None]:
        """Around a call of other code from within a block."""
        was_watched, self.is_watched = self.is_watched, True
        try:
            yield
        finally:
            self.is_watched = was_watched

    def feature_map(self, x: Tensor) -> FeatureMap:
        """From diffusers' [samples, channels, height, width] to channels last."""
        values = x.permute(0, 2, 3, 1).contiguous()
        if self.is_watched:
            self._latest_input = weakref.ref(values), weakref.ref(x)
        return FeatureMap(values, self.recall("moments", x))

    def write_back(self, values: Tensor, changed: Tensor) -> None:
        """A hook may have written into a copy of `values`, which residuals and skips must show."""
        values.permute(0, 3, 1, 2).copy_(changed)
        if self._latest_input and self._latest_input[0]() is values:
            self._latest_input[1]().copy_(changed)

    def hand_on(self, image: FeatureMap) -> Tensor:
        """An image or a clip, back in diffusers' order of axes. That takes no copy unless it is watched."""
        values = image.values
        x = values.permute(0, 3, 1, 2) if values.dim() == 4 else values.permute(0, 4, 1, 2, 3)
        if self.is_watched:
            return x.contiguous()
        self.remember("moments", x, image.moments)
        return x


def refuse_extras(args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
    if args or kwargs:
        raise NotUnderstoodError(f"was given unknown arguments: {', '.join(kwargs) or 'positional'}")
