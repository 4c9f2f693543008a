"""Compare a rewrite with the block's own forward, once for each configuration, dtype and device.

The comparison runs on an example, so it needs nothing of the user's: no hook fires, no weight has to be
loaded, and the random state stays as it is. It is also where the kernels are compiled.
"""

import warnings
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from functools import partial
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from surestep.blocks.call import Call, Example, Rewrite
from surestep.errors import one_line
from surestep.ops import op
from surestep.ops.backend import are_images_small, forced_backend, is_tf32_in_fp16, rehearsal, why_no_kernels
from surestep.runtime.guards import examples
from surestep.utils import arguments, torch_private
from surestep.utils.reasons import Reason
from surestep.utils.threads import one_cpu_thread
from surestep.utils.tolerances import excess_distance, tolerance
from surestep.weights.channels_last import in_fast_call

_verdicts: dict[tuple[Any, ...], str | None] = {}


class _Trial(NamedTuple):
    cls: Any
    rewrite: Rewrite
    example: Example


def why_different(result: Any, expected: Any) -> str | None:
    """For two ways of making one real call."""
    apart = excess_distance(arguments.tensors_in(result), arguments.tensors_in(expected))
    return None if apart is None else f"differs from eager by {apart:.1e}"


def failing(
    rewrites: Mapping[nn.Module, Rewrite], device: torch.device, dtype: torch.dtype
) -> dict[nn.Module, Reason]:
    """The blocks whose rewrite fails its probe, each with the reason."""
    reasons, keys, trials = {}, {}, {}
    for block, rewrite in rewrites.items():
        if rewrite.example is not None:
            try:
                trial = _Trial(_class_to_build(block, rewrite), rewrite, rewrite.example(block))
            except (AttributeError, KeyError, TypeError) as error:
                reasons[block] = Reason(f"is not built as we expect: {error}")
                continue
            keys[block] = key = (
                trial.cls.forward,
                rewrite,
                repr(trial.example),
                device,
                dtype,
                why_no_kernels(device),
                are_images_small(),
                is_tf32_in_fp16(),
                len(op.failures),
            )
            if key not in _verdicts:
                trials[key] = trial
    if trials:
        with torch.inference_mode(False), torch.no_grad(), one_cpu_thread(device):
            verdicts = _judge(trials, device, dtype)
            if any(_disable_culprits(trials[key], device, dtype) for key, why in verdicts.items() if why):
                return failing(rewrites, device, dtype)
        _verdicts.update(verdicts)
        if device.type == "cuda":  # Or `vram` would take the examples' weights for the call's activations.
            torch.cuda.empty_cache()
        if failed := {trials[key].cls.__name__: why for key, why in verdicts.items() if why}:
            name, why = next(iter(failed.items()))
            warnings.warn(f"surestep leaves {', '.join(failed)} to diffusers: {name} {why}", stacklevel=1)
    return reasons | {block: Reason(verdict) for block, key in keys.items() if (verdict := _verdicts[key])}


def _class_to_build(block: nn.Module, rewrite: Rewrite) -> type:
    """A subclass that only inherits the forward may need more than an example's settings."""
    if not rewrite.serves_subclasses:
        return type(block)
    return next(cls for cls in type(block).__mro__ if "forward" in vars(cls))


def _disable_culprits(trial: _Trial, device: torch.device, dtype: torch.dtype) -> bool:
    """Disable the ops' implementations that make this trial fail, and no others. False if none does."""
    disabled = len(op.failures)
    with op.recording_use() as used, suppress(Exception):
        _run_rewrite(trial, *examples.build(*trial, device, dtype))
    if len(op.failures) > disabled:  # One has failed its own check.
        return True

    def passes_without(names: set[str]) -> bool:
        with op.suspended(names, device):
            return _judge({None: trial}, device, dtype)[None] is None

    if not used or forced_backend() == "triton" or not passes_without(used):
        return False
    culprits = set(used)
    for name in sorted(used):
        if passes_without(culprits - {name}):
            culprits.remove(name)
    for name in sorted(culprits):
        op.disable(name, device, f"makes {trial.cls.__name__} fail its probe")
    return bool(culprits)


def _judge(trials: dict[Any, _Trial], device: torch.device, dtype: torch.dtype) -> dict[Any, str | None]:
    verdicts: dict[Any, str | None] = {}
    expected, results = {}, {}

    @contextmanager
    def attempt(key: Any) -> Iterator[None]:
        try:
            with op.checking(False), _TextbookAttention():
                yield
        except torch.OutOfMemoryError:
            raise
        except Exception as error:
            verdicts[key] = f"failed its probe with {one_line(error)}"

    with rehearsal(device) as skipped_launches:
        for key, trial in trials.items():
            with attempt(key):
                block, inputs = examples.build(*trial, device, dtype)
                already_skipped = len(skipped_launches)
                result = _run_rewrite(trial, block, inputs)
                if len(skipped_launches) == already_skipped:
                    results[key] = result
                with in_fast_call(Call(opaque={})):
                    expected[key] = _on_the_host(trial.example.drive(block, inputs))
    for key, reference in expected.items():
        with attempt(key):
            if key not in results:
                results[key] = _run_rewrite(trials[key], *examples.build(*trials[key], device, dtype))
            apart = excess_distance(_on_the_host(results[key]), reference, tolerance("block", dtype))
            verdicts[key] = None if apart is None else f"differs from its rewrite by {apart:.1e} on a probe"
    return verdicts


def _run_rewrite(trial: _Trial, block: nn.Module, inputs: dict[str, Any]) -> Any:
    with in_fast_call(call := Call(opaque={})):
        return trial.example.drive(partial(trial.rewrite.forward, call, block), inputs)


def _on_the_host(output: Any) -> list[Tensor]:
    return [tensor.cpu().float() for tensor in arguments.tensors_in(output)]


class _TextbookAttention(TorchFunctionMode):
    """cuDNN would build a kernel for each example's shape, which takes longer than all the rest.

    Its attention is checked as an op.
    """

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if (textbook := torch_private.math_attention) is not None:
            if function is F.scaled_dot_product_attention:
                return _textbook_attention(textbook, *args, **kwargs or {})
            if function is torch_private.cudnn_attention:
                return textbook(*args[:3])
        return function(*args, **kwargs or {})


def _textbook_attention(
    textbook: Any, query: Tensor, key: Tensor, value: Tensor, attn_mask: Any = None, *args: Any, **kwargs: Any
) -> Tensor:
    """It would add a boolean mask to the scores, as zeros and ones."""
    if attn_mask is not None and attn_mask.dtype == torch.bool:
        attn_mask = query.new_zeros(attn_mask.shape).masked_fill_(~attn_mask, -torch.inf)
    return textbook(query, key, value, attn_mask, *args, **kwargs)[0]
