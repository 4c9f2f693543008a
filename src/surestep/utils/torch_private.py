"""torch's private and recent APIs, each behind a test of its presence. No other file names one.

Each is `None` where it is absent, or has a public stand-in.
"""

import importlib
import os
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext, suppress
from typing import Any

import torch
from torch import Tensor, nn


def _find(module: str, name: str, default: Any = None) -> Any:
    try:
        return getattr(importlib.import_module(module), name, default)
    except ImportError:
        return default


def _copy_each(targets: list[Tensor], sources: list[Tensor]) -> None:
    for target, source in zip(targets, sources, strict=True):
        target.copy_(source)


addmm_activation = _find("torch", "_addmm_activation")
has_compatible_type = _find("torch", "_has_compatible_shallow_copy_type")
cudnn_attention = _find("torch", "_scaled_dot_product_cudnn_attention")
math_attention = _find("torch", "_scaled_dot_product_attention_math")
scaled_mm = _find("torch", "_scaled_mm")
mm_takes_out_dtype = "dtype" in torch.ops.aten.mm.overloads()
foreach_copy = _find("torch", "_foreach_copy_", _copy_each)
allows_fp16_accumulation = _find("torch._C", "_get_cublas_allow_fp16_accumulation", lambda: False)
current_gpu: Callable[[], int] = _find("torch._C", "_cuda_getDevice", torch.cuda.current_device)
current_stream: Callable[[int], int] = _find(
    "torch._C", "_cuda_getCurrentRawStream", lambda index: torch.cuda.current_stream(index).cuda_stream
)
_storage_use_count = _find("torch._C", "_storage_Use_Count")
set_allocator_settings = _find("torch._C", "_accelerator_setAllocatorSettings") or _find(
    "torch.cuda.memory", "_set_allocator_settings"
)

# Our tensor subclasses need these, and nothing public does their work.
no_torch_function = _find("torch._C", "_disabled_torch_function_impl")
subclasses_ignored = _find("torch._C", "DisableTorchFunctionSubclass")
make_wrapper_subclass: Any = getattr(Tensor, "_make_wrapper_subclass", None)
make_subclass: Any = getattr(Tensor, "_make_subclass", None)
tree_map = _find("torch.utils._pytree", "tree_map")
tree_leaves = _find("torch.utils._pytree", "tree_leaves")


def missing() -> list[str]:
    """Those without which surestep cannot run."""
    needed = ("no_torch_function", "subclasses_ignored", "make_wrapper_subclass", "tree_map", "tree_leaves")
    return [name for name in needed if globals()[name] is None]


def may_be_shared(tensor: Tensor) -> bool:
    """Whether a view or autograd holds on to it. Where torch cannot tell, they may."""
    if _storage_use_count is None or not hasattr(tensor, "_use_count"):
        return True
    storage = tensor.untyped_storage()
    return tensor._use_count() > 1 or _storage_use_count(storage._cdata) > 2  # The tensor and `storage`.


def allows_tf32_convolutions() -> bool:
    cudnn: Any = torch.backends.cudnn
    # The older flag raises once the newer one has been set.
    allows = cudnn.conv.fp32_precision == "tf32" if hasattr(cudnn, "conv") else cudnn.allow_tf32
    return allows and cudnn.enabled and os.environ.get("NVIDIA_TF32_OVERRIDE") != "0"


def has_global_hooks() -> bool:
    """Those of `register_module_forward_hook`. Where torch cannot tell, there may be some."""
    tables = vars(nn.modules.module)
    return bool(tables.get("_global_forward_hooks", True) or tables.get("_global_forward_pre_hooks", True))


def is_compiled_in_place(module: nn.Module) -> bool:
    """By `module.compile()`."""
    return getattr(module, "_compiled_call_impl", None) is not None


def without_duck_shapes() -> AbstractContextManager[Any]:
    """Keep torch.compile from tying sizes that are equal by chance, such as 3072 tokens and FLUX's width."""
    config = _find("torch.fx.experimental", "_config")
    return config.patch(use_duck_shape=False) if hasattr(config, "use_duck_shape") else nullcontext()


def inductor(traced: torch.fx.GraphModule, inputs: list[Any]) -> Callable[..., Any]:
    """torch.compile's default backend."""
    return _find("torch._dynamo", "lookup_backend")("inductor")(traced, inputs)


def compiler_errors() -> tuple[type[Exception], ...]:
    names = ("TorchDynamoException", "FailOnRecompileLimitHit")
    return tuple(filter(None, (_find("torch._dynamo.exc", name) for name in names)))


def set_recompile_limit(limit: int) -> None:
    for name in ("recompile_limit", "cache_size_limit"):  # The second is torch 2.6's.
        with suppress(AttributeError):
            setattr(_find("torch._dynamo", "config"), name, limit)
            return
