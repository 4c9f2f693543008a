"""A prologue and a convolution, forwards and backwards, a slice of the frames at a time."""

from collections.abc import Collection, Iterator
from dataclasses import dataclass, field, replace
from typing import Literal, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from surestep import ops
from surestep.recompute.prologues import ClipNorm, Prologue, Tensors, upcast

# Of a slice's input or output. Larger slices repeat less work at their edges, and take more memory.
SLICE_ELEMENTS = 2**26
# A norm's gain and shift on the latent's grid, their terms, and the gradients of those.
_GRIDS = 7


class _Slice(NamedTuple):
    outputs: slice
    inputs: slice
    # How many of the frames that its convolution reads lie before the clip's first.
    missing: int


@dataclass(frozen=True)
class Layer:
    """`tensors` has the convolution's `weight` and `bias`, the prologue's own, and perhaps a `history`.

    A causal convolution reads frames from before the clip: `history` if there is one, else what `lead` names.
    """

    prologue: Prologue = field(default_factory=Prologue)
    tensors: Tensors = field(default_factory=dict)
    stride: tuple[int, ...] = (1, 1, 1)
    padding: tuple[int, int] = (0, 0)
    lead: Literal["first frame", "zeros", "nothing"] = "nothing"

    def given(self, **tensors: Tensor) -> "Layer":
        return replace(self, tensors={**self.tensors, **tensors})

    def output_bytes(self, x: Tensor, dtype: torch.dtype) -> int:
        positions = x[:, 0, ..., 0].numel() * self.prologue.growth // (self.stride[1] * self.stride[2])
        return self._count_outputs(x) * positions * len(self.tensors["weight"]) * dtype.itemsize

    def temporary_bytes(self, x: Tensor, dtype: torch.dtype) -> int:
        """An upper estimate of what it takes beside whole clips. Only the size of `x`'s frames matters."""
        weight = self.tensors["weight"]
        frames = min(x.shape[1], self._frames_per_slice(x)) + self._span - 1
        window = frames * x[:, 0, ..., 0].numel() * self.prologue.growth * max(weight.shape[:2])
        grid = self.tensors["latent"][..., 0].nbytes * weight.shape[1] if "latent" in self.tensors else 0
        return self.prologue.temporaries * window * dtype.itemsize + _GRIDS * grid + 3 * weight.nbytes

    def forward(
        self, x: Tensor, dtype: torch.dtype, residual: Tensor | None = None, out: Tensor | None = None
    ) -> tuple[Tensor, Tensor]:
        """The output, and the `history` for a clip that follows this one."""
        weight, bias = self._weight(dtype), self.tensors["bias"].to(dtype)
        tensors = self.prologue.prepare(self.tensors)
        # After cuDNN a bias takes a pass of its own, so there it is added on the way into the output.
        early_bias, late_bias = (bias, 0) if ops.bias_is_free(x) else (None, bias)
        for part in self._slices(x):
            window = self._window(
                self.prologue(x[:, part.inputs], part.inputs.start, tensors), part, tensors, dtype
            )
            piece = F.conv3d(_channels_first(window), weight, early_bias, self.stride, (0, *self.padding))
            piece = piece.permute(0, 2, 3, 4, 1)
            if out is None:
                out = piece.new_empty((len(x), self._count_outputs(x), *piece.shape[2:]))
            torch.add(piece, late_bias, out=out[:, part.outputs])
        assert out is not None
        if residual is not None:
            out += residual
        return out, window[:, window.shape[1] - self._lead_frames :].clone()

    def backward(
        self,
        x: Tensor,
        out_gradient: Tensor,
        history_gradient: Tensor | None,
        wanted: Collection[str],
        wants_input: bool,
        x_gradient: Tensor | None = None,
        out: Tensor | None = None,
    ) -> tuple[Tensor | None, dict[str, Tensor]]:
        """The gradient of `x` if asked for, and those of the `wanted` tensors.

        A layer with no norm may be given an `x_gradient` to add to. A causal one of stride 1 may be given
        `out` for that gradient, which is written no further than `out_gradient` has been read.
        """
        dtype, norm = out_gradient.dtype, self.prologue if isinstance(self.prologue, ClipNorm) else None
        weight = self._weight(dtype)
        names = [name for name in wanted if name not in ("weight", "bias")]
        # A clip's norm is gone through last, when the gradient of its whole result is known.
        of_norm = [name for name in names if norm and name != "history"]
        of_slices = [name for name in names if name not in of_norm]
        if out is not None:
            x_gradient = out
        elif x_gradient is None and (wants_input or of_norm):
            x_gradient = x.new_zeros(x.shape)
        leaves = {
            name: tensor.detach().requires_grad_(name in (*names, "mean", "variance"))
            for name, tensor in self.tensors.items()
        }
        with torch.enable_grad():
            tensors = self.prologue.prepare(leaves)
        sums: dict[str, Tensor] = {}

        def collect(name: str, gradient: Tensor | None) -> None:
            if gradient is not None:
                sums[name] = sums[name] + gradient if name in sums else upcast(gradient)

        if "bias" in wanted:
            sums["bias"] = out_gradient.sum((0, 1, 2, 3), dtype=torch.promote_types(dtype, torch.float32))
        for part in self._slices(x):
            piece, first = x[:, part.inputs], part.inputs.start
            piece = (norm(piece, first, tensors) if norm else piece).detach()
            with torch.enable_grad():
                piece.requires_grad_(x_gradient is not None)
                window = self._window(
                    piece if norm else self.prologue(piece, first, tensors), part, tensors, dtype
                )
            piece_gradient = out_gradient[:, part.outputs].contiguous()
            window_gradient, weight_gradient, _ = torch.ops.aten.convolution_backward(
                *(_channels_first(piece_gradient), _channels_first(window), weight, None),
                *(self.stride, (0, *self.padding), (1, 1, 1), False, (0, 0, 0), 1),
                (window.requires_grad, "weight" in wanted, False),
            )
            if "weight" in wanted:
                collect("weight", weight_gradient)
            if not window.requires_grad:
                continue
            window_gradient = window_gradient.permute(0, 2, 3, 4, 1)
            if history_gradient is not None and part.inputs.stop == x.shape[1]:
                window_gradient[:, window.shape[1] - self._lead_frames :] += history_gradient
            sources = [tensors[name] for name in of_slices] + [piece] * piece.requires_grad
            gradients = torch.autograd.grad(window, sources, window_gradient, allow_unused=True)
            for name, gradient in zip(of_slices, gradients, strict=False):
                collect(name, gradient)
            if out is not None:
                out[:, part.outputs].zero_()
            if x_gradient is not None:
                x_gradient[:, part.inputs].add_(gradients[-1])
            del piece, window, window_gradient, gradients, sources
        if norm and x_gradient is not None:
            sums |= norm.backward(x, x_gradient, tensors, of_norm)
        found = {
            name: sums[name].to(self.tensors[name].dtype).contiguous() for name in wanted if name in sums
        }
        return x_gradient if wants_input else None, found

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

    def _frames_per_slice(self, x: Tensor) -> int:
        channels = max(self.tensors["weight"].shape[:2])
        return max(1, SLICE_ELEMENTS // (x[:, 0, ..., 0].numel() * self.prologue.growth * channels))

    def _slices(self, x: Tensor) -> Iterator[_Slice]:
        step, total = max(1, self._frames_per_slice(x) // self.stride[0]), self._count_outputs(x)
        for start in range(0, total, step):
            stop = min(start + step, total)
            first = start * self.stride[0] - self._lead_frames
            end = (stop - 1) * self.stride[0] - self._lead_frames + self._span
            yield _Slice(slice(start, stop), slice(max(first, 0), end), max(-first, 0))

    def _window(self, frames: Tensor, part: _Slice, tensors: Tensors, dtype: torch.dtype) -> Tensor:
        frames = frames.to(dtype)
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
