"""Cut a UNet below its outermost layers, as in DeepCache (Ma, Fang and Wang, 2023).

The model's own forward still runs, on stand-ins for its lists of blocks. So embeddings, masks, adapters and
hooks work as they do without the cut.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from torch import Tensor, nn

from surestep.models import spec_for
from surestep.runtime.dispatch import can_patch, detoured, patch, run_block
from surestep.runtime.guards.opaque import why_altered
from surestep.utils.arguments import Constant
from surestep.utils.names import is_within
from surestep.utils.reasons import IGNORED, REPLACED
from surestep.utils.signatures import argument_names, by_name

# The argument that carries the deep features, channels last.
FEATURES = "_surestep_features"
# Each of their layers gives or takes one skip connection, and so does a downsampler.
_REGULAR_BLOCKS = {
    *(
        f"{prefix}{way}Block2D"
        for prefix in ("", "Attn", "CrossAttn", "SimpleCrossAttn")
        for way in ("Down", "Up")
    ),
    *(
        f"{prefix}{way}Block{suffix}"
        for prefix in ("", "CrossAttn")
        for way in ("Down", "Up")
        for suffix in ("SpatioTemporal", "Motion")
    ),
    *("ResnetDownsampleBlock2D", "ResnetUpsampleBlock2D"),
}


@dataclass(frozen=True)
class StepCacheCut(Constant):
    """Runs in place of a model's forward. `depth` counts the layers after `conv_in` that lie above the cut.

    A UNet that is given no deep features runs in full, and returns them beside its output.
    """

    depth: int

    def __call__(self, model: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        named = by_name(model, args, kwargs)
        features = named.pop(FEATURES, None)
        if _is_controlnet(model):
            outer = {"down_blocks": _outer_down_blocks(model, self.depth), "controlnet_mid_block": _skipped}
            return _run_with(model, named, mid_block=None, **outer)
        if features is None:
            return self._run_full(model, named)
        return self._run_cached(model, named, features.permute(0, 3, 1, 2))

    def _run_full(self, model: Any, named: dict[str, Any]) -> tuple[Any, Tensor]:
        level, start = _up_cut(model, self.depth)
        block, kept = model.up_blocks[level], []

        def run_in_two(*args: Any, **kwargs: Any) -> Tensor:
            own = by_name(block, args, kwargs)
            if start:
                inner = _some_layers(block, slice(start), resamples=False)
                own["hidden_states"] = run_block(block, (), own, inner)
                own["res_hidden_states_tuple"] = own["res_hidden_states_tuple"][:-start]
            kept.append(own["hidden_states"].permute(0, 2, 3, 1))
            return _run_from(block, start, own["hidden_states"], own)

        with detoured({block: run_in_two}):
            return _run_with(model, named), kept.pop()

    def _run_cached(self, model: Any, named: dict[str, Any], features: Tensor) -> Any:
        level, start = _up_cut(model, self.depth)
        block, *outer = model.up_blocks[level:]

        def run_on_features(*args: Any, **kwargs: Any) -> Tensor:
            return _run_from(block, start, features, by_name(block, args, kwargs))

        return _run_with(
            model,
            named | _outer_residuals(model, named, self.depth),
            down_blocks=_outer_down_blocks(model, self.depth),
            mid_block=_skipped,
            up_blocks=[_StandIn(block, block.resnets[start:], run_on_features), *outer],
        )


def skipped_blocks(model: Any, depth: int) -> tuple[nn.Module, ...]:
    """Those that lie wholly below the cut."""
    inner_up = [] if _is_controlnet(model) else model.up_blocks[: _up_cut(model, depth)[0]]
    blocks = [*model.down_blocks[_down_cut(model, depth)[0] + 1 :], model.mid_block, *inner_up]
    return tuple(block for block in blocks if block is not None)


def prepare(model: Any, depth: int, ignored: tuple[str, ...]) -> str | None:
    """Patch the blocks that the cut goes through. Returns why that cannot be done."""
    if not spec_for(model).has_stock_forward(model):
        return "has a forward of its own"
    blocks = {
        f"{side}.{index}": block
        for side in ("down_blocks", "up_blocks")
        for index, block in enumerate(getattr(model, side, ()))
    }
    for name, block in blocks.items():
        if type(block).__name__ not in _REGULAR_BLOCKS:
            return f"cannot cut {name}, a {type(block).__name__}"
    if depth > sum(map(_skips_of, model.down_blocks)):
        return f"has fewer than {depth} layers on its way down"
    level, count = _down_cut(model, depth)
    names = [f"down_blocks.{level}"] if count else []
    if not _is_controlnet(model):
        names.append(f"up_blocks.{_up_cut(model, depth)[0]}")
    for name in names:
        block = blocks[name]
        if reason := IGNORED if is_within(name, ignored) else why_altered(block):
            return f"cannot cut {name}, which {reason}"
        if not can_patch(block):
            return f"cannot cut {name}, which {REPLACED}"
        patch(block)
    return None


class _Altered:
    """A model with other values for some attributes. Its methods still see the model itself."""

    def __init__(self, model: nn.Module, **attributes: Any) -> None:
        vars(self).update(attributes, _model=model)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._model, name)


class _StandIn:
    """Calls the block, so that its hooks fire, but with `run` in place of its forward."""

    def __init__(self, block: nn.Module, resnets: Any, run: Callable[..., Any]) -> None:
        self.has_cross_attention = getattr(block, "has_cross_attention", False)
        self.resnets, self._block, self._run = resnets, block, run

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        with detoured({self._block: self._run}):
            return self._block(*args, **kwargs)


def _is_controlnet(model: nn.Module) -> bool:
    return spec_for(model).role == "controlnet"


def _run_with(model: Any, named: dict[str, Any], **attributes: Any) -> Any:
    return type(model).forward(_Altered(model, **attributes), **named)


def _skipped(hidden_states: Tensor, *args: Any, **kwargs: Any) -> Tensor:
    return hidden_states


def _skips_of(down_block: Any) -> int:
    return len(down_block.resnets) + (down_block.downsamplers is not None)


def _down_cut(model: Any, depth: int) -> tuple[int, int]:
    """How many down-blocks lie wholly above the cut, and how many layers of the next."""
    for level, block in enumerate(model.down_blocks):
        if depth < _skips_of(block):
            return level, depth
        depth -= _skips_of(block)
    return len(model.down_blocks), 0


def _up_cut(model: Any, depth: int) -> tuple[int, int]:
    """The up-block that takes the deepest skip connection above the cut, and which of its layers does."""
    places = [(level, index) for level, up in enumerate(model.up_blocks) for index in range(len(up.resnets))]
    return places[-1 - depth]


def _outer_down_blocks(model: Any, depth: int) -> list[Any]:
    level, count = _down_cut(model, depth)
    blocks = list(model.down_blocks[:level])
    if count:
        block = model.down_blocks[level]
        outer = _some_layers(block, slice(count), resamples=False)
        blocks.append(
            _StandIn(block, outer.resnets, lambda *args, **kwargs: run_block(block, args, kwargs, outer))
        )
    return blocks


def _outer_residuals(model: Any, named: dict[str, Any], depth: int) -> dict[str, Any]:
    """A ControlNet's and a T2I-Adapter's, without those that enter below the cut."""
    changed: dict[str, Any] = {}
    adapters = ["down_intrablock_additional_residuals"]
    if named.get("mid_block_additional_residual") is not None:
        changed["mid_block_additional_residual"] = 0
    elif adapters[0] in argument_names(model):
        adapters.append("down_block_additional_residuals")  # Their deprecated name.
    # An adapter's enters after a block's last attention, or else after the whole block.
    level, count = _down_cut(model, depth)
    if count and getattr(model.down_blocks[level], "has_cross_attention", False):
        level += count == len(model.down_blocks[level].resnets)
    return changed | {name: named[name][:level] for name in adapters if named.get(name) is not None}


def _run_from(block: Any, start: int, features: Tensor, named: dict[str, Any]) -> Tensor:
    has_freeu = getattr(block, "b1", None)  # It writes into its input.
    named = named | {"hidden_states": features.clone() if has_freeu else features}
    return run_block(block, (), named, _some_layers(block, slice(start, None), resamples=True))


def _some_layers(block: Any, layers: slice, resamples: bool) -> Any:
    """A block of the same class, over the same modules."""
    modules = dict(block._modules)
    for name in modules.keys() & {"resnets", "attentions", "motion_modules"}:
        modules[name] = list(modules[name])[layers]
    if not resamples:
        modules |= dict.fromkeys(modules.keys() & {"downsamplers", "upsamplers"})
    part = object.__new__(type(block))
    vars(part).update(vars(block), _modules=modules)
    return part
