"""`tune`, and profiles in use."""

import itertools
import json
import math
import pickle
from dataclasses import replace

import numpy as np
import pytest
import tiny_pipelines
import torch
from PIL import Image

import surestep
from surestep.runtime import placement, quantizing
from surestep.runtime.attachment import denoisers_of
from surestep.runtime.profile import Profile, TunedModel, as_profile
from surestep.tuning import images, runs, tuner

STEPS = 8


def draw(pipe, steps=STEPS):
    settings = {"height": 16, "width": 16, "num_inference_steps": steps, "output_type": "pt"}
    return pipe("a cat", generator=torch.Generator().manual_seed(0), **settings).images


def psnr(result, expected):
    return -10 * (result - expected).square().mean().log10().item()


def cached_calls(pipe):
    return sum(engine.stats.cached_calls for _, engine in denoisers_of(pipe).values())


def profile_for(pipe, full_steps=(0, 1, 5)):
    model = replace(TunedModel.of(pipe.transformer), steps=STEPS, full_steps=full_steps)
    return Profile(None, {"transformer": model}, STEPS, 30.0, 31.0, 1.0, 2.0, "a CPU")


@pytest.fixture
def flux():
    return tiny_pipelines.flux()


@pytest.mark.parametrize(("name", "denoiser"), [("flux", "transformer"), ("sd", "unet")])
def test_a_saved_profile_gives_the_psnr_that_it_states(name, denoiser, device, tmp_path, monkeypatch):
    monkeypatch.setattr(runs, "perf_counter", itertools.count().__next__)  # Load must not end the search.
    pipe = getattr(tiny_pipelines, name)().to(device)
    exact = draw(surestep.accelerate(pipe))
    bound = psnr(draw(surestep.accelerate(pipe, step_cache=2)), exact) - 3
    profile = surestep.tune(pipe, draw, min_psnr=bound)
    assert denoisers_of(pipe)[denoiser][1].options.step_cache == 2
    profile.save(tmp_path / "profile.json")
    assert as_profile(tmp_path / "profile.json") == profile
    surestep.accelerate(surestep.restore(pipe), profile=tmp_path / "profile.json")
    assert bound <= psnr(draw(pipe), exact) == pytest.approx(profile.psnr, abs=0.1)
    assert cached_calls(pipe) == STEPS - len(profile.models[denoiser].full_steps) >= 4
    assert f"{profile.psnr:.1f} dB" in str(profile)


def test_if_nothing_meets_the_bound_the_answer_is_the_exact_path(flux):
    profile = surestep.tune(flux, lambda pipe: draw(pipe, 3), min_psnr=300)
    assert profile.is_exact and "exact path" in str(profile) and not denoisers_of(flux)
    draw(surestep.accelerate(flux, profile=profile))
    assert cached_calls(flux) == 0 and surestep.report(flux).fast_calls


@pytest.mark.parametrize(("gain", "bound", "chosen"), [(2, 20, "int8"), (1, 20, None), (2, 300, None)])
def test_quantization_is_chosen_if_it_is_faster_within_the_bound(gain, bound, chosen, flux, monkeypatch):
    clock = [0.0]

    def timed_draw(pipe):
        clock[0] += 1 / gain if denoisers_of(pipe)["transformer"][1].options.quantize else 1
        return draw(pipe, 1)

    monkeypatch.setattr(runs, "perf_counter", lambda: clock[0])
    monkeypatch.setattr(quantizing, "has_int8_matmuls", lambda *args: True)
    profile = surestep.tune(flux, timed_draw, min_psnr=bound)
    assert profile.quantize == chosen and (profile.psnr is None) == (chosen is None)
    assert ("stored in INT8" in str(surestep.report(surestep.accelerate(flux, profile=profile)))) == bool(
        chosen
    )


@pytest.mark.parametrize(("gain", "bound", "chosen"), [(2, 20, "8bit"), (1, 20, "exact"), (2, 300, "exact")])
def test_8_bit_attention_is_chosen_if_it_is_faster_within_the_bound(gain, bound, chosen, flux, monkeypatch):
    clock = [0.0]

    def timed_draw(pipe):
        clock[0] += 1 / gain if denoisers_of(pipe)["transformer"][1].options.attention == "8bit" else 1
        return draw(pipe, 1)

    monkeypatch.setattr(runs, "perf_counter", lambda: clock[0])
    monkeypatch.setattr(tuner, "has_attention_kernel", lambda *args: True)
    profile = surestep.tune(flux, timed_draw, min_psnr=bound)
    assert profile.attention == chosen and profile.is_exact == (profile.psnr is None) == (chosen == "exact")


def test_a_budget_of_vram_outlasts_tuning(flux, simulated_gpu):
    def placed_draw(pipe):
        assert placement.is_placed(pipe.transformer)
        return draw(pipe, 2)

    surestep.tune(surestep.accelerate(flux, vram="1GiB", ignore="vae"), placed_draw, min_psnr=10)
    assert placement.is_placed(flux.transformer) and not surestep.report(flux).parts["vae"].blocks_fast


