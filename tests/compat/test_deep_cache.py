import inspect
import json
from itertools import pairwise

import diffusers
import pytest
import tiny_pipelines
import torch
from deep_cache_oracle import cache_by_hooks, every
from hypothesis import given, settings
from hypothesis import strategies as st
from PIL import Image

from onediff.infer_compiler import oneflow_compile
from onediffx import compile_pipe, deep_cache
from surestep.runtime.support import why_unsupported
from surestep.utils.metrics import distance
from surestep_onediff.deep_cache import dense_steps


def draw(pipe, **arguments):
    is_video = isinstance(pipe, diffusers.StableVideoDiffusionPipeline)
    subject = Image.radial_gradient("L").convert("RGB") if is_video else "a cat"
    arguments |= {"height": 16, "width": 16, "num_inference_steps": 6, "output_type": "latent"}
    return pipe(subject, generator=torch.Generator().manual_seed(0), **arguments)[0]


def cached_form_of(plain, folder):
    plain.save_pretrained(folder)
    pipe = getattr(deep_cache, type(plain).__name__).from_pretrained(folder)
    pipe.set_progress_bar_config(disable=True)
    return pipe


def compile_both_unets(pipe):
    pipe.unet, pipe.fast_unet = oneflow_compile(pipe.unet), oneflow_compile(pipe.fast_unet)


@pytest.mark.parametrize(
    ("name", "prepare", "arguments", "is_full", "depth"),
    [
        ("sd", compile_both_unets, {"cache_layer_id": 0, "cache_block_id": 0}, every(3), 1),
        ("sd", id, {"cache_layer_id": 0, "cache_block_id": 1}, every(3), 2),
        ("sdxl", compile_pipe, {"cache_layer_id": 1, "cache_block_id": 0}, every(3), 3),
        ("sdxl", id, {"uniform": False, "pow": 1.4, "center": 5}, {0, 4}.__contains__, 1),
        ("svd", compile_pipe, {"cache_branch": 0}, every(3), 1),
        ("svd", id, {"cache_branch": 2}, every(3), 3),
    ],
)
def test_the_arguments_choose_the_steps_and_the_cut(name, prepare, arguments, is_full, depth, tmp_path):
    plain = getattr(tiny_pipelines, name)()
    prepare(pipe := cached_form_of(plain, tmp_path))
    exact = draw(plain)
    cache_by_hooks(plain.unet, is_full, depth)
    expected = draw(plain)
    assert distance(expected, exact) > 1e-4
    # An old stack is left as it is.
    assert (
        distance(draw(pipe, cache_interval=3, **arguments), exact if why_unsupported() else expected) < 1e-5
    )
    assert distance(draw(pipe), exact) < 1e-5


@pytest.mark.parametrize(
    ("arguments", "saying"),
    [
        ({"cache_interval": 0}, "at least 1"),
        ({"cache_interval": 2, "cache_layer_id": 2}, "no block 0 in level 2"),
        ({"cache_interval": 2, "cache_block_id": -1}, "no block -1"),
        ({"cache_interval": 2, "uniform": False}, "needs pow"),
        ({"cache_interval": 2, "uniform": False, "pow": 1.0, "center": 3}, "no pow above 1"),
    ],
)
def test_arguments_that_fit_nothing_are_refused(arguments, saying):
    with pytest.raises(ValueError, match=saying):
        draw(deep_cache.StableDiffusionPipeline(**tiny_pipelines.sd().components), **arguments)


@pytest.mark.parametrize("name", ["StableDiffusion", "StableDiffusionXL", "StableVideoDiffusion"])
def test_the_signature_shows_diffusers_arguments_too(name):
    ours, theirs = (
        inspect.signature(getattr(home, f"{name}Pipeline").__call__) for home in (deep_cache, diffusers)
    )
    assert {"callback_on_step_end", "cache_interval", *theirs.parameters} <= ours.parameters.keys()


@settings(derandomize=True, database=None, deadline=None)
@given(st.integers(20, 100), st.integers(3, 10), st.floats(0, 1), st.floats(1.1, 2))
def test_dense_steps_are_as_many_as_uniform_ones(steps, interval, place, power):
    chosen = dense_steps(steps, interval, round(place * steps), power)
    assert len(chosen) == len(range(0, steps, interval)) and 0 in chosen and chosen <= set(range(steps))


def test_dense_steps_crowd_around_the_center():
    chosen = sorted(dense_steps(50, 5, 15, 1.4))
    gaps = {step: after - step for step, after in pairwise(chosen)}
    assert abs(min(gaps, key=gaps.get) - 15) <= 5 and max(gaps.values()) >= 2 * min(gaps.values())


def test_it_saves_as_diffusers_pipeline_and_patches_nothing(tmp_path, recwarn):
    pipe = compile_pipe(cached_form_of(tiny_pipelines.sd(), tmp_path / "first"), ignores=["unet"])
    assert not [warning for warning in recwarn if "fast_unet" in str(warning.message)]
    pipe.save_pretrained(tmp_path / "second")
    assert "fast_unet" not in json.loads((tmp_path / "second" / "model_index.json").read_text())
    assert (
        type(diffusers.DiffusionPipeline.from_pretrained(tmp_path / "second"))
        is diffusers.StableDiffusionPipeline
    )
    deep_cache.disable_deep_cache_pipeline()
