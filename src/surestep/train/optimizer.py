"""AdamW as EasyAnimate sets it, with gradients averaged over the ranks, clipped, and checked."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor, nn

from surestep.train.config.settings import TrainerSettings
from surestep.train.ranks import Ranks


class Optimizer:
    def __init__(
        self, model: nn.Module, learning_rate: float, settings: TrainerSettings, ranks: Ranks, scale: float
    ) -> None:
        """`scale` is where fp16's loss scale starts."""
        self.weights = {name: weight for name, weight in model.named_parameters() if weight.requires_grad}
        self._settings, self._ranks = settings, ranks
        on_gpu = ranks.device.type == "cuda"
        self._adam = torch.optim.AdamW(
            self.weights.values(), learning_rate, weight_decay=0.05, fused=on_gpu or None
        )
        self.scaler = torch.amp.GradScaler(ranks.device.type, scale, enabled=settings.precision == "16")
        self.skipped = 0
        self.has_unfinished_step = False  # An error has left only some of the weights changed.

    def step(self) -> bool:
        """False if a gradient was not finite. After averaging, that holds on all ranks or on none."""
        weights = [weight for weight in self.weights.values() if weight.grad is not None]
        gradients: list[Any] = [weight.grad for weight in weights]
        self._ranks.average(gradients)
        self.scaler.unscale_(self._adam)
        norm = nn.utils.get_total_norm(gradients)
        if is_finite := bool(norm.isfinite()):
            self._clip(weights, norm)
            self._step()
        self.skipped += not is_finite
        self.scaler.update()
        self._adam.zero_grad()
        return is_finite

    def idle(self) -> None:
        """A step with no gradient. The weights decay and Adam counts it, which shapes later steps."""
        for weight in self.weights.values():
            weight.grad = torch.zeros_like(weight)
        self._step()
        self._adam.zero_grad()

    def moments(self) -> list[Tensor]:
        return [tensor for state in self._adam.state.values() for tensor in state.values()]

    def state_dict(self) -> dict[str, Any]:
        state = self._adam.state
        moments = {name: state[weight] for name, weight in self.weights.items() if weight in state}
        return {"moments": moments, "scaler": self.scaler.state_dict(), "skipped": self.skipped}

    def load_state_dict(self, saved: Mapping[str, Any]) -> None:
        """The learning rate stays this run's own."""
        moments = {
            index: {
                key: tensor.clone() for key, tensor in saved["moments"][name].items()
            }  # off the mapped file
            for index, name in enumerate(self.weights)
            if name in saved["moments"]
        }
        self._adam.load_state_dict(self._adam.state_dict() | {"state": moments})
        if saved["scaler"]:
            self.scaler.load_state_dict(saved["scaler"])
        self.skipped = saved["skipped"]

    def _step(self) -> None:
        self.has_unfinished_step = True
        self._adam.step()
        self.has_unfinished_step = False

    def _clip(self, weights: list[Any], norm: Tensor) -> None:
        limit = self._settings.gradient_clip_val
        if limit and self._settings.gradient_clip_algorithm == "value":
            nn.utils.clip_grad_value_(weights, limit)
        elif limit:
            nn.utils.clip_grads_with_norm_(weights, limit, norm)
