"""Launch Triton kernels at little cost to the host, without ever compiling for a new size."""

import inspect
from collections.abc import Callable
from functools import cache, partial, reduce
from operator import attrgetter, or_
from typing import Any

import torch
import triton
import triton.language as tl
from triton.language.extra.cuda import gdc_launch_dependents, gdc_wait
from triton.runtime.jit import JITFunction
from triton.tools.tensor_descriptor import TensorDescriptor

from surestep.kernels.compiling import skipped_launches
from surestep.utils.torch_private import current_gpu, current_stream

_address_of, _dtype_of, _described_dtype_of = (
    torch.Tensor.data_ptr,
    attrgetter("dtype"),
    attrgetter("base.dtype"),
)


@cache
def count_sms(device: torch.device) -> int:
    if device.type != "cuda":  # Triton's interpreter
        return 2
    return torch.cuda.get_device_properties(device).multi_processor_count


@cache
def has_large_shared_memory(device: torch.device) -> bool:
    """The GPUs for data centres have at least 163 KiB, and the others 99."""
    return device.type == "cuda" and torch.cuda.get_device_capability(device) in ((8, 0), (9, 0), (10, 0))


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
    """A Triton kernel whose parameters are: buffers (descriptors first), sizes, then constants and `OVERLAP`.

    Sizes (the parameters annotated `tl.int32`) follow the input and are never compiled in. Constants follow
    the model, and with the buffers' dtypes they pick the compiled variant.
    """

    def __init__(self, function: Callable[..., None], jit: Callable[..., Any] = triton.jit) -> None:
        parameters = inspect.signature(function).parameters.values()
        sizes = [parameter.name for parameter in parameters if parameter.annotation is tl.int32]
        self._descriptors = sum(parameter.annotation is tl.tensor_descriptor for parameter in parameters)
        self.jitted = jit(function, do_not_specialize=sizes)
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
        index = device.index
        if index != current_gpu():
            with torch.cuda.device(device):
                self(device, programs, buffers, sizes, constants, warps, stages)
            return
        # Triton's own dispatch, and its check of each pointer, cost the host more than most of these kernels
        # cost the GPU.
        descriptors, tensors = buffers[: self._descriptors], buffers[self._descriptors :]
        addresses = list(map(_address_of, tensors))
        unaligned = reduce(or_, addresses) % 16 and tuple(address % 16 > 0 for address in addresses)
        key = (index, warps, stages, constants, unaligned, *map(_dtype_of, tensors))
        if descriptors:  # Their block shapes follow from the constants.
            key += tuple(map(_described_dtype_of, descriptors))
        known = self._variants.get(key)
        if known is None:
            overlap = torch.cuda.get_device_capability(device)[0] == 9
            options = compile_options(warps, stages, overlap) | {"grid": (programs,)}
            launch = partial(self.jitted.run, *buffers, *sizes, *constants, overlap, **options)
            if (skipped := skipped_launches.get()) is None:
                variant = launch(warmup=False)
                handles = variant.function, variant.packed_metadata, None, None, None  # no hooks
                self._variants[key] = variant.run, handles, overlap, variant
            else:
                skipped.add(partial(launch, warmup=True))
            return
        run, handles, overlap, _ = known
        stream = current_stream(index)
        run(programs, 1, 1, stream, *handles, *descriptors, *addresses, *sizes, *constants, overlap)


def compile_options(warps: int, stages: int, overlap: bool) -> dict[str, Any]:
    # Triton 3.10 no longer fuses multiplications and additions unless it is asked to.
    return {"num_warps": warps, "num_stages": stages, "launch_pdl": overlap, "enable_fp_fusion": True}


def given(*buffers: torch.Tensor | None) -> list[int]:
    """Flags for optional buffers. With a stand-in for each absent one, a single variant serves every use."""
    return [0 if buffer is None else 1 for buffer in buffers]


def row_strides(tokens: torch.Tensor) -> tuple[int, int]:
    """How many rows lie between samples and between positions. An axis of length one serves them all."""
    (samples, rows, channels), (sample_stride, row_stride, _) = tokens.shape, tokens.stride()
    return (samples > 1) * sample_stride // channels, (rows > 1) * row_stride // channels


def tiles_of(tensor: torch.Tensor, block: tuple[int, ...]) -> Any:
    """Describe `tensor` to TMA, which reads zeros and drops writes beyond its edges."""
    # Past the constructor's slow checks. The driver refuses a misaligned tensor all the same.
    tiles = object.__new__(TensorDescriptor)
    tiles.base, tiles.block_shape = tensor, list(block)
    tiles.shape, tiles.strides = list(tensor.shape), list(tensor.stride())
    return tiles
