"""While a compiled block runs, put what torch.compile can follow in the place of what it cannot."""

from collections.abc import Callable, Iterator
from typing import Any, NamedTuple, TypeVar

from torch import nn

from surestep.ops import Quantized
from surestep.utils.interrupts import run_to_completion
from surestep.weights.quantize import is_quantized
from surestep.weights.source import WeightSource
from surestep.weights.traced import TracedWeight

Result = TypeVar("Result")


class _Swap(NamedTuple):
    table: dict[str, Any]
    name: str
    own: Any
    stand_in: Any


def run_with_stand_ins(block: nn.Module, source: WeightSource, work: Callable[[], Result]) -> Result:
    swaps = [swap for layer in block.modules() for swap in _swaps_for(layer, source)]

    def undo() -> None:
        for table, name, own, stand_in in swaps:
            if table.get(name) is stand_in:
                table[name] = own

    # With `finally`, an interrupt could come just before the undoing.
    try:
        for table, name, _, stand_in in swaps:
            table[name] = stand_in
        result = work()
        undo()
    except BaseException:
        run_to_completion(undo)
        raise
    return result


def _swaps_for(layer: nn.Module, source: WeightSource) -> Iterator[_Swap]:
    if is_quantized(layer) and isinstance(weight := source.get(layer, "weight"), Quantized):
        stand_in = TracedWeight(weight.values, weight.scales, weight.dtype)
        yield _Swap(layer._parameters, "weight", layer._parameters["weight"], stand_in)
