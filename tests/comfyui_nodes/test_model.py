"""Surestep Model gives ComfyUI's latents, whatever other nodes have done to the model."""

import gc
import weakref

import pytest
import torch
from comfyui_nodes.checks import ROUNDING
from comfyui_nodes.double.comfy.unets import WIDTHS
from comfyui_nodes.sampling import STEPS, load_model, sample
from seeding import noise

import surestep
from surestep.utils.metrics import distance

pytestmark = pytest.mark.usefixtures("cpu_graphs")
FAMILIES = ("sd15", "sdxl", "svd")
LAYER = "diffusion_model.middle_block.0.in_layers.2"
ALL_FAST = f"the UNet: {STEPS} calls ran through surestep"


def unet_of(patcher):
    return patcher.get_wrappers("diffusion_model", "surestep")[0]._runner.model


def wrapped(patcher, wrapper):
    patcher = patcher.clone()
    patcher.add_wrapper_with_key("diffusion_model", "other", wrapper)
    return patcher


@pytest.mark.parametrize("family", FAMILIES)
def test_the_latents_are_comfyuis_at_any_size(family, device, node):
    core = load_model(family, device)
    fast = node("SurestepModel", model=core)
    for size in ((6, 10), (7, 5), (6, 10)):
        assert distance(sample(fast, *size), sample(core, *size)) < ROUNDING
    report, text = surestep.report(unet_of(fast)), node("SurestepReport", model=fast)
    assert (report.plain_calls, report.fallbacks, report.blocks_fast) == (0, [], report.blocks_total)
    assert report.graphs_captured >= 2 and "own code" not in text and "a small step differed" in text


@pytest.mark.parametrize("family", ["sd15", "svd"])
def test_half_precision_passes_the_first_comparison(family, device, node):
    fast = node("SurestepModel", model=load_model(family, device, torch.float16))
    assert sample(fast, 2, 4).isfinite().all() and ALL_FAST in node("SurestepReport", model=fast)


def with_lora(patcher):
    patcher, shape = patcher.clone(), patcher.model.get_submodule(LAYER).weight.shape
    patcher.add_patches({f"{LAYER}.weight": (noise(*shape),)})
    return patcher


