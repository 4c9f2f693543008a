"""The step cache of transformers."""

from dataclasses import replace

import diffusers
import pytest
import tiny_pipelines
import torch
from diffusers.hooks import apply_taylorseer_cache, hooks
from tiny_generations import latents_of

import surestep
from surestep.utils.metrics import distance

# With -1 it runs whole at steps 0, 3, 6 and so on.
LITE = diffusers.TaylorSeerCacheConfig(
    cache_interval=3, disable_cache_before_step=-1, taylor_factors_dtype=torch.float32, use_lite_mode=True
)


@pytest.mark.parametrize(
    ("name", "settings", "reused"),
    [
        ("flux", {}, [5]),
        ("flux", {"negative_prompt": "a dog", "true_cfg_scale": 3.0}, [10]),
        ("sd3", {}, [5]),
        ("cogvideox", {}, [5]),
        ("wan", {}, [2, 8]),
    ],
)
def test_it_is_diffusers_taylorseer_in_lite_mode(name, settings, reused, device):
    plain, fast = (getattr(tiny_pipelines, name)().to(device) for _ in range(2))
    if name == "wan":
        for pipe in (plain, fast):
            pipe.register_to_config(boundary_ratio=0.8)
    exact = latents_of(plain, 8, **settings)
    parts = [part for part in ("transformer", "transformer_2") if hasattr(plain, part)]
    if name == "sd3":  # It has no `enable_cache`, and its last block returns a None that lite mode trips on.
        apply_taylorseer_cache(
            plain.transformer, replace(LITE, use_lite_mode=False, cache_identifiers=["proj_out"])
        )
        if hasattr(hooks, "CacheContext"):
            hooks._set_cache_context(plain.transformer, hooks.CacheContext("both"))
        else:  # Before diffusers 0.41.
            hooks.HookRegistry.check_if_exists_or_initialize(plain.transformer)._set_context("both")
    else:
        for part in parts:
            getattr(plain, part).enable_cache(LITE)
    expected = latents_of(plain, 8, **settings)
    surestep.accelerate(fast, step_cache=3, strict=True)
    assert distance(latents_of(fast, 8, **settings), expected) < 1e-5 < 1e-3 < distance(exact, expected)
    for part, count in zip(parts, reused, strict=True):
        assert f"calls from the step cache: {count}" in str(surestep.report(fast).parts[part])
    assert distance(latents_of(surestep.restore(fast), 8, **settings), exact) < 1e-5


def test_it_gives_way_to_a_cache_that_the_user_has_enabled():
    plain, fast = tiny_pipelines.flux(), surestep.accelerate(tiny_pipelines.flux(), step_cache=2)
    exact = latents_of(plain)
    for pipe in (plain, fast):
        pipe.transformer.enable_cache(diffusers.FirstBlockCacheConfig(threshold=10.0))
    expected = latents_of(plain)
    assert distance(latents_of(fast), expected) < 1e-5 < 1e-3 < distance(exact, expected)
    assert "no step cache: it has one of diffusers' caches" in str(surestep.report(fast))


def test_a_forecast_that_overflows_is_not_used():
    class Steep(torch.nn.Module):
        _repeated_blocks = ("Nothing",)

        def forward(self, sample, timestep):
            return sample * (6e4 if timestep < 9 else -6e4)

    class Loop:
        components = ()

        def __call__(self):
            return [model(torch.ones(1, 1, 1).half(), timestep).item() for timestep in (9, 8, 7, 6)]

    with pytest.warns(UserWarning, match="gets no speed-up"):
        model = surestep.accelerate(Steep(), step_cache=2, strict=True)
    assert Loop()() == [-6e4, -6e4, 6e4, 6e4]
    assert surestep.report(model).plain_calls == 3
