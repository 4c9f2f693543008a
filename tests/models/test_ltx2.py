"""LTX-2's pipelines, and the variants and inputs that only it has."""

import copy
import inspect

import diffusers
import pytest
import torch
from seeding import noise, seeded
from tiny_case import ltx2_class
from tiny_families import ltx2
from tiny_models import CASES, Twins

import surestep
from surestep import ops
from surestep.runtime import quantizing
from surestep.runtime.attachment import engine_of
from surestep.utils.metrics import distance

pytestmark = pytest.mark.diffusers("0.38")
SMALL, TOKENS = (2, 4, 4), 16


def assert_all_fast(model):
    report = surestep.report(model)
    assert (report.plain_calls, report.fallbacks) == (0, []) and report.fast_calls > 0
    assert report.blocks_fast == report.blocks_total > 0


def pipeline(cls, name, device):
    """Without a text encoder or a vocoder."""
    is_newer = name == "ltx2.3"
    connectors = {"caption_channels": 24, "text_proj_in_factor": 2, "per_modality_projections": is_newer}
    for stream, width in (("video", 48), ("audio", 32)):
        connectors |= {
            f"{stream}_hidden_dim": width,
            f"{stream}_connector_num_attention_heads": 2,
            f"{stream}_connector_attention_head_dim": width // 2 if is_newer else 12,
            f"{stream}_connector_num_layers": 1,
            f"{stream}_connector_num_learnable_registers": 2,
        }
    vae = {
        "latent_channels": 8,
        "block_out_channels": (8,),
        "down_block_types": ("LTX2VideoDownBlock3D",),
        "decoder_block_out_channels": (8,),
        "layers_per_block": (1, 1),
        "decoder_layers_per_block": (1, 1),
        "spatio_temporal_scaling": (True,),
        "decoder_spatio_temporal_scaling": (True,),
        "downsample_type": ("spatiotemporal",),
        "upsample_factor": (1,),
        "patch_size": 1,
    }
    audio_vae = {
        "base_channels": 4,
        "ch_mult": (1,),
        "num_res_blocks": 1,
        "latent_channels": 2,
        "mel_bins": 8,
    }
    pipe = cls(
        scheduler=diffusers.FlowMatchEulerDiscreteScheduler(),
        vae=seeded(diffusers.AutoencoderKLLTX2Video, **vae),
        audio_vae=seeded(diffusers.AutoencoderKLLTX2Audio, **audio_vae),
        connectors=seeded(ltx2_class("LTX2TextConnectors"), **connectors),
        transformer=CASES[name].build(),
        **dict.fromkeys(("text_encoder", "tokenizer", "vocoder")),
    )
    pipe.set_progress_bar_config(disable=True)
    return pipe.to(device)


def generate(pipe, **options):
    """With CFG, STG and modality guidance, for two prompts of unequal length."""
    mask = torch.ones(2, 6, dtype=torch.int64).triu(1).to(pipe.device)
    if isinstance(pipe, diffusers.LTX2ImageToVideoPipeline):
        options |= {"image": noise(1, 3, 32, 32).sigmoid()}
        if "image_crf" in inspect.signature(pipe.__call__).parameters:
            options |= {"image_crf": 0}
    outputs = pipe(
        prompt_embeds=noise(2, 6, 48).to(pipe.device),
        negative_prompt_embeds=noise(2, 6, 48, seed=1).to(pipe.device),
        prompt_attention_mask=mask,
        negative_prompt_attention_mask=mask.flip(0),
        generator=torch.Generator().manual_seed(0),
        **{"height": 32, "width": 32, "num_frames": 3, "num_inference_steps": 2} | options,
        spatio_temporal_guidance_blocks=[1],
        stg_scale=1.0,
        modality_scale=3.0,
        output_type="latent",
        return_dict=False,
    )
    return torch.cat([latents.flatten() for latents in outputs])


@pytest.mark.parametrize("name", ["ltx2.3", "ltx2-interleaved"])
@pytest.mark.parametrize("cls", ["LTX2Pipeline", "LTX2ImageToVideoPipeline"])
def test_a_pipeline_matches_diffusers(cls, name, device):
    pipe, options = pipeline(getattr(diffusers, cls), name, device), {"use_cross_timestep": name == "ltx2.3"}
    expected = generate(pipe, **options)
    surestep.accelerate(pipe.transformer, strict=True)
    assert distance(generate(pipe, **options), expected) < 1e-4
    assert_all_fast(pipe.transformer)
    assert surestep.report(pipe.transformer).fast_calls == 6


def test_the_step_cache_keeps_the_three_kinds_of_guidance_apart(device):
    pipe = pipeline(diffusers.LTX2Pipeline, "ltx2.3", device)
    transformer, outputs = surestep.accelerate(pipe.transformer, strict=True, step_cache=2), []
    transformer.register_forward_hook(lambda module, args, output: outputs.append(output[0].clone()))
    generate(pipe)
    assert engine_of(transformer).stats.cached_calls == 3 and distance(outputs[1], outputs[2]) > 1e-3
    assert all(distance(cached, full) < 1e-6 for full, cached in zip(outputs[:3], outputs[3:], strict=True))