def with_controlnet(patcher):
    def control(executor, x, timesteps, context, y, _, *args, **kwargs):
        (outer, inner), halved = WIDTHS, [(side + 1) // 2 for side in x.shape[2:]]
        shapes = [(outer, *x.shape[2:])] * 2 + [(outer, *halved)] + [(inner, *halved)] * 2
        *skips, middle = (noise(len(x), *shape, seed=at) for at, shape in enumerate(shapes))
        return executor(x, timesteps, context, y, {"output": skips, "middle": [middle]}, *args, **kwargs)

    return wrapped(patcher, control)


def with_wrapper(patcher):
    return wrapped(patcher, lambda executor, x, *args, **kwargs: executor(x / 2, *args, **kwargs) * 3)


def with_scheduled_weights(patcher):
    """As ComfyUI's hooks do, it writes into a weight between steps."""

    def schedule(executor, *args, **kwargs):
        patcher.model.get_submodule(LAYER).weight.data.neg_()
        return executor(*args, **kwargs)

    return wrapped(patcher, schedule)


def with_patch(patcher):
    patcher = patcher.clone()
    patcher.model_options["transformer_options"]["patches"] = {"emb_patch": [lambda emb, *_: -9 * emb]}
    return patcher


def with_object_patch(patcher):
    patcher, layer = patcher.clone(), patcher.model.get_submodule(LAYER)
    patcher.add_object_patch(f"{LAYER}.forward", lambda x: -type(layer).forward(layer, x))
    return patcher


def with_circular_padding(patcher):
    patcher = patcher.clone()
    patcher.add_object_patch("diffusion_model.out.2.padding_mode", "circular")
    return patcher


CHANGES = {
    **dict.fromkeys((with_lora, with_controlnet, with_wrapper, with_scheduled_weights), ALL_FAST),
    with_patch: "another node has set patches (emb_patch)",
    with_object_patch: "runs another node's code",
    with_circular_padding: "on a small input surestep differed",
}


@pytest.mark.parametrize("change", CHANGES)
def test_a_change_takes_effect_before_or_after_the_node_and_spares_other_branches(change, node):
    core = load_model("sd15")
    plain, expected = sample(core), sample(change(core))
    assert distance(expected, plain) > 10 * ROUNDING
    early, fast = node("SurestepModel", model=change(core)), node("SurestepModel", model=core)
    assert distance(sample(early), expected) < ROUNDING
    assert CHANGES[change] in node("SurestepReport", model=early)
    for branch, latents in ((fast, plain), (change(fast), expected), (fast, plain)):
        assert distance(sample(branch), latents) < ROUNDING
    assert torch.equal(sample(core), plain) and "did not come from" in node("SurestepReport", model=core)


def test_a_hook_that_comes_between_two_steps_takes_effect(node):
    def hooked_late(patcher):
        steps = []

        def add_hook(executor, *args, **kwargs):
            steps.append(None)
            if len(steps) != 2:
                return executor(*args, **kwargs)
            with patcher.model.get_submodule(LAYER).register_forward_hook(lambda *call: -9 * call[2]):
                return executor(*args, **kwargs)

        return wrapped(patcher, add_hook)

    core = load_model("sd15")
    fast, expected = node("SurestepModel", model=hooked_late(core)), sample(hooked_late(core))
    assert distance(sample(fast), expected) < ROUNDING < distance(expected, sample(core))
    text = node("SurestepReport", model=fast)
    assert f"{STEPS - 1} calls ran through surestep" in text and "has a hook" in text


def test_the_weights_are_comfyuis_own_and_are_held_only_while_it_samples(device, node):
    def addresses(model):
        return {weight.data_ptr() for weight in model.parameters()}

    def look(executor, *args, **kwargs):
        output = executor(*args, **kwargs)
        seen.append(addresses(unet_of(fast)) == addresses(core.model.diffusion_model))
        return output

    core, seen = load_model("sdxl", device), []
    fast = node("SurestepModel", model=wrapped(core, look))
    for _ in range(2):
        sample(fast)
    assert seen == [True] * 2 * STEPS and surestep.report(unet_of(fast)).graphs_captured == 1
    assert not any(weight.numel() for weight in unet_of(fast).parameters())
    if device.type == "cuda":  # The stand-in for a graph holds what it reads.
        storage = weakref.ref(core.model.get_submodule(LAYER).weight.untyped_storage())
        core.model.cpu()
        gc.collect()
        assert storage() is None


def test_cancelling_stops_a_step_and_leaves_the_model_usable(node, comfy):
    def cancel(executor, *args, **kwargs):
        comfy.model_management.interrupt_current_processing()
        return executor(*args, **kwargs)

    core = load_model("sd15")
    fast = node("SurestepModel", model=core)
    expected = sample(fast)
    with pytest.raises(comfy.model_management.InterruptProcessingException):
        sample(wrapped(fast, cancel))
    assert torch.equal(sample(fast), expected) and "own code" not in node("SurestepReport", model=fast)


def test_a_clone_that_is_detached_during_a_step_takes_no_weights_away(node, monkeypatch):
    core = load_model("sd15")
    fast = node("SurestepModel", model=core)
    expected, (dispatcher,) = sample(fast, 4, 4), fast.get_wrappers("diffusion_model", "surestep")
    monkeypatch.setattr(dispatcher._runner._watcher, "_stop_if_cancelled", dispatcher.release)
    assert torch.equal(sample(fast, 4, 4), expected) and "own code" not in node("SurestepReport", model=fast)


def test_weights_that_are_cast_for_each_use_stay_with_comfyui(node, pack):
    from custom_nodes_surestep.fast_model import _why_not_resident

    unet = load_model("svd").model.diffusion_model
    assert _why_not_resident(unet, torch.empty(1)) is None
    assert "cast to torch.float16" in _why_not_resident(unet, torch.empty(1).half())
    assert "off the GPU" in _why_not_resident(unet, torch.empty(1, device="meta"))


def test_a_model_with_dynamic_vram_is_reloaded_without_it(node, monkeypatch):
    core, resident = load_model("sd15"), load_model("sd15")
    monkeypatch.setattr(core, "is_dynamic", lambda: True)
    monkeypatch.setattr(core, "clone", lambda disable_dynamic: resident)
    assert node("SurestepModel", model=core) is resident


def test_other_models_pass_through(node, monkeypatch):
    other, core = load_model("sd15"), load_model("sd15")
    other.model.diffusion_model = torch.nn.Linear(2, 2)
    assert node("SurestepModel", model=other) is other
    assert "it is a Linear" in node("SurestepReport", model=other)
    fast = node("SurestepModel", model=core)
    assert node("SurestepModel", model=fast) is fast and "not been used" in node("SurestepReport", model=fast)
    monkeypatch.setenv("SURESTEP_DISABLE", "1")
    assert node("SurestepModel", model=core) is core


def test_a_unet_with_another_layer_stays_with_comfyui(node):
    core = load_model("sd15")
    core.model.diffusion_model.extra = torch.nn.Linear(2, 2)
    fast = node("SurestepModel", model=core)
    assert torch.equal(sample(fast), sample(core))
    assert "differs from the usual ones in extra.bias" in node("SurestepReport", model=fast)
