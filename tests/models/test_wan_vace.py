import diffusers
import tiny_pipelines
import torch
from PIL import Image
from tiny_families.wan_vace import SETTINGS
from tiny_models import Twins, noise, seeded

import surestep
from surestep.utils.metrics import distance

SMALL = (2, 4, 4)


def test_the_pipeline_with_a_mask_a_reference_image_and_true_cfg(device):
    wan = tiny_pipelines.wan()
    settings = SETTINGS | {"in_channels": 16, "out_channels": 16, "vace_in_channels": 96, "text_dim": 32}
    parts = {name: wan.components[name] for name in ("tokenizer", "text_encoder", "vae", "scheduler")}
    transformer = seeded(diffusers.WanVACETransformer3DModel, **settings)
    pipe = diffusers.WanVACEPipeline(transformer=transformer, **parts).to(device)
    pipe.set_progress_bar_config(disable=True)
    mask = Image.linear_gradient("L").resize((32, 32))
    frame = Image.radial_gradient("L").resize((32, 32)).convert("RGB")

    def generate(scale):
        return pipe(
            prompt_embeds=noise(1, 8, 32).to(device),
            negative_prompt_embeds=noise(1, 8, 32, seed=1).to(device),
            video=[frame] * 5,
            mask=[mask] * 5,
            reference_images=[mask.convert("RGB")],
            conditioning_scale=scale,
            height=32,
            width=32,
            num_frames=5,
            num_inference_steps=2,
            generator=torch.Generator().manual_seed(0),
            output_type="latent",
        )[0]

    expected = generate([1.0, 0.5, 2.0])
    assert distance(generate(1.0), expected) > 1e-3
    surestep.accelerate(transformer, strict=True)
    assert distance(generate([1.0, 0.5, 2.0]), expected) < 1e-5
    report = surestep.report(transformer)
    assert (report.fast_calls, report.blocks_fast, report.fallbacks) == (4, 6, [])


def test_one_graph_serves_every_control_scale(device, cpu_graphs):
    twins = Twins("wan-vace", device)
    before = twins.agree(SMALL, calls=2)
    assert distance(twins.agree(SMALL, control_hidden_states_scale=torch.zeros(3)), before) > 1e-3
    assert (twins.report.graphs_captured, twins.report.fallbacks) == (1, [])


def test_a_short_control_video_without_scales(device):
    twins = Twins("wan-vace", device)
    twins.agree(SMALL, control_hidden_states=noise(2, 6, 1, 4, 4), control_hidden_states_scale=None)
    assert (twins.report.fast_calls, twins.report.fallbacks) == (1, [])
