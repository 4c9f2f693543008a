"""Run a model's forward once, with rewrites in place of the blocks that pass their probes."""

from collections.abc import Hashable
from contextlib import nullcontext
from typing import Any

import torch
from torch import Tensor, nn

from surestep.blocks.call import Call, Rewrite
from surestep.models import ModelSpec
from surestep.ops.backend import pinned_backend, small_images, tf32_in_fp16, why_no_kernels
from surestep.ops.op import checking, failures
from surestep.runtime import attention, quantizing
from surestep.runtime.dispatch import Invocation, Running, run_model
from surestep.runtime.executors import graphs
from surestep.runtime.executors.base import Attempt
from surestep.runtime.executors.cuda_graph import side_stream
from surestep.runtime.executors.fp32 import InFp32
from surestep.runtime.executors.scales import Scales
from surestep.runtime.guards import probe
from surestep.runtime.guards.opaque import is_from_library
from surestep.runtime.guards.scan import RewriteScan
from surestep.runtime.options import Options
from surestep.runtime.stats import Stats
from surestep.utils import arguments, torch_private
from surestep.utils.reasons import Reason
from surestep.weights.source import WeightSource

_MOST_CHECKED_CALLS = 256


class BlockRunner:
    """Valid for one state of the model: `reset` it whenever that changes."""

    def __init__(self, options: Options, stats: Stats, source: WeightSource) -> None:
        self._options, self._stats, self._source = options, stats, source
        # The calls whose ops have been checked, and the probes' verdicts.
        self._checked: set[Hashable] = set()
        self._failed_probe: dict[Hashable, dict[nn.Module, Reason]] = {}

    def reset(self) -> None:
        self._checked.clear()
        self._failed_probe.clear()

    def run(
        self,
        model: nn.Module,
        scan: RewriteScan,
        scales: Scales | None,
        invocation: Invocation,
        attempt: Attempt,
    ) -> tuple[Any, str | None]:
        """The output, and why no graph may hold this call. `scales` comes only with a trusted model."""
        sample, upcasts, slice_elements = attempt
        device, dtype, trusted = sample.device, torch.float32 if upcasts else sample.dtype, scales is not None
        loops = (getattr(type(model), name, None) for name in scan.spec.chunk_loops)
        # A subclass's loop may go back to an earlier cache.
        owns_caches = trusted and bool(scan.spec.chunk_loops) and all(map(is_from_library, loops))
        in_fp16 = _takes_fp16_for_tf32(scan.spec, dtype, owns_caches)
        rewrites, failed_probe = scan.rewrites, self._probe(scan, device, dtype, in_fp16)
        in_bands = _rewrites_after_oom(model, scan, invocation.method) if trusted and slice_elements else {}
        if own := in_bands or _rewrite_of_model(model, scan):
            rewrites, failed_probe = rewrites | own, failed_probe | probe.failing(own, device, dtype)
        # A transformer with a forward of its own may hand results back through its arguments.
        if trusted or not scan.spec.is_transformer:
            invocation = invocation.mapped()
        self._stats.matmul_formats = quantizing.matmul_formats(scan.snapshot.quantized, device, dtype)
        call = Call(
            scan.opaque,
            failed_probe,
            trusted,
            scales=scales.tensors if scales else {},
            source=self._source,
            fallbacks=dict(scan.unreachable),
            # Work on that stream would read a streamed block's weights before they arrive.
            side_stream=None if self._source.is_streaming() else side_stream(device),
            slice_elements=slice_elements,
            capturable=scan.capturable,
            matmul_formats=self._stats.matmul_formats,
            owns_caches=owns_caches,
            upcasts=upcasts,
            is_watched=scan.is_watched or invocation.is_replaced,
            why_no_graph=scan.why_no_graph,
        )
        state = Running(call, rewrites, set())
        form = _form_of(invocation), slice_elements, trusted, len(failures), graphs.read_settings()
        # Only outside inference mode do tensors count the writes to them, which `Call.recall` relies on.
        with (
            torch.inference_mode(False) if trusted else nullcontext(),
            torch.no_grad(),
            pinned_backend(),
            small_images(scan.has_small_images),
            tf32_in_fp16(in_fp16),
            attention.applied(model, self._options, self._stats, device, dtype),
            checking(form not in self._checked),
            InFp32() if upcasts else nullcontext(),
        ):
            output = arguments.map_tensors(Tensor.contiguous, run_model(model, invocation, state))
        if len(self._checked) >= _MOST_CHECKED_CALLS:
            self._checked.clear()
        self._checked.add(form)
        self._note(model, scan, state, device)
        # diffusers' own code may have read an adapter's strength in Python.
        return output, "a block fell back" if call.fallbacks else call.why_no_graph

    def _probe(
        self, scan: RewriteScan, device: torch.device, dtype: torch.dtype, in_fp16: bool
    ) -> dict[nn.Module, Reason]:
        # A back end that is forced but missing raises here, so that it is no failed probe.
        key = device, dtype, in_fp16, why_no_kernels(device), len(failures)
        if key not in self._failed_probe:
            with small_images(scan.has_small_images), tf32_in_fp16(in_fp16):
                self._failed_probe[key] = probe.failing(scan.rewrites, device, dtype)
        return self._failed_probe[key]

    def _note(self, model: nn.Module, scan: RewriteScan, state: Running, device: torch.device) -> None:
        stats, is_strict = self._stats, self._options.strict
        for (name, failed_on), fault in failures.items():
            if failed_on == device:
                stats.fall_back("", Reason(f"goes without {name}, which {fault}"), is_strict)
        stats.declined = {scan.names.get(block, "") for block in state.declined}
        blocks = (*scan.taken, *[model] * (model in state.rewrites and scan.spec.is_block(model)))
        stats.was_fast = any(block not in state.declined and block not in scan.slow for block in blocks)
        for module, reason in state.call.fallbacks.items():
            stats.fall_back(scan.names.get(module, ""), reason, is_strict)


def _takes_fp16_for_tf32(spec: ModelSpec, dtype: torch.dtype, owns_caches: bool) -> bool:
    """A causal VAE's caches are then in fp16, which other code must not meet."""
    is_fit = spec.role == "vae" and dtype == torch.float32 and (owns_caches or not spec.chunk_loops)
    return is_fit and torch_private.allows_tf32_convolutions()


def _rewrite_of_model(model: nn.Module, scan: RewriteScan) -> dict[nn.Module, Rewrite]:
    """A model may be a block itself."""
    rewrite = not scan.model_alteration and scan.spec.is_block(model) and scan.spec.rewrite_for(model, "")
    return {model: rewrite} if rewrite else {}


def _rewrites_after_oom(model: nn.Module, scan: RewriteScan, method: str) -> dict[nn.Module, Rewrite]:
    spec = scan.spec
    if rewrite := spec.oom_rewrites.get(method):
        return (
            {model: rewrite} if type(model) is spec.cls and is_from_library(getattr(spec.cls, method)) else {}
        )
    if rewrite := spec.oom_rewrites.get(name := spec.entry_points.get(method, "")):
        child = model.get_submodule(name)
        return {child: rewrite} if child in scan.rewrites else {}
    return {}


def _form_of(call: Invocation) -> Hashable:
    """What may send a model's call through other forms of its ops."""
    tensors = arguments.tensors_in((call.args, call.kwargs))
    layouts = tuple((tensor.shape, tensor.stride(), tensor.dtype) for tensor in tensors)
    return layouts, tuple(call.kwargs), isinstance(call.forward, arguments.Constant) and call.forward
