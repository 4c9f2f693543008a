"""What surestep cannot vouch for runs ComfyUI's own code, and the report says why."""

import copy

import pytest
import torch
from comfyui_nodes.checks import ROUNDING, assert_agree, assert_ran_fast, images, latents
from comfyui_nodes.hosts import load_vae
from seeding import noise

from surestep import NonFiniteError
from surestep.utils.metrics import distance

WAN, LAYER = "wan-2.1", "decoder.upsamples.3.resample.1"


def layer_of(vae):
    return vae.first_stage_model.get_submodule(LAYER)


def with_lora(vae):
    vae = copy.copy(vae)
    vae.patcher = vae.patcher.clone()
    vae.patcher.add_patches({f"{LAYER}.weight": (0.1 * noise(*layer_of(vae).weight.shape),)})
    return vae


def with_object_patch(vae):
    vae, forward = copy.copy(vae), layer_of(vae).forward
    vae.patcher = vae.patcher.clone()
    vae.patcher.add_object_patch(f"{LAYER}.forward", lambda x: -forward(x))
    return vae


def with_hook(vae):
    layer_of(vae).register_forward_hook(lambda layer, args, output: -output)
    return vae


def with_own_forward(vae):
    forward = layer_of(vae).forward
    layer_of(vae).forward = lambda x: -forward(x)
    return vae


def with_own_class(vae):
    cls = type(layer_of(vae))
    layer_of(vae).__class__ = type("Negated", (cls,), {"forward": lambda self, x: -cls.forward(self, x)})
    return vae


PATCHES = {
    with_lora: "has added patches",
    with_object_patch: "has added object patches",
    with_hook: f"{LAYER} has a hook",
    with_own_forward: f"{LAYER} runs another node's code",
    with_own_class: f"{LAYER} runs another node's code",
}


@pytest.mark.parametrize("patch", PATCHES)
def test_a_patch_takes_effect_before_or_after_the_node(patch, node):
    core = load_vae(WAN)
    fast, z = node("SurestepVAE", vae=core), latents(core)
    unpatched, late = fast.decode(z), patch(fast)
    expected = late.decode(z)
    assert distance(expected, unpatched) > 100 * ROUNDING
    early = patch(load_vae(WAN))
    assert node("SurestepVAE", vae=early) is early and torch.equal(early.decode(z), expected)
    assert all(PATCHES[patch] in node("SurestepReport", vae=vae) for vae in (early, late))


@pytest.mark.parametrize("patch", [with_lora, with_object_patch])
def test_another_branchs_patch_stays_out(patch, node):
    core = load_vae(WAN)
    z, other = latents(core), patch(core)
    plain, patched = core.decode(z), other.decode(z)
    fast = node("SurestepVAE", vae=core)
    assert torch.equal(other.decode(z), patched) and distance(patched, plain) > 100 * ROUNDING
    assert distance(fast.decode(z), plain) < ROUNDING
    assert_agree(fast, core, "decode", z)
    assert "ran through surestep" in node("SurestepReport", vae=fast)
    assert torch.equal(core.decode(z), plain)


def test_weights_that_are_changed_in_place_are_followed(node):
    core = load_vae(WAN)
    fast, z = node("SurestepVAE", vae=core), latents(core)
    before = fast.decode(z)
    layer_of(core).weight.neg_()
    assert distance(assert_agree(fast, core, "decode", z), before) > 100 * ROUNDING
    assert not assert_ran_fast(fast)


def test_the_comparison_catches_circular_padding_in_a_copy_and_spares_the_other_half(node):
    core = load_vae(WAN)
    fast, z = node("SurestepVAE", vae=core), latents(core)
    before, seamless = fast.decode(z), copy.deepcopy(fast)
    layer_of(core).padding_mode = layer_of(seamless).padding_mode = "circular"
    expected = core.decode(z)
    assert distance(expected, before) > 100 * ROUNDING
    for vae in (seamless, fast):
        assert torch.equal(vae.decode(z), expected)
    fast.encode(images())
    text = node("SurestepReport", vae=fast)
    assert "decode: 1 call ran ComfyUI's own code, because on a small input surestep differed" in text
    assert "encode: 1 call ran through surestep" in text