@pytest.mark.parametrize(
    ("bad_draw", "message"),
    [
        (lambda pipe: torch.rand(1, 3, 8, 8), "fixed seed"),
        (lambda pipe: None, "not a NoneType"),
        (lambda pipe: [], "no images"),
        (lambda pipe: torch.full((3, 8, 8), 200.0), "0 to 1"),
        ("a cat", "a function"),
    ],
)
def test_a_bad_draw_is_refused_and_leaves_the_pipeline_alone(bad_draw, message, flux):
    with pytest.raises(surestep.SurestepError, match=message):
        surestep.tune(flux, bad_draw, min_psnr=30)
    assert not denoisers_of(flux)


@pytest.mark.parametrize("bound", [0, math.nan, "32", True])
def test_a_bad_bound_is_refused(bound):
    with pytest.raises(surestep.SurestepError, match="min_psnr"):
        surestep.tune(None, draw, min_psnr=bound)


def test_pil_images_arrays_and_tensors_score_alike():
    dark, light = (np.full((4, 4, 3), level, np.uint8) for level in (51, 102))
    for form in (Image.fromarray, lambda x: x, lambda x: x / 255, lambda x: [[torch.from_numpy(x / 255)]]):
        found = images.psnr(images.pixels_of(form(dark)), images.pixels_of(form(light)))
        assert found == pytest.approx(-20 * math.log10(0.2))


def test_with_another_number_of_steps_it_warns_and_runs_them_all(flux):
    exact = draw(surestep.accelerate(flux), 5)
    with pytest.warns(UserWarning, match="tuned for 8 steps, not 5"):
        assert torch.equal(draw(surestep.accelerate(flux, profile=profile_for(flux)), 5), exact)
    draw(flux)
    assert cached_calls(flux) == 5


@pytest.mark.filterwarnings("error:surestep")
def test_another_model_warns_but_another_dtype_does_not(flux):
    profile = profile_for(flux)
    surestep.accelerate(flux.to(torch.bfloat16), profile=profile)
    for weight in flux.transformer.parameters():
        weight.data.mul_(1.1)
    with pytest.warns(UserWarning, match="transformer has other weights"):
        surestep.accelerate(flux, profile=profile)
    with pytest.warns(UserWarning, match="there is no transformer, and unet was not tuned"):
        surestep.accelerate(tiny_pipelines.sd(), profile=profile)


def test_a_pickle_keeps_the_profile(flux):
    expected = draw(surestep.accelerate(flux, profile=profile_for(flux)))
    flux.transformer = pickle.loads(pickle.dumps(flux.transformer))
    assert torch.equal(draw(flux), expected) and cached_calls(flux) == 5


def test_a_keyword_beside_a_profile_wins(flux, tmp_path):
    replace(profile_for(flux), quantize="fp8", attention="8bit").save(path := tmp_path / "profile.json")
    keywords = {"quantize": "int8", "attention": "exact", "step_cache": 2}
    results = [draw(surestep.accelerate(flux, profile=path))]
    assert "attention runs in FP8" in str(surestep.report(flux))
    for name, value in keywords.items():
        results.append(draw(surestep.accelerate(flux, profile=path, **{name: value})))
        assert not torch.equal(results[0], results[-1])
    expected = draw(surestep.accelerate(flux, **keywords))
    assert torch.equal(draw(surestep.accelerate(flux, profile=path, **keywords)), expected)


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_profile_that_an_editor_has_saved_opens(encoding, flux, tmp_path):
    profile, path = profile_for(flux), tmp_path / "profile.json"
    profile.save(path)
    path.write_text(path.read_text(), encoding=encoding, newline="\r\n")
    assert as_profile(path) == profile


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"format": 99}, "install a newer surestep"),
        ({"quantize": "int4"}, "int4"),
        ({"attention": "4bit"}, "4bit"),
        ({"models": []}, "damaged"),
        ({"models": {"unet": {"steps": 4, "full_steps": [1, 2]}}}, "must hold 0"),
    ],
)
def test_a_bad_profile_is_refused(change, message, flux, tmp_path):
    profile_for(flux).save(path := tmp_path / "profile.json")
    path.write_text(json.dumps(json.loads(path.read_bytes()) | change))
    with pytest.raises(surestep.SurestepError, match=message):
        surestep.accelerate(flux, profile=path)


@pytest.mark.filterwarnings("error:surestep")
def test_step_cache_warns_if_it_leaves_fewer_than_three_full_steps(flux):
    draw(surestep.accelerate(flux, step_cache=3), 7)
    with pytest.warns(UserWarning, match="only 2 of 6 steps"):
        draw(flux, 6)
