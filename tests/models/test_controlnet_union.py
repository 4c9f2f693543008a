import diffusers
import pytest
import tiny_pipelines
import torch
from tiny_families.controlnet_union import SETTINGS, inputs
from tiny_models import Twins, noise, seeded

import surestep
from surestep.utils.metrics import distance

SMALL = (2, 4, 4)


@pytest.mark.parametrize("count", [1, 2])
def test_the_pipeline_with_two_conditions(count, device, cpu_graphs):
    """One ControlNet takes both, or each has its own."""
    settings = SETTINGS | {"cross_attention_dim": 64, "projection_class_embeddings_input_dim": 6 * 8 + 32}
    nets = [seeded(diffusers.ControlNetUnionModel, **settings) for _ in range(count)]
    pipe = diffusers.StableDiffusionXLControlNetUnionPipeline(
        **tiny_pipelines.sdxl().components, controlnet=nets if count > 1 else nets[0], add_watermarker=False
    ).to(device)
    pipe.set_progress_bar_config(disable=True)

    def generate(scales):
        return pipe(
            "a cat",
            control_image=[noise(1, 3, 16, 16, seed=seed).sigmoid() for seed in range(2)],
            control_mode=[1, 3],
            controlnet_conditioning_scale=scales,
            num_inference_steps=3,
            generator=torch.Generator().manual_seed(0),
            output_type="latent",
        )[0]

    expected = generate([0.5, 0.8])
    assert distance(generate([0.8, 0.5]), expected) > 1e-4
    surestep.accelerate(pipe, strict=True)
    assert distance(generate([0.5, 0.8]), expected) < 1e-5
    for report in map(surestep.report, nets):
        assert (report.fast_calls, report.graphs_captured, report.fallbacks) == (3, 1, [])


@pytest.mark.parametrize("modes", [(1,), (1, 3)])
def test_a_graph_follows_the_scale_and_the_mode(modes, device, cpu_graphs):
    twins, given = Twins("controlnet-union", device), inputs(*SMALL, modes)
    before = twins.agree(SMALL, calls=3, **given | {"conditioning_scale": 1.0})
    for change in ({"conditioning_scale": 0.5}, {"control_type_idx": [0] * len(modes)}, {"guess_mode": True}):
        after = twins.agree(SMALL, calls=3, **given | {"conditioning_scale": 1.0} | change)
        assert distance(after, before) > 1e-3
    assert (twins.report.graphs_captured, twins.report.fallbacks) == (4, [])
