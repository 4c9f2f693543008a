"""Compare a rewrite with the block's own forward, once for each configuration, type and device.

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
from surestep.ops.backend import (
    are_images_small,
    forced_backend,
    give_up_kernels,
    pinned_backend,
    rehearsal,
    why_no_kernels,
)
from surestep.ops.op import checking, failures
from surestep.runtime.guards import examples
from surestep.utils import arguments, torch_private
from surestep.weights.channels_last import in_fast_call

# Some times what rounding alone gives, and far below what a wrong formula does. fp32 leaves room for TF32.
_TOLERANCES = {torch.float16: 1e-2, torch.bfloat16: 6e-2}
_FULL_PRECISION_TOLERANCE = 5e-3

_verdicts: dict[tuple[Any, ...], str | None] = {}


class _Trial(NamedTuple):
    kind: Any
    rewrite: Rewrite
    example: Example


def tolerance(dtype: torch.dtype) -> float:
    return _TOLERANCES.get(dtype, _FULL_PRECISION_TOLERANCE)


def why_different(result: Any, expected: Any) -> str | None:
    """For two ways of making one real call."""
    for ours, theirs in zip(arguments.tensors_in(result), arguments.tensors_in(expected), strict=True):
        if not torch.equal(ours, theirs):
            apart = ((ours.float() - theirs).norm() / theirs.float().norm()).item()
            if not apart <= tolerance(ours.dtype):
                return f"differs from eager by {apart:.1e}"
    return None


def failing(
    rewrites: Mapping[nn.Module, Rewrite], device: torch.device, dtype: torch.dtype
) -> dict[nn.Module, str]:
    """The blocks whose rewrite fails its probe, each with the reason."""
    reasons, keys, trials = {}, {}, {}
    for block, rewrite in rewrites.items():
        if rewrite.example is not None:
            try:
                trial = _Trial(type(block), rewrite, rewrite.example(block))
            except (AttributeError, KeyError, TypeError) as error:
                reasons[block] = f"is not built as we expect: {error}"
                continue
            keys[block] = key = (
                trial.kind.forward,
                rewrite,
                repr(trial.example),
                device,
                dtype,
                why_no_kernels(device),
                are_images_small(),
                len(failures),
            )
            if key not in _verdicts:
                trials[key] = trial
    if trials:
        with torch.inference_mode(False), torch.no_grad():
            verdicts, disabled = _judge(trials, device, dtype), len(failures)
            suspects = {key: trials[key] for key, why in verdicts.items() if why}
            _check_ops(suspects, device, dtype)
            if len(failures) > disabled:
                return failing(rewrites, device, dtype)
            blamed = _failing_only_on_kernels(suspects, device, dtype)
        if blamed is not None:
            give_up_kernels(device, f"with the kernels, {trials[blamed].kind.__name__} {verdicts[blamed]}")
            return failing(rewrites, device, dtype)
        _verdicts.update(verdicts)
        if failed := {trials[key].kind.__name__: why for key, why in verdicts.items() if why}:
            name, why = next(iter(failed.items()))
            warnings.warn(f"surestep leaves {', '.join(failed)} to diffusers: {name} {why}", stacklevel=1)
    return reasons | {block: verdict for block, key in keys.items() if (verdict := _verdicts[key])}


def _check_ops(failing: dict[Any, _Trial], device: torch.device, dtype: torch.dtype) -> None:
    """Run these again with each op checked, which disables any implementation that is to blame."""
    for kind, rewrite, example in failing.values():
        with suppress(Exception), checking(True):
            block, inputs = examples.build(kind, example, device, dtype)
            _run_rewrite(rewrite, example, block, inputs)


def _failing_only_on_kernels(failing: dict[Any, _Trial], device: torch.device, dtype: torch.dtype) -> Any:
    """One such trial, if any. No single kernel has failed its check, so none may be used after it."""
    if not failing or forced_backend() or why_no_kernels(device):
        return None
    with pinned_backend("torch"):
        return next((key for key, why in _judge(failing, device, dtype).items() if why is None), None)


def _judge(trials: dict[Any, _Trial], device: torch.device, dtype: torch.dtype) -> dict[Any, str | None]:
    verdicts: dict[Any, str | None] = {}
    expected, results = {}, {}

    @contextmanager
    def attempt(key: Any) -> Iterator[None]:
        try:
            with checking(False), _TextbookAttention():
                yield
        except torch.OutOfMemoryError:
            raise
        except Exception as error:
            verdicts[key] = f"failed its probe with {one_line(error)}"

    with rehearsal(device) as skipped_launches:
        for key, (kind, rewrite, example) in trials.items():
            with attempt(key):
                block, inputs = examples.build(kind, example, device, dtype)
                already_skipped = len(skipped_launches)
                result = _run_rewrite(rewrite, example, block, inputs)
                if len(skipped_launches) == already_skipped:
                    results[key] = result
                with in_fast_call(Call(opaque={})):
                    expected[key] = _on_the_host(example.drive(block, inputs))
    for key, reference in expected.items():
        kind, rewrite, example = trials[key]
        with attempt(key):
            if key not in results:
                block, inputs = examples.build(kind, example, device, dtype)
                results[key] = _run_rewrite(rewrite, example, block, inputs)
            pairs = zip(_on_the_host(results[key]), reference, strict=True)
            distance = torch.stack([(ours - own).norm() / own.norm() for ours, own in pairs]).max().item()
            agrees = distance <= tolerance(dtype)
            verdicts[key] = None if agrees else f"differs from its rewrite by {distance:.1e} on a probe"
    return verdicts


def _run_rewrite(rewrite: Rewrite, example: Example, block: nn.Module, inputs: dict[str, Any]) -> Any:
    with in_fast_call(call := Call(opaque={})):
        return example.drive(partial(rewrite.forward, call, block), inputs)


def _on_the_host(output: Any) -> list[Tensor]:
    return [tensor.cpu().float() for tensor in arguments.tensors_in(output)]


class _TextbookAttention(TorchFunctionMode):
    """cuDNN would build a kernel for each example's shape, which takes longer than all the rest.

    Its attention is checked as an op.
    """

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if (textbook := torch_private.math_attention) is not None:
            if function is F.scaled_dot_product_attention:
                return textbook(*args, **kwargs or {})[0]
            if function is torch_private.cudnn_attention:
                return textbook(*args[:3])
        return function(*args, **kwargs or {})
