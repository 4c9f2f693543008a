"""diffusers' pipelines with DeepCache's arguments, on surestep's step cache."""

import inspect
from operator import attrgetter
from typing import Any

import diffusers

from surestep_onediff.deep_cache import caching, dense_steps, depth_of, uniform_steps


def _with_full_signature(cls: type) -> Any:
    """Scripts look in a pipeline's signature for arguments such as `callback_on_step_end`."""
    own, inherited = cls.__call__, cls.__bases__[-1].__call__

    def call(self: Any, *args: Any, **kwargs: Any) -> Any:
        return own(self, *args, **kwargs)

    added = [each for each in inspect.signature(own).parameters.values() if each.kind is each.KEYWORD_ONLY]
    parameters = sorted([*inspect.signature(inherited).parameters.values(), *added], key=attrgetter("kind"))
    call.__signature__ = inspect.Signature(parameters)  # type: ignore[attr-defined]
    cls.__call__ = call  # type: ignore[method-assign]
    return cls


class _WithFastUNet:
    unet: Any

    @property
    def fast_unet(self) -> Any:
        """The UNet runs its shallow path itself. Scripts compile this and assign it back."""
        return self.unet

    @fast_unet.setter
    def fast_unet(self, compiled: Any) -> None:
        pass


class _ForImages(_WithFastUNet):
    def __call__(
        self,
        *args: Any,
        cache_interval: int = 1,
        cache_layer_id: int | None = None,
        cache_block_id: int | None = None,
        uniform: bool = True,
        pow: float | None = None,
        center: int | None = None,
        **kwargs: Any,
    ) -> Any:
        run = super().__call__  # type: ignore[misc]
        if cache_interval == 1:
            return run(*args, **kwargs)
        is_full = uniform_steps(cache_interval)
        if not uniform:
            given = inspect.signature(run).bind(*args, **kwargs)
            given.apply_defaults()
            own = given.arguments.get("timesteps") or given.arguments.get("sigmas")
            steps = len(own) if own else given.arguments["num_inference_steps"]
            is_full = dense_steps(steps, cache_interval, center, pow).__contains__
        with caching(self.unet, is_full, depth_of(self.unet, cache_layer_id or 0, cache_block_id or 0)):
            return run(*args, **kwargs)


@_with_full_signature
class StableDiffusionPipeline(_ForImages, diffusers.StableDiffusionPipeline):
    pass


@_with_full_signature
class StableDiffusionXLPipeline(_ForImages, diffusers.StableDiffusionXLPipeline):
    pass


@_with_full_signature
class StableVideoDiffusionPipeline(_WithFastUNet, diffusers.StableVideoDiffusionPipeline):
    def __call__(
        self, *args: Any, cache_interval: int = 1, cache_branch: int | None = None, **kwargs: Any
    ) -> Any:
        if cache_interval == 1:
            return super().__call__(*args, **kwargs)
        level, layer = divmod(cache_branch or 0, len(self.unet.down_blocks[0].resnets) + 1)
        with caching(self.unet, uniform_steps(cache_interval), depth_of(self.unet, level, layer)):
            return super().__call__(*args, **kwargs)


def disable_deep_cache_pipeline() -> None:
    """There is nothing to undo: importing this module does not patch diffusers."""
