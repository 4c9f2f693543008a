"""The ways of running a workload that are compared."""

import functools
from collections.abc import Callable
from typing import Any

import diffusers
import torch
from torch import nn

import surestep
from surestep.models.stacks import repeated_blocks
from surestep.utils.arguments import map_tensors, tensors_in
from surestep.utils.torch_private import set_recompile_limit

_MOST_RECOMPILATIONS = 256
_EIGHT_BITS: dict[str, dict[str, Any]] = {
    "fp8": {"quantize": "fp8"},
    "int8": {"quantize": "int8"},
    "8bit-attention": {"attention": "8bit"},
    "all-8bit": {"quantize": "fp8", "attention": "8bit"},
}


def apply_method(method: str, target: Any, strict: bool) -> None:
    if method in ("surestep", "no-graphs", "uncapped"):
        surestep.accelerate(target, graphs=False if method == "no-graphs" else "auto", strict=strict)
    elif method == "step-cache":
        surestep.accelerate(target, step_cache=3, strict=strict)
    elif method in _EIGHT_BITS:
        surestep.accelerate(target, **_EIGHT_BITS[method], strict=strict)
    elif method == "torchao":
        _quantize_by_torchao(target)
        _compile(target)
    elif method == "compile":
        for model in _models_in(target):
            _compile(model)


def _quantize_by_torchao(model: Any) -> None:
    """Every linear layer of the blocks, with a dynamic scale for each row."""
    from torchao import quantization

    config = quantization.Float8DynamicActivationFloat8WeightConfig(granularity=quantization.PerRow())
    for block in repeated_blocks(model):
        quantization.quantize_(block, config)


def _models_in(target: Any) -> list[Any]:
    if isinstance(target, nn.ModuleDict):
        return list(target.values())
    return [target] if isinstance(target, nn.Module) else [target.unet, target.vae]


def _compile(model: Any) -> None:
    """Default mode, channels-last, 1×1 convolutions as matmuls, fused q/k/v, and UNets in a CUDA graph."""
    # Wan's decoder is a new graph for each state of its cache, and would run eagerly past the default of 8.
    set_recompile_limit(_MOST_RECOMPILATIONS)
    if "Transformer" in type(model).__name__:
        if not model._repeated_blocks:  # As a user of Sana or PixArt would have to.
            model._repeated_blocks = list({type(block).__name__ for block in repeated_blocks(model)})
        model.compile_repeated_blocks(fullgraph=True, dynamic=False)
        return
    # Fusing would leave a LoRA's terms out.
    if isinstance(model, diffusers.UNet2DConditionModel) and not hasattr(model, "peft_config"):
        model.fuse_qkv_projections()
    is_vae = hasattr(model, "decoder")
    part = model.decoder if is_vae else model
    is_causal = is_vae and not isinstance(
        model, diffusers.AutoencoderKL | diffusers.AutoencoderKLTemporalDecoder
    )
    for layer in part.modules():
        if isinstance(layer, nn.Conv2d):
            layer.to(memory_format=torch.channels_last)  # type: ignore[call-overload]
        elif isinstance(layer, nn.Conv3d) and is_causal:
            layer.to(memory_format=torch.channels_last_3d)  # type: ignore[call-overload]
    if type(model).__name__ == "AutoencoderKLHunyuanVideo15":
        # Its attention fills a mask row by row, and torch.compile would unroll those thousands of rows.
        for attention in part.mid_block.attentions:
            attention.forward = torch.compiler.disable(attention.forward)
    own = part.forward
    compiled = torch.compile(own, dynamic=False, options={"conv_1x1_as_mm": True})
    if not is_vae and model.device.type == "cuda":
        compiled = _replayed(compiled)
    part.forward = functools.wraps(own)(lambda *args, **kwargs: compiled(*args, **kwargs))


def _replayed(forward: Callable[..., Any]) -> Callable[..., Any]:
    """For inputs of one shape. It checks nothing, so it is faster than the "reduce-overhead" mode."""
    graph = torch.cuda.CUDAGraph()
    inputs: list[torch.Tensor] = []
    output = None

    def replay(*args: Any, **kwargs: Any) -> Any:
        nonlocal output
        if not inputs:
            own_args, own_kwargs = map_tensors(torch.clone, (args, kwargs))
            forward(*own_args, **own_kwargs)
            with torch.cuda.graph(graph):
                output = forward(*own_args, **own_kwargs)
            inputs.extend(tensors_in((own_args, own_kwargs)))
        for own, given in zip(inputs, tensors_in((args, kwargs)), strict=True):
            own.copy_(given)
        graph.replay()
        return map_tensors(torch.clone, output)

    return replay
