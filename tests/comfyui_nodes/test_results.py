"""Through the node, every family gives ComfyUI's own results."""

import pytest
import torch
from comfyui_nodes.checks import (
    ROUNDING,
    assert_agree,
    assert_ran_fast,
    images,
    latents,
    runner_of,
    seeded_call,
)
from comfyui_nodes.hosts import FAMILIES, load_vae

from surestep.runtime.recovery import oom
from surestep.utils.metrics import distance
from surestep.utils.tolerances import tolerance

pytestmark = pytest.mark.filterwarnings("ignore:.*rerun in slices")
needs_ltx2 = pytest.mark.diffusers("0.37")
IN_BANDS = {"ran out of memory, and was rerun in slices"}


@pytest.mark.parametrize(
    "family", [*(name for name in FAMILIES if "ltx2" not in name), pytest.param("ltx2", marks=needs_ltx2)]
)
def test_results_equal_comfyuis_whole_and_in_bands(family, node, leave_free, monkeypatch):
    core = load_vae(family)
    fast = node("SurestepVAE", vae=core)
    assert_agree(fast, core, "decode", latents(core, frames=1, height=3, width=2))
    assert_agree(fast, core, "decode", latents(core, batch=2, frames=3, width=2))
    # Sides that are no multiple of the compression, and frames that do not fill the last latent.
    for count in (1, 9) if family == "ltx2" else (1, 3, 11):
        assert_agree(fast, core, "encode", images(count, 33, 35))
    assert not assert_ran_fast(fast)

    leave_free(1)
    monkeypatch.setattr(oom, "SLICE_ELEMENTS", (2**14,))
    assert_agree(fast, core, "decode", latents(core, height=5, width=2))
    assert_agree(fast, core, "encode", images(9 if core.latent_dim == 3 else 1, 96, 32))
    assert assert_ran_fast(fast) == IN_BANDS


@pytest.mark.gpu
@pytest.mark.parametrize("family", [name for name in FAMILIES if "noisy" not in name])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
def test_on_a_gpu_only_our_weights_are_loaded_and_the_results_agree(family, dtype, node):
    core = load_vae(family, torch.device("cuda", 0), dtype)
    fast = node("SurestepVAE", vae=core)
    within = ROUNDING if dtype == torch.float32 else tolerance("block", dtype)
    assert_agree(fast, core, "decode", latents(core), within=within)
    assert_agree(fast, core, "encode", images(9 if core.latent_dim == 3 else 1), within=within)
    assert not assert_ran_fast(fast)
    assert all(weight.is_cuda for weight in runner_of(fast).model.parameters())
    assert all(weight.is_cpu for weight in core.first_stage_model.parameters())


@pytest.mark.parametrize("family", ["sd", "wan-2.1"])
def test_bf16_passes_the_first_comparison(family, node):
    core = load_vae(family, dtype=torch.bfloat16)
    fast = node("SurestepVAE", vae=core)
    assert_agree(fast, core, "decode", latents(core), within=tolerance("block", torch.bfloat16))
    assert not assert_ran_fast(fast)


@pytest.mark.parametrize("family", ["sd", "wan-2.1"])
def test_the_tiled_nodes_blend_the_same_tiles_also_where_the_image_saturates(family, node):
    core = load_vae(family)
    core.get_sd()["decoder.conv_out.weight" if family == "sd" else "decoder.head.2.weight"] *= 5
    fast, z = node("SurestepVAE", vae=core), latents(core, height=6, width=6)
    tiled = assert_agree(fast, core, "decode_tiled", z, tile_x=4, tile_y=4, overlap=1)
    assert distance(tiled, core.decode(z)) > 100 * ROUNDING and (tiled == 1).float().mean() > 0.05
    assert_agree(fast, core, "encode_tiled", images(1, 48, 48), tile_x=32, tile_y=32, overlap=8)
    assert not assert_ran_fast(fast)


def test_svd_decodes_as_many_frames_together_as_comfyui_would(node, monkeypatch):
    core = load_vae("svd")
    z = latents(core, batch=4)
    together, room = core.decode(z), 2.5 * core.memory_used_decode(z.shape, core.vae_dtype)
    monkeypatch.setattr(core.patcher, "get_free_memory", lambda device: room)
    fast = node("SurestepVAE", vae=core)
    assert distance(assert_agree(fast, core, "decode", z), together) > 100 * ROUNDING
    assert not assert_ran_fast(fast)


@needs_ltx2
def test_ltx_draws_the_same_noise_and_the_first_comparison_uses_none_up(node):
    core = load_vae("ltx2-noisy")
    fast, z = node("SurestepVAE", vae=core), latents(core, frames=1)
    first = seeded_call(fast, "decode", z)
    assert torch.equal(first, seeded_call(fast, "decode", z)) and not torch.equal(first, fast.decode(z))
    assert_agree(fast, core, "decode", z)
    assert not assert_ran_fast(fast)


def test_another_nodes_last_step_gets_whole_images(node):
    core = load_vae("sd")
    core.process_output = lambda decoded: decoded.flip(-1)
    fast = node("SurestepVAE", vae=core)
    assert_agree(fast, core, "decode", latents(core))
    assert not assert_ran_fast(fast)
