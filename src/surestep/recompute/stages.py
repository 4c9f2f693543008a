"""Layers and residual blocks for autograd. Each keeps its input for the backward pass, and nothing else."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

from surestep.recompute import offload
from surestep.recompute.layer import Layer


class _Call(NamedTuple):
    dtype: torch.dtype
    has_backward: bool


def convolve(x: Tensor, layer: Layer) -> tuple[Tensor, Tensor]:
    """The output, and the layer's next history."""
    return _apply(_Single, x, [layer])


def residual_block(
    x: Tensor, first: Layer, second: Layer, shortcut: Layer | None
) -> tuple[Tensor, Tensor, Tensor]:
    """`second(first(x)) + shortcut(x)`, and the next history of `first` and of `second`."""
    return _apply(_Residual, x, [first, second] + ([shortcut] if shortcut else []))


def _apply(function: Any, x: Tensor, layers: list[Layer]) -> Any:
    device_type, dtype = x.device.type, layers[0].tensors["weight"].dtype
    if (
        torch.amp.is_autocast_available(device_type)
        and torch.is_autocast_enabled(device_type)
        and dtype != torch.float64
    ):
        dtype = torch.get_autocast_dtype(device_type)
    # Autograd sees only tensors that are arguments, and frees only those that it saved itself.
    layer_specs = [(replace(layer, tensors={}), list(layer.tensors)) for layer in layers]
    tensors = [x, *(tensor for layer in layers for tensor in layer.tensors.values())]
    call = _Call(dtype, torch.is_grad_enabled() and any(tensor.requires_grad for tensor in tensors))
    with _no_autocast(x):
        return function.apply(layer_specs, call, *tensors)


def _no_autocast(x: Tensor) -> Any:
    return torch.autocast("cpu" if x.is_meta else x.device.type, enabled=False)


def _by_layer(layer_specs: Any, values: Sequence[Any]) -> list[dict[str, Any]]:
    remaining = iter(values)
    return [{name: next(remaining) for name in names} for _, names in layer_specs]


def _layers(layer_specs: Any, tensors: Sequence[Tensor]) -> list[Layer]:
    return [
        layer.given(**own)
        for (layer, _), own in zip(layer_specs, _by_layer(layer_specs, tensors), strict=True)
    ]


def _begin(ctx: Any, layer_specs: Any, call: _Call, x: Tensor, tensors: Sequence[Tensor]) -> list[Layer]:
    """Make room and save the input first, so that it can be copied to the host while the stage runs."""
    layers, saved = _layers(layer_specs, tensors), [x, *tensors]
    ctx.layer_specs, ctx.dtype, ctx.offloader = layer_specs, call.dtype, offload.current.get()
    if ctx.offloader is not None:
        made = layers[0].output_bytes(x, call.dtype)  # Each layer of a block makes as much.
        temporary = max(layer.temporary_bytes(x, call.dtype) for layer in layers)
        ctx.offloader.make_room(len(layers) * made + temporary)
        ctx.hidden_bytes, ctx.input_bytes = made * (len(layers) > 1), x.nbytes
        ctx.backward_bytes = ctx.hidden_bytes + max(ctx.hidden_bytes, x.nbytes) + temporary
        ctx.tracked = []
        for at, name in enumerate(["input", *(name for _, names in layer_specs for name in names)]):
            if call.has_backward and name in ("input", "history"):
                saved[at] = ctx.offloader.track(saved[at], ctx.tracked)
    ctx.save_for_backward(*saved)
    ctx.set_materialize_grads(False)
    return layers


def _should_share(ctx: Any) -> bool:
    """Whether a block's hidden activation and its gradient go within the input's gradient, to save VRAM."""
    if ctx.offloader is None or not ctx.can_share or not ctx.needs_input_grad[2]:
        return False
    return 2 * ctx.hidden_bytes <= ctx.input_bytes and ctx.offloader.has_offloaded


def _shared_buffers(x: Tensor, hidden_shape: torch.Size) -> tuple[Tensor, Tensor, Tensor]:
    """For the hidden activation, its gradient, and the input's gradient, which covers the other two.

    That one grows from the front, and reaches each frame of the gradient at the back after its last use.
    """
    flat, count = x.new_empty(x.numel()), hidden_shape.numel()
    return flat[:count].view(hidden_shape), flat[-count:].view(hidden_shape), flat.view(x.shape)