def test_unknown_vaes_pass_through(node, comfy):
    unknown, empty, subclassed = (load_vae(WAN) for _ in range(3))
    unknown.first_stage_model, empty.first_stage_model = torch.nn.Conv2d(3, 3, 1), None
    subclassed.__class__ = type("TiledVAE", (comfy.sd.VAE,), {})
    cases = (unknown, "architecture of this Conv2d"), (empty, "no model"), (subclassed, "it is a TiledVAE")
    for vae, reason in cases:
        assert node("SurestepVAE", vae=vae) is vae and reason in node("SurestepReport", vae=vae)


@pytest.mark.parametrize(("family", "reason"), [("sd", "has layers that"), (WAN, "the weight extra.bias")])
def test_a_variant_with_more_layers_is_left_to_comfyui(family, reason, node):
    core = load_vae(family)
    core.first_stage_model.extra = torch.nn.Linear(2, 2)
    fast, z = node("SurestepVAE", vae=core), latents(core)
    assert torch.equal(fast.decode(z), core.decode(z)) and reason in node("SurestepReport", vae=fast)


def test_a_result_of_nan_vouches_for_nothing(node):
    core = load_vae(WAN)
    fast, z = node("SurestepVAE", vae=core), latents(core)
    fast.process_output = lambda decoded: decoded.log()
    assert fast.decode(z).isnan().any() and "holds NaN" in node("SurestepReport", vae=fast)


def test_the_node_can_be_switched_off(node, monkeypatch):
    core = load_vae(WAN)
    assert "did not come from the Surestep VAE node" in node("SurestepReport", vae=core)
    monkeypatch.setenv("SURESTEP_DISABLE", "1")
    assert node("SurestepVAE", vae=core) is core and "SURESTEP_DISABLE" in node("SurestepReport", vae=core)


def test_the_input_is_unchanged_and_the_output_saves_as_it_does(node):
    core = load_vae(WAN)
    z, weights, attributes = latents(core), copy.deepcopy(core.get_sd()), dict(vars(core))
    before, fast = core.decode(z), node("SurestepVAE", vae=core)
    assert "not been used yet" in node("SurestepReport", vae=fast)
    fast.decode(z)
    assert vars(core) == attributes and torch.equal(core.decode(z), before)
    torch.testing.assert_close(fast.get_sd(), weights, rtol=0, atol=0)
    assert node("SurestepVAE", vae=fast) is fast and not assert_ran_fast(fast)


def test_unknown_options_and_wrong_latents_go_to_comfyui(node):
    core = load_vae("sd")
    fast, z = node("SurestepVAE", vae=core), latents(core)
    with pytest.raises(RuntimeError, match="channels"):
        fast.decode(z[:, :3])
    with pytest.raises(TypeError, match="strength"):
        fast.decode(z, vae_options={"strength": 2})
    fast.decode(z)
    text = node("SurestepReport", vae=fast)
    assert "does not know: strength" in text and "decode: 1 call ran through surestep" in text


@pytest.mark.diffusers("0.37")
def test_comfyui_decides_about_a_clip_of_the_wrong_length_for_ltx2(node):
    fast = node("SurestepVAE", vae=load_vae("ltx2"))
    with pytest.raises(ValueError, match="number of frames"):
        fast.encode(images(4))
    assert "the clip has 4 frames" in node("SurestepReport", vae=fast)


def test_nan_in_the_latents_is_named_and_the_vae_stays_usable(node):
    core = load_vae(WAN)
    fast, z = node("SurestepVAE", vae=core), latents(core)
    with pytest.raises(NonFiniteError, match="in its argument"):
        fast.decode(z / 0)
    assert_agree(fast, core, "decode", z)
    assert not assert_ran_fast(fast)
