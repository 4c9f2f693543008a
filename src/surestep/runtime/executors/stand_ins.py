"""While a compiled block runs, put what torch.compile can follow in the place of what it cannot."""

from collections.abc import Callable, Iterator
from typing import Any, NamedTuple, TypeVar

from torch import Tensor, nn

from surestep.ops import Quantized
from surestep.runtime.guards.prequantized import compute_dtype_of, quantizer_of
from surestep.utils.interrupts import run_to_completion
from surestep.weights.quantize import is_quantized
from surestep.weights.source import WeightSource
from surestep.weights.traced import TracedWeight

Result = TypeVar("Result")


class _Swap(NamedTuple):
    table: dict[str, Any]
    name: str
    # None stands for no entry.
    own: Any
    stand_in: Any


class _GgufBytes:
    """What a GGUF layer reads of its weight. With the real one, compiled outputs would take on its class."""

    is_cuda = False  # So that the layer dequantizes by PyTorch's operations, which the compiler fuses.

    def __init__(self, weight: Any) -> None:
        self._values, self.quant_type = weight.as_tensor(), weight.quant_type
        self.dtype, self.device = self._values.dtype, self._values.device

    def as_tensor(self) -> Tensor:
        return self._values


def run_with_stand_ins(block: nn.Module, source: WeightSource, work: Callable[[], Result]) -> Result:
    swaps = [swap for layer in block.modules() for swap in _swaps_for(layer, source)]

    def undo() -> None:
        for table, name, own, stand_in in swaps:
            if table.get(name) is stand_in:
                _put(table, name, own)

    # With `finally`, an interrupt could come just before the undoing.
    try:
        for table, name, _, stand_in in swaps:
            _put(table, name, stand_in)
        result = work()
        undo()
    except BaseException:
        run_to_completion(undo)
        raise
    return result


def _put(table: dict[str, Any], name: str, value: Any) -> None:
    if value is None:
        del table[name]
    else:
        table[name] = value


def _swaps_for(layer: nn.Module, source: WeightSource) -> Iterator[_Swap]:
    if is_quantized(layer) and isinstance(weight := source.get(layer, "weight"), Quantized):
        stand_in = TracedWeight(weight.values, weight.scales, weight.dtype)
        yield _Swap(layer._parameters, "weight", layer._parameters["weight"], stand_in)
    elif (quantizer := quantizer_of(layer)) == "GGUF" and hasattr(layer.weight, "quant_type"):
        yield _Swap(vars(layer), "weight", None, _GgufBytes(layer.weight))
    elif quantizer and (dtype := compute_dtype_of(layer)):
        # The hook would break the graph at each layer, so its casts come before the block.
        yield _Swap(vars(layer), "forward", layer.forward, None)
        for name, own in layer._parameters.items():
            if own is not None:
                cast: Any = source.get(layer, name)
                yield _Swap(layer._parameters, name, own, nn.Parameter(cast.to(dtype), requires_grad=False))
