"""A convolution's weight that is stored channels-last, for as long as only surestep reads it.

cuDNN and our kernels are fastest on that layout, and a second copy could go stale. Other code must not meet
it: fused optimizers pair a weight with its moments by address, `view` raises, and safetensors refuses it. So
the parameter's class is swapped for one that sees every use, and the first use by other code makes it a
plain, contiguous parameter again. The model's next fast call lays it out anew.
"""

import sys
from contextlib import AbstractContextManager
from contextvars import ContextVar
from typing import Any

import torch
from torch import Tensor, nn

from surestep.utils import torch_private
from surestep.utils.context import set_to
from surestep.utils.interrupts import run_to_completion

_FORMATS = {4: torch.channels_last, 5: torch.channels_last_3d}
_PROPERTIES = (
    *("dtype", "device", "shape", "ndim", "layout", "requires_grad", "itemsize", "nbytes"),
    *("is_cpu", "is_cuda", "is_meta", "is_leaf", "is_sparse", "_version"),
)
_METHODS = (
    *("size", "dim", "numel", "nelement", "element_size", "get_device", "is_floating_point"),
    *("is_inference", "requires_grad_", "__len__", "__hash__"),
)
# These cannot show the layout. Pipelines ask for a model's dtype and device in every call.
_BLIND = {getattr(Tensor, name).__get__ for name in _PROPERTIES} | {
    getattr(Tensor, name) for name in _METHODS
}
_BLIND.add(torch_private.has_compatible_type)
_CONVOLUTIONS = (torch.conv2d, torch.conv3d)

_CASTS = {getattr(Tensor, name) for name in ("to", "cuda", "cpu", "half", "bfloat16", "float")}

# Within a fast call: something whose `is_watched` says if other code may look at the layers' outputs.
_fast_call: ContextVar[Any] = ContextVar("surestep_fast_call", default=None)


class ChannelsLastWeight(nn.Parameter):
    def __new__(cls, *args: Any, **kwargs: Any) -> Any:
        """Copying and offloading build a new parameter from an old one's class."""
        return nn.Parameter(*args, **kwargs)

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        kwargs = kwargs or {}
        # torch.compile cannot trace the change, and compiles again once it has happened.
        if torch.compiler.is_compiling() or func in _BLIND or _keeps_layout_hidden(func, args):
            with torch_private.subclasses_ignored():
                return func(*args, **kwargs)
        if func in _CASTS and type(args[0]) is cls and "memory_format" not in kwargs:
            with torch_private.subclasses_ignored():
                cast = func(*args, **kwargs)
            return cast if cast is args[0] else cast.contiguous()
        call = _fast_call.get()
        if call is not None and func in _CONVOLUTIONS and type(args[1]) is cls:
            out = func(args[0], as_stored(args[1]), *args[2:], **kwargs)
            return out.contiguous() if call.is_watched else out
        for value in torch_private.tree_leaves((args, kwargs)):
            make_contiguous(value)
        result = func(*args, **kwargs)
        # `nn.Parameter(weight)` has seen our class by now, and demands a result of the weight's class.
        is_wrapping = sys._getframe(1).f_code is nn.Parameter.__new__.__code__
        return nn.Parameter(result, False) if is_wrapping else result


def _keeps_layout_hidden(func: Any, args: Any) -> bool:
    """The steps of loading a checkpoint, or of moving a model to where it is. Both keep its graphs."""
    if func is Tensor.copy_:
        return type(args[1]) is not ChannelsLastWeight
    if func == Tensor.grad.__get__:  # type: ignore[union-attr]
        with torch_private.subclasses_ignored():
            return args[0].grad is None
    return func == Tensor.data.__set__ and args[0] is args[1]  # type: ignore[attr-defined]


def is_plain_tensor(tensor: Any) -> bool:
    """Whether it is not quantized or otherwise wrapped."""
    return type(tensor) in (Tensor, nn.Parameter, ChannelsLastWeight)


def in_fast_call(call: Any) -> AbstractContextManager[None]:
    """diffusers' layers between our blocks then convolve with the weights as they are stored."""
    return set_to(_fast_call, call)


def as_stored(weight: Tensor) -> Tensor:
    """A view for our own code, which takes any layout. Do not keep it."""
    return weight.as_subclass(Tensor) if type(weight) is ChannelsLastWeight else weight


def make_channels_last(weight: Tensor) -> None:
    """Of a plain parameter that nothing else points into."""
    if not weight.is_contiguous() or weight.is_contiguous(memory_format=_FORMATS[weight.dim()]):
        return
    values = weight.data.contiguous(memory_format=_FORMATS[weight.dim()])
    # The class comes first and goes last, so that no interrupt leaves the layout unguarded.
    weight.__class__ = ChannelsLastWeight
    with torch_private.subclasses_ignored():
        weight.data = values
        if weight.is_cuda:  # Back into the block just freed, or the allocator is left full of holes.
            weight.data = values.clone()


def make_contiguous(weight: Any) -> None:
    """Anything but a `ChannelsLastWeight` stays as it is."""
    if type(weight) is ChannelsLastWeight:
        run_to_completion(lambda: _revert(weight))


def _revert(weight: Tensor) -> None:
    with torch_private.subclasses_ignored(), torch.inference_mode(False), torch.no_grad():
        # A user's capture would only record the copy, and their graph needs the weight to stay where it is.
        if not (weight.is_cuda and torch.cuda.is_current_stream_capturing()):
            weight.data = weight.data.contiguous()
            if weight.grad is not None:
                weight.grad = weight.grad.contiguous()
    weight.__class__ = nn.Parameter
