import diffusers
import pytest
import tiny_pipelines
import torch
import transformers
from diffusers.models import attention_dispatch
from PIL import Image
from tiny_families.wan_animate import SETTINGS
from tiny_models import Twins, noise, seeded

import surestep
from surestep.utils.metrics import distance

pytestmark = pytest.mark.diffusers("0.37")
SMALL = (2, 4, 4)


def test_the_pipeline_over_two_segments_with_true_cfg(device):
    wan = tiny_pipelines.wan()
    wan.vae.register_to_config(scale_factor_spatial=8, scale_factor_temporal=4)
    settings = SETTINGS | {"in_channels": 36, "latent_channels": 16, "out_channels": 16, "text_dim": 32}
    settings |= {"motion_encoder_size": 8, "motion_encoder_channel_sizes": {"4": 8, "8": 8}}
    transformer = seeded(diffusers.WanAnimateTransformer3DModel, **settings)
    vision = transformers.CLIPVisionConfig(
        hidden_size=12, intermediate_size=8, num_hidden_layers=1, num_attention_heads=2, patch_size=112
    )
    pipe = diffusers.WanAnimatePipeline(
        transformer=transformer,
        image_encoder=seeded(transformers.CLIPVisionModel, vision),
        image_processor=transformers.CLIPImageProcessor(),
        **{name: wan.components[name] for name in ("tokenizer", "text_encoder", "vae")},
        scheduler=diffusers.UniPCMultistepScheduler(prediction_type="flow_prediction", use_flow_sigmas=True),
    ).to(device)
    pipe.set_progress_bar_config(disable=True)
    frames = [
        Image.linear_gradient("L").rotate(40 * turn).resize((32, 32)).convert("RGB") for turn in range(9)
    ]

    def generate():
        return pipe(
            frames[0],
            pose_video=frames,
            face_video=frames[::-1],
            prompt_embeds=noise(1, 512, 32).to(device),
            negative_prompt_embeds=noise(1, 512, 32, seed=1).to(device),
            height=32,
            width=32,
            segment_frame_length=5,
            num_inference_steps=2,
            guidance_scale=2.0,
            generator=torch.Generator().manual_seed(0),
            output_type="pt",
        )[0]

    expected = generate()
    surestep.accelerate(transformer, strict=True)
    assert distance(generate(), expected) < 1e-5
    report = surestep.report(transformer)
    assert (report.fast_calls, report.blocks_fast, report.fallbacks) == (8, 4, [])


def test_the_face_adapter_reads_its_fused_projection(device):
    def fuse(model):
        model.fuse_qkv_projections()
        model.face_adapter[0].to_kv.weight.mul_(1.5)

    twins = Twins("wan-animate", device)
    twins.follow(fuse, size=SMALL)
    assert (twins.report.plain_calls, twins.report.fallbacks) == (0, [])


def test_the_face_adapter_takes_the_users_back_end(device, monkeypatch):
    backends, key = attention_dispatch._AttentionBackendRegistry._backends, "_native_math"
    own = backends[key]
    monkeypatch.setitem(backends, key, lambda **kwargs: 2 * own(**kwargs))
    twins = Twins("wan-animate", device)
    twins.follow(lambda model: model.face_adapter[0].set_attention_backend(key), size=SMALL)
    assert (twins.report.plain_calls, twins.report.fallbacks) == (0, [])


@pytest.mark.gpu
def test_it_runs_on_our_kernels(launches):
    Twins("wan-animate", "cuda", torch.float16).agree(SMALL)
    assert {"adaptive_norm", "head_norm", "attention"} <= set(launches)
