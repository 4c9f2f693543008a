"""A call whose own arguments are not finite gives diffusers' result. Any other NaN still raises."""

import copy

import pytest
import tiny_pipelines
import torch
from seeding import noise

import surestep
from nexfort.quantization import quantize
from onediff.infer_compiler import oneflow_compile
from surestep.runtime.support import why_unsupported
from surestep.utils.metrics import distance

pytestmark = pytest.mark.skipif(bool(why_unsupported()), reason="no output is checked on an old stack")


@pytest.fixture
def unet(device):
    return tiny_pipelines.sd().unet.to(device)


def inputs_for(unet):
    return noise(2, 4, 8, 8).to(unet.device, unet.dtype), noise(2, 3, 32).to(unet.device, unet.dtype)


def assert_same(result, expected):
    assert not expected.isfinite().all()
    torch.testing.assert_close(result, expected, equal_nan=True)


@pytest.mark.parametrize("name", ["sample", "timestep", "encoder_hidden_states"])
def test_a_bad_argument_warns_and_the_next_call_is_fast(name, unet):
    handle, (sample, text) = oneflow_compile(unet), inputs_for(unet)
    good = {"sample": sample, "timestep": 5.0, "encoder_hidden_states": text}
    bad = copy.deepcopy(good)
    if name == "timestep":
        bad[name] = torch.nan
    else:
        bad[name][0, 0] = torch.inf  # The other half of the batch has a result.
    with pytest.warns(UserWarning, match=f"NaN or infinity in its argument {name}"):
        assert_same(handle(*bad.values()).sample, unet(**bad).sample)
    assert distance(handle(**good).sample, unet(**good).sample) < 1e-5
    assert (surestep.report(handle).fast_calls, surestep.report(handle).plain_calls) == (1, 1)


def test_a_wrapper_and_a_quantized_original_do_not_get_in_the_way(unet):
    own, (sample, text) = quantize(unet).forward, inputs_for(unet)
    sample[0] = torch.nan
    expected = type(unet).forward(unet, 2 * sample, 5, text).sample
    unet.forward = lambda sample, *args: own(2 * sample, *args)
    with pytest.warns(UserWarning, match="its argument sample"):
        assert_same(oneflow_compile(unet)(sample, 5, text).sample, expected)


def test_a_vae_that_its_pipeline_upcast_stays_so_for_the_call():
    pipe, latents = tiny_pipelines.sdxl().to(dtype=torch.float16), noise(2, 4, 8, 8).half()
    latents[0] = torch.nan
    settings = {"latents": latents, "num_inference_steps": 1, "guidance_scale": 1, "output_type": "pt"}
    expected = pipe(["a", "b"], **settings).images
    pipe.vae.decoder = oneflow_compile(pipe.vae.decoder)
    with pytest.warns(UserWarning, match="Decoder was given NaN"):
        assert_same(pipe(["a", "b"], **settings).images, expected)
    assert pipe.vae.decoder.conv_in.weight.dtype == torch.float16


def test_a_bad_weight_still_raises_even_after_a_bad_argument_and_with_infinity_in_a_mask(unet):
    handle, (sample, text) = oneflow_compile(unet), inputs_for(unet)
    with pytest.warns(UserWarning, match="its argument sample"):
        handle(sample * torch.nan, 5, text)
    unet.conv_out.bias[0] = torch.nan
    mask = torch.tensor([0, 0, -torch.inf], device=unet.device).expand(2, 1, 3)
    with pytest.raises(surestep.NonFiniteError, match=r"conv_out\.bias"):
        handle(sample, 5, text, encoder_attention_mask=mask)


def test_huge_finite_garbage_is_survived(unet):
    handle, (sample, text) = oneflow_compile(unet.half()), inputs_for(unet)
    with pytest.warns(UserWarning, match="fp32"):
        assert handle(torch.full_like(sample, 65000), 5, text).sample.isfinite().all()
    assert distance(handle(sample, 5, text).sample, unet(sample, 5, text).sample) < 1e-2
