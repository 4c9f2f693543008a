"""The IP-Adapter of Stable Diffusion 3."""

import copy

import pytest
import tiny_pipelines
from diffusers.models.attention_processor import SD3IPAdapterJointAttnProcessor2_0
from diffusers.models.embeddings import IPAdapterTimeImageProjection
from tiny_generations import latents_of
from tiny_models import Twins, noise, seeded

import surestep
from surestep.utils.metrics import distance

pytestmark = pytest.mark.usefixtures("cpu_graphs")
SMALL = (2, 4, 4)
IMAGES = {"joint_attention_kwargs": {"ip_adapter_image_embeds": noise(2, 5, 10)}}


def load_adapter(model):
    width, head_dim = model.inner_dim, model.config.attention_head_dim
    adapter = seeded(
        SD3IPAdapterJointAttnProcessor2_0,
        hidden_size=width,
        ip_hidden_states_dim=width,
        head_dim=head_dim,
        timesteps_emb_dim=16,
    )
    for seed, norm in enumerate((adapter.norm_q, adapter.norm_k, adapter.norm_ip_k)):
        norm.weight.add_(0.5 * noise(head_dim, seed=seed))
    adapter.to(model.device, model.dtype)
    model.set_attn_processor({name: copy.deepcopy(adapter) for name in model.attn_processors})
    sizes = {"embed_dim": 10, "hidden_dim": 16, "dim_head": 8, "heads": 2, "depth": 1, "num_queries": 3}
    model.image_proj = seeded(IPAdapterTimeImageProjection, output_dim=width, **sizes).to(
        model.device, model.dtype
    )


def adapted_twins(name, *args, **options):
    twins = Twins(name, *args, **options)
    for model in (twins.plain, twins.fast):
        load_adapter(model)
    return twins


def test_the_pipeline_follows_the_strength(device):
    plain = tiny_pipelines.sd3().to(device)
    load_adapter(plain.transformer)
    fast, results = surestep.accelerate(copy.deepcopy(plain), strict=True), []
    settings = {"ip_adapter_image_embeds": noise(2, 5, 10).to(device)}
    for strength in (1.0, 0.4, 0):
        for pipe in (plain, fast):
            pipe.set_ip_adapter_scale(strength)
        results.append(latents_of(plain, 2, **settings))
        assert distance(latents_of(fast, 2, **settings), results[-1]) < 1e-5
    assert all(distance(other, results[0]) > 1e-3 for other in results[1:])
    report = surestep.report(fast).parts["transformer"]
    assert (report.fast_calls, report.graphs_captured, report.fallbacks) == (6, 3, [])


def test_dual_attention_with_an_image_and_without(device):
    twins = adapted_twins("sd3.5", device)
    assert distance(twins.agree(SMALL, calls=3, **IMAGES), twins.agree(SMALL)) > 1e-3
    assert (twins.report.fast_calls, twins.report.fallbacks) == (4, [])


@pytest.mark.parametrize("layer", ["norm_ip", "to_v_ip", "norm_q", "norm_ip_k"])
def test_a_hook_fires(layer, device):
    twins = adapted_twins("sd3", device, strict=False)
    before = twins.agree(SMALL, calls=2, **IMAGES)
    for model in (twins.plain, twins.fast):
        adapter = model.transformer_blocks[0].attn.processor
        adapter.get_submodule(layer).register_forward_hook(lambda *given: 3 * given[2])
    assert distance(twins.agree(SMALL, **IMAGES), before) > 1e-4 and twins.report.plain_calls == 0
