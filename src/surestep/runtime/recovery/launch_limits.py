"""Keep diffusers' own code within the GPU's launch limits: a launch beyond them can end the process."""

from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.overrides import TorchFunctionMode

from surestep.ops.attention import LARGEST_LIBRARY_BATCH


def within_launch_limits(sample: Tensor) -> AbstractContextManager[Any]:
    """Only a large video needs it: attention over frames takes each position of a clip as a sample."""
    lanes = len(sample) * sample.shape[-2] * sample.shape[-1] if sample.dim() == 5 else len(sample)
    return _SplitAttention() if lanes > LARGEST_LIBRARY_BATCH else nullcontext()


class _SplitAttention(TorchFunctionMode):
    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if function is not F.scaled_dot_product_attention:
            return function(*args, **kwargs)
        query, most = args[0] if args else kwargs["query"], LARGEST_LIBRARY_BATCH
        if query.dim() < 3 or len(query) <= most:
            return function(*args, **kwargs)

        def piece(value: Any, start: int) -> Any:
            # A mask may be shared by all samples.
            is_batched = isinstance(value, Tensor) and value.dim() == query.dim() and len(value) > 1
            return value[start : start + most] if is_batched else value

        return torch.cat(
            [
                function(
                    *(piece(value, start) for value in args),
                    **{name: piece(value, start) for name, value in kwargs.items()},
                )
                for start in range(0, len(query), most)
            ]
        )
