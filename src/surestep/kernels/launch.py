"""Launch Triton kernels at little cost to the host, without ever compiling for a new size."""

import inspect
from collections.abc import Callable
from functools import cache
from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl
from triton.runtime.jit import JITFunction

try:
    from triton.language.extra.cuda import gdc_launch_dependents, gdc_wait
except ImportError:  # Older Triton: `Card.overlaps_launches` is false, but the names must resolve.
    gdc_launch_dependents = gdc_wait = None


class Card(NamedTuple):
    """What the launchers need to know about a device."""

    processors: int
    is_hopper: bool
    overlaps_launches: bool


@cache
def card(device: torch.device) -> Card:
    if device.type != "cuda":  # Triton's interpreter
        return Card(processors=2, is_hopper=False, overlaps_launches=False)
    properties = torch.cuda.get_device_properties(device)
    is_hopper = properties.major == 9
    return Card(properties.multi_processor_count, is_hopper, is_hopper and gdc_wait is not None)


def ceil_div(count: int, block: int) -> int:
    return (count + block - 1) // block


def next_power_of_two(count: int) -> int:
    return 1 << (count - 1).bit_length()


@triton.jit
def await_inputs(OVERLAP: tl.constexpr) -> None:
    """Every kernel starts here: it may have been launched before the one it follows has ended."""
    if OVERLAP:
        gdc_wait()
        gdc_launch_dependents()


class Kernel:
    """A Triton kernel whose parameters are: buffers, sizes, then constants and `OVERLAP`.

    Sizes (the parameters annotated `tl.int32`) follow the input and are never compiled in. Constants follow
    the model, and with the buffers' types they pick the compiled variant.
    """

    def __init__(self, function: Callable[..., None]) -> None:
        parameters = inspect.signature(function).parameters.values()
        sizes = [parameter.name for parameter in parameters if parameter.annotation is tl.int32]
        self.jitted = triton.jit(function, do_not_specialize=sizes)
        self._variants: dict[tuple[Any, ...], Any] = {}

    def __call__(
        self,
        device: torch.device,
        programs: int,
        buffers: tuple[Any, ...],
        sizes: tuple[int, ...],
        constants: tuple[Any, ...],
        warps: int = 4,
        stages: int = 1,
    ) -> None:
        """Run `programs` programs along x, the only grid axis that reaches past 65,535."""
        if not isinstance(self.jitted, JITFunction):
            self.jitted[(programs,)](*buffers, *sizes, *constants, False)
            return
        if device.index != torch.cuda.current_device():
            with torch.cuda.device(device):
                self(device, programs, buffers, sizes, constants, warps, stages)
            return
        overlap = card(device).overlaps_launches
        key = (device.index, warps, stages, constants, *map(_buffer_kind, buffers))
        variant = self._variants.get(key)
        if variant is None:
            options = {"launch_pdl": True} if overlap else {}
            self._variants[key] = self.jitted[(programs,)](
                *buffers, *sizes, *constants, overlap, num_warps=warps, num_stages=stages, **options
            )
            return
        # Triton's own dispatch would cost the host more than most of these kernels cost the card.
        stream = torch._C._cuda_getCurrentRawStream(device.index)
        variant.run(
            *(programs, 1, 1, stream, variant.function, variant.packed_metadata, None, None, None),
            *(*buffers, *sizes, *constants, overlap),
        )


def _buffer_kind(buffer: Any) -> Any:
    if buffer is None:
        return None
    if isinstance(buffer, torch.Tensor):
        return buffer.dtype, buffer.data_ptr() % 16 == 0
    return buffer.base.dtype  # a tensor descriptor, whose block shape follows from the constants


def tiles_of(tensor: torch.Tensor, block: tuple[int, ...]) -> Any:
    """Describe `tensor` to the copy engine, which reads zeros and drops writes beyond its edges."""
    from triton.tools.tensor_descriptor import TensorDescriptor  # Only in the Triton releases that use it.

    return TensorDescriptor(tensor, list(tensor.shape), list(tensor.stride()), list(block))
