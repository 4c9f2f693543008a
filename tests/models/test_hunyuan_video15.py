import diffusers
import pytest
import torch
from diffusers.models import attention_dispatch
from tiny_models import CASES, Twins, noise, seeded

import surestep
from surestep import ops
from surestep.utils.metrics import distance

NAME, SMALL = "hunyuan-video-1.5", (2, 4, 4)


def test_the_pipeline_with_unequal_prompts_and_true_cfg(device):
    vae = seeded(
        diffusers.AutoencoderKLHunyuanVideo15,
        latent_channels=4,
        block_out_channels=(16, 16),
        layers_per_block=1,
        spatial_compression_ratio=2,
        temporal_compression_ratio=2,
    )
    pipe = diffusers.HunyuanVideo15Pipeline(
        transformer=CASES[NAME].build(),
        vae=vae,
        scheduler=diffusers.FlowMatchEulerDiscreteScheduler(),
        guider=diffusers.ClassifierFreeGuidance(guidance_scale=3.0),
        **dict.fromkeys(("text_encoder", "tokenizer", "text_encoder_2", "tokenizer_2")),
    ).to(device)
    pipe.set_progress_bar_config(disable=True)
    prompts = {}
    for seed, side in enumerate(("", "negative_")):
        prompts[f"{side}prompt_embeds"] = noise(2, 7, 24, seed=seed)
        prompts[f"{side}prompt_embeds_mask"] = torch.ones(2, 7).tril(3 - 3 * seed)
        prompts[f"{side}prompt_embeds_2"] = noise(2, 4, 12, seed=seed)
        prompts[f"{side}prompt_embeds_mask_2"] = torch.ones(2, 4).tril(-1)

    def generate():
        settings = {"height": 8, "width": 8, "num_frames": 3, "num_inference_steps": 2}
        return pipe(**prompts, **settings, generator=torch.Generator().manual_seed(0), output_type="latent")[
            0
        ]

    expected = generate()
    surestep.accelerate(pipe.transformer, strict=True)
    assert distance(generate(), expected) < 1e-5
    report = surestep.report(pipe.transformer)
    assert (report.fast_calls, report.blocks_fast, report.fallbacks) == (4, 2, [])


@pytest.mark.parametrize("samples", [1, 3])
def test_padding_is_left_out_without_a_mask(samples, device, monkeypatch):
    twins, size = Twins(NAME, device), (samples, 4, 4)
    monkeypatch.delattr(ops, "masked_attention")
    before = twins.agree(size)
    for changes in (
        {"encoder_attention_mask": torch.ones(samples, 7)},
        {"image_embeds": torch.zeros(samples, 3, 8)},  # From text alone.
    ):
        assert distance(twins.agree(size, **changes), before) > 1e-4
    assert (twins.report.fast_calls, twins.report.fallbacks) == (3, [])


def test_a_hook_sees_diffusers_values_in_the_padding():
    twins, seen = Twins(NAME, strict=False), []
    for model in (twins.plain, twins.fast):
        model.transformer_blocks[1].register_forward_hook(lambda _, args, output: seen.append(output[1]))
    twins.agree(SMALL)
    assert distance(*seen) < 1e-5 and twins.report.fast_calls == 1


def test_padding_that_does_not_come_last(device):
    def flip_mask(block, args):
        return *args[:3], args[3].flip(1), *args[4:]

    twins = Twins(NAME, device, strict=False)
    twins.follow(lambda model: model.transformer_blocks[1].register_forward_pre_hook(flip_mask), size=SMALL)
    assert twins.report.plain_calls == 0


def test_another_back_end_gets_diffusers_mask(device, monkeypatch):
    backends, key, masks = attention_dispatch._AttentionBackendRegistry._backends, "_native_math", []
    own = backends[key]

    def doubled(**kwargs):
        masks.append(kwargs["attn_mask"])
        return 2 * own(**kwargs)

    monkeypatch.setitem(backends, key, doubled)
    twins = Twins(NAME, device)
    before = twins.agree(SMALL)
    with diffusers.attention_backend(key):
        assert distance(twins.agree(SMALL), before) > 1e-3
    assert len(masks) == 4 and torch.equal(masks[0], masks[3])
    assert (twins.report.fast_calls, twins.report.fallbacks) == (2, [])
