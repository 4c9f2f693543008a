"""An inlet and a convolution, forwards and backwards, a slice of the frames at a time."""

from collections.abc import Collection, Iterator
from dataclasses import dataclass, field, replace
from typing import Literal, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from surestep.sliced.inlets import ClipNorm, Inlet, Tensors, widened

# Of a slice's input or output. Larger slices repeat less work at their edges, and take more memory.
SLICE_ELEMENTS = 2**26


class _Slice(NamedTuple):
    outputs: slice
    inputs: slice
    # How many of the frames that its convolution reads lie before the clip's first.
    missing: int


@dataclass(frozen=True)
class Layer:
    """`tensors` has the convolution's `weight` and `bias`, the inlet's own, and perhaps a `history`.

    A causal convolution reads frames from before the clip: `history` if there is one, else what `lead` names.
    """

    inlet: Inlet = field(default_factory=Inlet)
    tensors: Tensors = field(default_factory=dict)
    stride: tuple[int, ...] = (1, 1, 1)
    padding: tuple[int, int] = (0, 0)
    lead: Literal["first frame", "zeros", "nothing"] = "nothing"

    def given(self, **tensors: Tensor) -> "Layer":
        return replace(self, tensors={**self.tensors, **tensors})

    def measure(self, x: Tensor) -> dict[str, Tensor]:
        """What the inlet must be given to know of the whole clip."""
        return self.inlet.statistics(x, self._frames_a_slice(x)) if isinstance(self.inlet, ClipNorm) else {}

    def forward(self, x: Tensor, dtype: torch.dtype, residual: Tensor | None = None) -> tuple[Tensor, Tensor]:
        """The output, and the `history` for a clip that follows this one."""
        weight, bias = self._weight(dtype), self.tensors["bias"].to(dtype)
        out = None
        for part in self._slices(x):
            window = self._window(x[:, part.inputs], part, self.tensors, dtype)
            piece = F.conv3d(_channels_first(window), weight, bias, self.stride, (0, *self.padding))
            piece = piece.permute(0, 2, 3, 4, 1)
            if out is None:
                out = piece.new_empty((len(x), self._count_outputs(x), *piece.shape[2:]))
            if residual is None:
                out[:, part.outputs] = piece
            else:
                torch.add(piece, residual[:, part.outputs], out=out[:, part.outputs])
        assert out is not None
        return out, window[:, window.shape[1] - self._lead_frames :].clone()

    def backward(
        self,
        x: Tensor,
        out_gradient: Tensor,
        history_gradient: Tensor | None,
        x_gradient: Tensor | None,
        wanted: Collection[str],
    ) -> dict[str, Tensor]:
        """Add to `x_gradient`, if there is one, and return the gradients of the `wanted` tensors."""
        dtype = out_gradient.dtype
        weight = self._weight(dtype)
        follows_statistics = x_gradient is not None and isinstance(self.inlet, ClipNorm)
        names = [name for name in wanted if name not in ("weight", "bias")]
        names += ["mean", "variance"] * follows_statistics
        leaves = {
            name: tensor.detach().requires_grad_(name in names) for name, tensor in self.tensors.items()
        }
        sums: dict[str, Tensor] = {}

        def collect(name: str, gradient: Tensor | None) -> None:
            if gradient is not None:
                sums[name] = sums[name] + gradient if name in sums else widened(gradient)

        for part in self._slices(x):
            piece = x[:, part.inputs].detach().requires_grad_(x_gradient is not None)
            with torch.enable_grad():
                window = self._window(piece, part, leaves, dtype)
            flowing = out_gradient[:, part.outputs].contiguous()
            window_gradient, weight_gradient, _ = torch.ops.aten.convolution_backward(
                *(_channels_first(flowing), _channels_first(window), weight, None),
                *(self.stride, (0, *self.padding), (1, 1, 1), False, (0, 0, 0), 1),
                (window.requires_grad, "weight" in wanted, False),
            )
            if "weight" in wanted:
                collect("weight", weight_gradient)
            if "bias" in wanted:
                collect("bias", flowing.sum((0, 1, 2, 3), dtype=torch.promote_types(dtype, torch.float32)))
            if not window.requires_grad:
                continue
            window_gradient = window_gradient.permute(0, 2, 3, 4, 1)
            if history_gradient is not None and part.inputs.stop == x.shape[1]:
                window_gradient[:, window.shape[1] - self._lead_frames :] += history_gradient
            sources = [leaves[name] for name in names] + [piece] * piece.requires_grad
            gradients = torch.autograd.grad(window, sources, window_gradient, allow_unused=True)
            for name, gradient in zip(names, gradients, strict=False):
                collect(name, gradient)
            if x_gradient is not None:
                x_gradient[:, part.inputs] += gradients[-1]
            del window, window_gradient, gradients
        if x_gradient is not None and isinstance(self.inlet, ClipNorm):
            self.inlet.add_gradient_of_statistics(
                x_gradient, x, leaves["mean"], sums, self._frames_a_slice(x)
            )
        return {name: sums[name].to(self.tensors[name].dtype).contiguous() for name in wanted if name in sums}

    @property
    def _span(self) -> int:
        return self.tensors["weight"].shape[2]

    @property
    def _lead_frames(self) -> int:
        return 0 if self.lead == "nothing" else self._span - 1

    def _weight(self, dtype: torch.dtype) -> Tensor:
        return self.tensors["weight"].to(dtype, memory_format=torch.channels_last_3d)

    def _count_outputs(self, x: Tensor) -> int:
        return (self._lead_frames + x.shape[1] - self._span) // self.stride[0] + 1

    def _frames_a_slice(self, x: Tensor) -> int:
        channels = max(self.tensors["weight"].shape[:2])
        return max(1, SLICE_ELEMENTS // (x[:, 0, ..., 0].numel() * self.inlet.growth * channels))

    def _slices(self, x: Tensor) -> Iterator[_Slice]:
        step, total = max(1, self._frames_a_slice(x) // self.stride[0]), self._count_outputs(x)
        for start in range(0, total, step):
            stop = min(start + step, total)
            first = start * self.stride[0] - self._lead_frames
            end = (stop - 1) * self.stride[0] - self._lead_frames + self._span
            yield _Slice(slice(start, stop), slice(max(first, 0), end), max(-first, 0))

    def _window(self, piece: Tensor, part: _Slice, tensors: Tensors, dtype: torch.dtype) -> Tensor:
        frames = self.inlet(piece, part.inputs.start, tensors).to(dtype)
        if not part.missing:
            return frames.contiguous()
        if "history" in tensors:
            front = tensors["history"][:, -part.missing :].to(dtype)
        else:
            front = frames[:, :1].expand(-1, part.missing, -1, -1, -1)
            front = torch.zeros_like(front) if self.lead == "zeros" else front
        return torch.cat([front, frames], 1)


def _channels_first(clip: Tensor) -> Tensor:
    return clip.permute(0, 4, 1, 2, 3)
