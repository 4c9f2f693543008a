"""A compiled module is fast, its original stays eager, and a change to either holds for both."""

import copy
import gc
import json
import pickle
import pkgutil
import weakref

import pytest
import tiny_pipelines
import torch
from seeding import noise

import surestep
from onediff.infer_compiler import DeployableModule, oneflow_compile
from surestep.utils.metrics import distance
from surestep_onediff import handles


def denoise(unet):
    sample, text = noise(1, 4, 8, 8).to(unet.device), noise(1, 3, 32).to(unet.device)
    return [unet(sample, 5, text).sample for _ in range(3)][-1]  # The third is a graph's replay.


@pytest.fixture
def unet(device):
    return tiny_pipelines.sd().unet.to(device)


def test_the_handle_passes_for_its_module_which_stays_eager(unet, assert_fast, tmp_path):
    expected, handle = denoise(unet), oneflow_compile(unet)
    assert isinstance(handle, type(unet)) and isinstance(handle, DeployableModule)
    assert handle._torch_module is unet and not isinstance(unet, DeployableModule)
    assert list(handle.state_dict()) == list(unet.state_dict()) and handle.config == unet.config
    assert distance(denoise(handle), expected) < 1e-5 and oneflow_compile(handle) is handle
    calls = surestep.report(handle).fast_calls
    assert distance(denoise(unet), expected) < 1e-5 and surestep.report(handle).fast_calls == calls
    assert surestep.report(unet).fast_calls == 0
    assert_fast(handle)
    handle.save_pretrained(tmp_path)
    assert json.loads((tmp_path / "config.json").read_text())["_class_name"] == "UNet2DConditionModel"


CHANGES = {
    "weights": lambda unet: unet.load_state_dict(
        {k: 1.1 * w for k, w in unet.state_dict().items()}, assign=True
    ),
    "config": lambda unet: unet.register_to_config(center_input_sample=True),
    "child": lambda unet: setattr(unet, "conv_act", torch.nn.Tanh()),
    "FreeU": lambda unet: unet.enable_freeu(s1=0.9, s2=0.2, b1=1.3, b2=1.4),
    "hook": lambda unet: unet.register_forward_pre_hook(lambda _, args: (2 * args[0], *args[1:])) and None,
}


@pytest.mark.parametrize("change", CHANGES)
@pytest.mark.parametrize("through_the_handle", [False, True])
def test_a_change_to_either_holds_for_both(change, through_the_handle, unet, assert_fast):
    plain, handle = copy.deepcopy(unet), oneflow_compile(unet)
    before = denoise(handle)
    CHANGES[change](plain)
    CHANGES[change](handle if through_the_handle else unet)
    assert distance(expected := denoise(plain), before) > 1e-3
    assert distance(denoise(handle), expected) < 1e-5 and distance(denoise(unet), expected) < 1e-5
    assert_fast(handle)


def test_a_whole_vae_decodes_fast_and_its_original_does_not(assert_fast):
    vae, latent = tiny_pipelines.sd().vae, noise(2, 4, 8, 8)
    handle = oneflow_compile(vae)
    vae.enable_slicing()
    assert handle.use_slicing and distance(handle.decode(latent).sample, vae.decode(latent).sample) < 1e-5
    assert_fast(handle)
    assert surestep.report(vae).fast_calls == 0 and not isinstance(vae.decoder, DeployableModule)
    del vae.use_slicing
    assert not hasattr(handle, "use_slicing")


@pytest.mark.parametrize("duplicate", [copy.deepcopy, lambda handle: pickle.loads(pickle.dumps(handle))])
def test_a_copy_is_a_handle_of_its_own(duplicate, unet, assert_fast):
    expected = denoise(handle := oneflow_compile(unet))
    twin = duplicate(handle)
    CHANGES["weights"](unet)
    assert distance(denoise(twin), expected) < 1e-5 and distance(denoise(handle), expected) > 1e-3
    assert twin.conv_in is twin._torch_module.conv_in
    assert_fast(twin)


def test_what_pickles_of_format_1_name_still_builds_a_handle():
    build = pkgutil.resolve_name("surestep_onediff.handles:blank_handle")
    handle = oneflow_compile(torch.nn.Tanh())
    assert handle.__reduce_ex__(2)[:2] == (build, (DeployableModule, torch.nn.Tanh, 1))
    for name in (
        b"surestep_onediff.deployable\nDeployableModule",
        b"handles\n_Link",
        b"deployable\n_Deployment",
    ):
        assert name in pickle.dumps(handle, 2)


def test_a_pickle_of_a_newer_format_is_refused(monkeypatch):
    newer = handles.PICKLE_FORMAT + 1
    with monkeypatch.context() as patch:
        patch.setattr(handles, "PICKLE_FORMAT", newer)
        pickled = pickle.dumps(oneflow_compile(torch.nn.Tanh()))
    with pytest.raises(surestep.SurestepError, match=f"in format {newer},.* needs a newer surestep-onediff"):
        pickle.loads(pickled)


def test_a_module_that_is_wrapped_already_keeps_its_wrapper(unet):
    own = unet.forward
    expected = own(2 * noise(1, 4, 8, 8).to(unet.device), 5, noise(1, 3, 32).to(unet.device)).sample
    unet.forward = lambda sample, *args: own(2 * sample, *args)
    handle = oneflow_compile(unet)
    assert isinstance(handle, DeployableModule) and handle._torch_module is unet
    assert distance(denoise(handle), expected) < 1e-5


def test_a_deleted_handle_frees_the_weights_at_once():
    denoise(handle := oneflow_compile(tiny_pipelines.sd().unet))
    weight = weakref.ref(handle.conv_in.weight)
    gc.collect()
    gc.disable()
    try:
        del handle
        assert weight() is None
    finally:
        gc.enable()