INPUTS = {
    "STG": {"spatio_temporal_guidance_blocks": [0]},
    "STG of one sample": {
        "spatio_temporal_guidance_blocks": [0],
        "perturbation_mask": torch.tensor([0.0, 1.0]),
    },
    "isolated streams": {"isolate_modalities": True},
    "the other stream's sigma": {"use_cross_timestep": True, "audio_sigma": torch.tensor([700.0, 20.0])},
    "a timestep for each audio token": {"audio_timestep": 9 * noise(2, ltx2.AUDIO_TOKENS)},
    "IC-LoRA's mask": {"video_self_attention_mask": (noise(2, TOKENS, TOKENS) > -0.5).float()},
    "no masks": {"encoder_attention_mask": None, "audio_encoder_attention_mask": None},
    "a mask for each head": {"encoder_attention_mask": 3 * noise(8, 1, 7)},
    "a boolean mask": {"encoder_attention_mask": noise(2, 1, 7) > -0.3},
    "coordinates for each sample": {"video_coords": 9 * noise(2, 3, TOKENS, 2).abs()},
}


def with_releases(names, newer):
    marks = {name: pytest.mark.diffusers(release) for name, release in newer.items()}
    return [pytest.param(name, marks=marks.get(name, ())) for name in names]


@pytest.mark.parametrize("name", with_releases(INPUTS, {"IC-LoRA's mask": "0.39"}))
def test_special_inputs_stay_fast(name, device):
    twins = Twins("ltx2.3", device)
    assert distance(twins.agree(SMALL, **INPUTS[name]), twins.agree(SMALL)) > 10 * twins.tolerance
    assert_all_fast(twins.fast)


VARIANTS = {
    "2.0": ltx2.SETTINGS | {"rope_type": "split"},
    "2.5": ltx2.SETTINGS_2_3 | {"ff_bias": False, "use_prompt_adaln_single": False},
    "only the video's": ltx2.SETTINGS_2_3 | {"audio_gated_attn": False, "audio_cross_attn_mod": False},
    "only the audio's": ltx2.SETTINGS_2_3 | {"gated_attn": False, "cross_attn_mod": False},
    "other layers": ltx2.SETTINGS
    | {"norm_elementwise_affine": True, "activation_fn": "geglu", "attention_bias": False, "norm_eps": 0.1},
}


@pytest.mark.parametrize("name", with_releases(VARIANTS, {"2.5": "0.40"}))
def test_other_settings_stay_fast(name, device, monkeypatch):
    base = "ltx2.3" if "perturbed_attn" in VARIANTS[name] else "ltx2-interleaved"
    monkeypatch.setitem(CASES, name, CASES[base]._replace(settings=VARIANTS[name]))
    twins = Twins(name, device)
    twins.agree(SMALL, spatio_temporal_guidance_blocks=[0])
    assert_all_fast(twins.fast)


def test_a_mask_that_hides_nothing_is_dropped_until_it_does(device, monkeypatch):
    twins, masks, own = Twins("ltx2.3", device), [], ops.masked_attention
    before = twins.agree(SMALL)
    monkeypatch.setattr(ops, "masked_attention", lambda *args: masks.append(args[-1].shape) or own(*args))
    full = dict.fromkeys(("encoder_attention_mask", "audio_encoder_attention_mask"), torch.ones(2, 7))
    assert distance(twins.agree(SMALL, **full), before) > 10 * twins.tolerance and not masks
    twins.agree(SMALL)
    assert masks == [(2, 1, 1, 7)] * 4


def test_fp8_serves_gates_and_stg(monkeypatch):
    """With 16 heads, the gates' matmuls are wide enough for FP8."""
    monkeypatch.setattr(quantizing, "has_fp8_matmuls", lambda *_: True)
    heads = {"num_attention_heads": 16, "attention_head_dim": 6, "cross_attention_dim": 96}
    case = CASES["ltx2.3-from-image"]._replace(settings=ltx2.SETTINGS_2_3 | heads)
    plain, prompt = case.build(), {"encoder_hidden_states": noise(2, 7, 96)}
    fast = surestep.accelerate(copy.deepcopy(plain), strict=True, fp8=True)
    assert 1e-4 < distance(case.run(fast, SMALL, **prompt), case.run(plain, SMALL, **prompt)) < 0.05
    assert_all_fast(fast)


@pytest.mark.parametrize(
    ("name", "kernel"), [("ltx2.3-from-image", "split_head_norm"), ("ltx2-interleaved", "head_norm")]
)
def test_it_runs_on_our_kernels(name, kernel, kernel_device, launches, monkeypatch):
    if kernel_device.type == "cpu":
        monkeypatch.setattr("surestep.runtime.guards.probe.failing", lambda *_: {})
    twins = Twins(name, kernel_device, torch.float16)
    twins.agree((1, 2, 1) if kernel_device.type == "cpu" else SMALL)
    assert {kernel, "rms_norm"} <= set(launches)
    assert_all_fast(twins.fast)
