"""FLUX's IP-Adapter, which Chroma shares."""

import copy

import diffusers
import pytest
import tiny_pipelines
import torch
from diffusers.models import attention_dispatch
from diffusers.models.transformers.transformer_flux import FluxIPAdapterAttnProcessor
from tiny_generations import latents_of
from tiny_models import Twins, noise

import surestep
from surestep.utils.metrics import distance

pytestmark = pytest.mark.usefixtures("cpu_graphs")
SMALL = (2, 4, 4)
# The second adapter is given two images.
IMAGES = {"joint_attention_kwargs": {"ip_adapter_image_embeds": [noise(2, 1, 10), noise(2, 2, 10)]}}


def load_adapters(model, count=2):
    def weights(seed):
        width = model.config.joint_attention_dim
        projection = {"proj.weight": noise(4 * width, 10, seed=seed), "proj.bias": noise(4 * width)}
        projection |= {"norm.weight": 1 + 0.1 * noise(width), "norm.bias": 0.1 * noise(width)}
        layers = {}
        for block in range(model.config.num_layers):
            for letter in "kv":
                own = seed + 10 * block + ord(letter)
                layers[f"{block}.to_{letter}_ip.weight"] = 0.2 * noise(model.inner_dim, width, seed=own)
                layers[f"{block}.to_{letter}_ip.bias"] = 0.2 * noise(model.inner_dim, seed=own)
        return {"image_proj": projection, "ip_adapter": layers}

    model._load_ip_adapter_weights([weights(seed) for seed in range(count)])


def adapted_twins(name, *args, **options):
    twins = Twins(name, *args, **options)
    for model in (twins.plain, twins.fast):
        load_adapters(model)
    return twins


def assert_follows(twins, change):
    before = twins.agree(SMALL, calls=3, **IMAGES)
    for model in (twins.plain, twins.fast):
        change(model.transformer_blocks[0].attn)
    assert distance(twins.agree(SMALL, calls=3, **IMAGES), before) > 1e-3


def weaken(attn):
    attn.processor.scale[1] = 0.2


def test_the_pipeline_follows_the_strength_with_true_cfg(device):
    plain = tiny_pipelines.flux().to(device)
    fast = surestep.accelerate(copy.deepcopy(plain), strict=True)
    settings = {
        "ip_adapter_image_embeds": [noise(1, 1, 10)],
        "true_cfg_scale": 2.0,
        "negative_prompt": "a dog",
    }
    settings["negative_ip_adapter_image_embeds"] = [torch.zeros(1, 1, 10)]
    results = []
    for pipe in (plain, fast):
        load_adapters(pipe.transformer, 1)
    for strength in (1.0, 0.4, 0):
        for pipe in (plain, fast):
            pipe.set_ip_adapter_scale(strength)
        results.append(latents_of(plain, 2, **settings))
        assert distance(latents_of(fast, 2, **settings), results[-1]) < 1e-5
    assert all(distance(other, results[0]) > 1e-3 for other in results[1:])
    report = surestep.report(fast).parts["transformer"]
    assert (report.fast_calls, report.fallbacks) == (12, [])
    assert report.graphs_captured == 1


@pytest.mark.parametrize("name", ["flux", "chroma"])
def test_two_adapters_stay_fast(name, device):
    twins = adapted_twins(name, device)
    assert_follows(twins, weaken)
    assert (twins.report.plain_calls, twins.report.fallbacks) == (0, [])
    assert twins.report.graphs_captured == 1


def test_a_processor_declared_capturable_follows_its_strength(device):
    twins = adapted_twins("flux", device)
    surestep.accelerate(twins.fast, strict=True, capturable=[FluxIPAdapterAttnProcessor])
    assert_follows(twins, weaken)
    assert_follows(twins, lambda attn: setattr(attn.processor, "scale", [0.1, 2.0]))


def test_a_strength_for_each_token(device):
    strengths = [noise(16, 1).to(device), 1.0]
    twins = adapted_twins("flux", device)
    assert_follows(twins, lambda attn: setattr(attn.processor, "scale", strengths))
    assert twins.report.plain_calls == 0


@pytest.mark.parametrize("layer", ["", "processor.to_v_ip.0"])
def test_a_hook_fires(layer, device):
    def double(module, args, output):
        return (*output[:2], 2 * output[2]) if isinstance(output, tuple) else 2 * output

    twins = adapted_twins("flux", device, strict=False)
    assert_follows(twins, lambda attn: attn.get_submodule(layer).register_forward_hook(double))


def test_the_adapter_takes_the_users_back_end(device, monkeypatch):
    backends, key = attention_dispatch._AttentionBackendRegistry._backends, "_native_math"
    own = backends[key]
    monkeypatch.setitem(backends, key, lambda **kwargs: 2 * own(**kwargs))
    twins = adapted_twins("flux", device)
    before = twins.agree(SMALL, **IMAGES)
    with diffusers.attention_backend(key):
        assert distance(twins.agree(SMALL, **IMAGES), before) > 1e-3


def test_it_runs_on_our_kernels(kernel_device, launches, monkeypatch):
    if kernel_device.type == "cpu":
        monkeypatch.setattr("surestep.runtime.guards.probe.failing", lambda *_: {})
    adapted_twins("flux", kernel_device, torch.float16).agree((2, 1, 2), **IMAGES)
    assert {"attention", "head_norm"} <= set(launches)