def _load_saved(
    ctx: Any, out_gradient: Tensor | None, shares: bool = False
) -> tuple[Tensor, list[Layer], list[list[str]], Tensor]:
    """The input, the layers, the names of each one's tensors that need a gradient, and the output's."""
    if ctx.offloader is not None:
        ctx.offloader.fetch(ctx.tracked, ctx.backward_bytes - shares * ctx.hidden_bytes)
    x, *tensors = ctx.saved_tensors
    needs = _by_layer(ctx.layer_specs, ctx.needs_input_grad[3:])
    if out_gradient is None:  # Only a history was used.
        out_gradient = x.new_zeros(ctx.shape, dtype=ctx.dtype)
    return (
        x,
        _layers(ctx.layer_specs, tensors),
        [list(filter(need.get, need)) for need in needs],
        out_gradient,
    )


def _input_gradients(ctx: Any, x_gradient: Tensor | None, found: list[dict[str, Tensor]]) -> tuple[Any, ...]:
    pairs = zip(ctx.layer_specs, found, strict=True)
    return None, None, x_gradient, *(own.get(name) for (_, names), own in pairs for name in names)


class _Single(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, layer_specs: Any, call: _Call, x: Tensor, *tensors: Tensor) -> Any:
        (layer,) = _begin(ctx, layer_specs, call, x, tensors)
        ctx.statistics = layer.prologue.measure(x)
        out, history = layer.given(**ctx.statistics).forward(x, call.dtype)
        ctx.shape = out.shape
        return out, history

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, out_gradient: Tensor, history_gradient: Tensor | None) -> Any:
        x, (layer,), (wanted,), out_gradient = _load_saved(ctx, out_gradient)
        with _no_autocast(x):
            x_gradient, found = layer.given(**ctx.statistics).backward(
                x, out_gradient, history_gradient, wanted, ctx.needs_input_grad[2]
            )
        return _input_gradients(ctx, x_gradient, [found])


class _Residual(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, layer_specs: Any, call: _Call, x: Tensor, *tensors: Tensor) -> Any:
        first, second, *shortcut = _begin(ctx, layer_specs, call, x, tensors)
        dtype = call.dtype
        ctx.first_statistics = first.prologue.measure(x)
        hidden, first_history = first.given(**ctx.first_statistics).forward(x, dtype)
        ctx.second_statistics = second.prologue.measure(hidden)
        residual = shortcut[0].forward(x, dtype)[0] if shortcut else x
        out, second_history = second.given(**ctx.second_statistics).forward(hidden, dtype, residual)
        ctx.shape = out.shape
        ctx.can_share = len(x) == 1 and x.dtype == dtype and type(first) is Layer
        return out, first_history, second_history

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, out_gradient: Tensor, *history_gradients: Tensor | None) -> Any:
        shares = _should_share(ctx)
        x, (first, second, *shortcut), wanted, out_gradient = _load_saved(ctx, out_gradient, shares)
        hidden, hidden_gradient, x_gradient = _shared_buffers(x, ctx.shape) if shares else (None, None, None)
        first, second = first.given(**ctx.first_statistics), second.given(**ctx.second_statistics)
        wants_input = ctx.needs_input_grad[2]
        with _no_autocast(x):
            hidden = first.forward(x, ctx.dtype, out=hidden)[0]
            hidden_gradient, of_second = second.backward(
                hidden, out_gradient, history_gradients[1], wanted[1], True, out=hidden_gradient
            )
            del hidden
            assert hidden_gradient is not None
            x_gradient, of_first = first.backward(
                x, hidden_gradient, history_gradients[0], wanted[0], wants_input, out=x_gradient
            )
            del hidden_gradient
            found = [of_first, of_second]
            if shortcut:
                found.append(
                    shortcut[0].backward(x, out_gradient, None, wanted[2], wants_input, x_gradient)[1]
                )
            elif x_gradient is not None:
                x_gradient += out_gradient
        return _input_gradients(ctx, x_gradient, found)
