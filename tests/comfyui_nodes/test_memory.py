"""ComfyUI's memory manager is in charge of our copy of the weights, and the user can cancel a call."""

import gc
import weakref

import pytest
import torch
from comfyui_nodes.checks import assert_agree, assert_ran_fast, latents, runner_of
from comfyui_nodes.hosts import load_vae

from surestep import ops
from surestep.runtime.executors.rewritten import Rewritten
from surestep.weights.channels_last import ChannelsLastWeight

pytestmark = pytest.mark.filterwarnings("ignore:.*rerun in slices")
WAN = "wan-2.1"


def test_only_one_copy_of_the_weights_is_loaded_and_other_models_stay(node, comfy):
    core, bystander = load_vae(WAN), load_vae(WAN)
    fast, z = node("SurestepVAE", vae=core), latents(core)
    bystander.decode(z)
    for _ in range(2):
        core.decode(z)
        fast.decode(z)
        assert set(comfy.model_management.loaded_models()) == {bystander.patcher, runner_of(fast).patcher}
    core.first_stage_model.conv2.register_forward_hook(lambda *args: None)
    fast.decode(z)
    assert set(comfy.model_management.loaded_models()) == {bystander.patcher, core.patcher}


def test_weights_are_laid_out_for_the_kernels_after_each_load(node, comfy):
    """A move to "cpu:0" makes new tensors, as one to a GPU does."""
    core = load_vae(WAN, torch.device("cpu", 0))
    core.patcher.offload_device = core.device
    fast = node("SurestepVAE", vae=core)
    for _ in range(2):
        assert_agree(fast, core, "decode", latents(core))
        weight = runner_of(fast).model.vae.decoder.conv_out.weight
        assert type(weight) is ChannelsLastWeight and not weight.is_inference()
        comfy.model_management.free_memory(1e30, core.device)
        assert type(weight) is not ChannelsLastWeight
    assert not assert_ran_fast(fast)


def test_the_manager_gets_our_estimate_unless_its_own_is_lower(node, comfy, monkeypatch):
    core = load_vae(WAN)
    fast, z, asked = node("SurestepVAE", vae=core), latents(core, frames=5), []
    fast.decode(z)
    monkeypatch.setattr(
        comfy.model_management,
        "load_models_gpu",
        lambda _, memory_required, **rest: asked.append(memory_required),
    )
    for vae in (core, fast):
        vae.decode(z)
    fast.memory_used_decode = lambda shape, dtype: 1000
    fast.decode(z)
    assert (
        asked[0] > asked[1] == runner_of(fast).model.memory_for("decode", z.shape, z.dtype) > asked[2] == 1000
    )


def test_a_vae_that_is_dropped_is_freed_without_the_garbage_collector(node, comfy):
    fast = node("SurestepVAE", vae=load_vae(WAN))
    fast.decode(latents(fast))
    comfy.model_management.unload_all_models()
    gc.collect()
    model = weakref.ref(runner_of(fast).model)
    del fast
    assert model() is None


def test_a_real_oom_is_met_with_bands(node, room):
    core = load_vae(WAN)
    fast = node("SurestepVAE", vae=core)
    assert_agree(fast, core, "decode", latents(core))
    assert assert_ran_fast(fast) == {"ran out of memory, and was rerun in slices"}


def test_the_report_says_when_comfyui_had_to_blend_tiles(node, monkeypatch):
    core, run = load_vae(WAN), Rewritten.run
    fast, z = node("SurestepVAE", vae=core), latents(core, frames=1, height=2, width=40)

    def run_if_narrow(executor, model, call, attempt):
        if attempt.sample.shape == z.shape:
            raise torch.OutOfMemoryError("no room")
        return run(executor, model, call, attempt)

    monkeypatch.setattr(Rewritten, "run", run_if_narrow)
    assert fast.decode(z).shape == core.decode(z).shape
    assert "blends tiles" in node("SurestepReport", vae=fast)


@pytest.mark.parametrize("in_bands", [False, True])
@pytest.mark.parametrize(("family", "op"), [(WAN, "conv_over_clip"), ("sd", "upsample_conv")])
def test_cancelling_stops_within_a_block_and_is_not_rerun(
    family, op, in_bands, node, comfy, leave_free, monkeypatch
):
    core, manager = load_vae(family), comfy.model_management
    fast, z, work, calls = node("SurestepVAE", vae=core), latents(core), getattr(ops, op), []
    if in_bands:
        leave_free(1)
    fast.decode(z)

    def cancel(*args, **kwargs):
        calls.append(manager.interrupt_current_processing())
        return work(*args, **kwargs)

    with monkeypatch.context() as patch, pytest.raises(manager.InterruptProcessingException):
        patch.setattr(ops, op, cancel)
        fast.decode(z)
    assert len(calls) == 1
    assert not any(frames is not None for frames in getattr(runner_of(fast).model.vae, "_feat_map", ()))
    assert_agree(fast, core, "decode", z)
    assert_ran_fast(fast)


def test_cancelling_the_first_comparison_is_no_verdict(node, comfy):
    core = load_vae(WAN)
    fast = node("SurestepVAE", vae=core)
    comfy.model_management.interrupt_current_processing()
    with pytest.raises(comfy.model_management.InterruptProcessingException):
        fast.decode(latents(core))
    assert_agree(fast, core, "decode", latents(core))
    assert not assert_ran_fast(fast)
