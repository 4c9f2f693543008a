"""An output is finite, or the call raises and says where the fault began."""

import copy
import warnings

import pytest
import tiny_pipelines
import torch
from tiny_models import Twins, noise

import surestep
from surestep.runtime.attachment import engine_of
from surestep.utils.metrics import distance
from surestep.weights.channels_last import as_stored

# A layer that feeds the residual stream, which then leaves fp16's range.
FEEDERS = {
    "sd15": "mid_block.resnets.0.conv2",
    "ddpm": "mid_block.resnets.0.conv2",
    "svd": "mid_block.resnets.0.spatial_res_block.conv2",
    "vae-decode": "decoder.mid_block.resnets.0.conv2",
    "video-vae-decode": "decoder.mid_block.resnets.0.spatial_res_block.conv2",
    "cogvideox-vae-decode": "decoder.mid_block.resnets.0.conv2.conv",
    "wan-vae-decode": "decoder.mid_block.resnets.0.conv2",
}


def overflowing(name, device, **options):
    twins = Twins(name, device, torch.float16, **options)
    if name.startswith("cogvideox"):  # A CPU convolves clips slowly in fp16.
        inputs = twins.case.inputs
        twins.case = twins.case._replace(inputs=lambda *size: inputs(1, 2, 4))
    twins.agree(calls=3)
    for model in (twins.plain, twins.fast):
        as_stored(model.get_submodule(FEEDERS[name]).weight).mul_(1000).mul_(500)
    assert not twins.case.run(twins.plain).isfinite().all()
    return twins


@pytest.mark.parametrize("name", FEEDERS)
def test_after_an_overflow_the_fast_path_runs_in_fp32(name, device):
    twins = overflowing(name, device, strict=False)
    expected = twins.case.run(copy.deepcopy(twins.plain).float())
    addresses = [as_stored(weight).data_ptr() for weight in twins.fast.parameters()]
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        outputs = [twins.case.run(twins.fast) for _ in range(4)]
    assert all(output.dtype == torch.float16 and distance(output, expected) < 2e-3 for output in outputs)
    assert sum("runs in fp32" in str(warning.message) for warning in caught) == 1
    assert [as_stored(weight).data_ptr() for weight in twins.fast.parameters()] == addresses
    assert (twins.report.fast_calls, twins.report.plain_calls) == (7, 0) and "runs in fp32" in str(
        twins.report
    )


def test_other_weights_run_fast_again(device):
    twins = overflowing("sd15", device, strict=False)
    with pytest.warns(UserWarning, match="runs in fp32"):
        twins.case.run(twins.fast)
    twins.plain = twins.case.build(device, torch.float16)
    twins.fast.load_state_dict(copy.deepcopy(twins.plain.state_dict()), assign=True)
    twins.agree()
    assert twins.report.fast_calls == 5 and not engine_of(twins.fast).stats.overflows


def test_strict_raises_instead_and_names_the_layer(device):
    twins = overflowing("sd15", device)
    with pytest.raises(surestep.NonFiniteError, match=r"its layer mid_block\.resnets\.0\.conv2"):
        twins.case.run(twins.fast)


@pytest.mark.parametrize("strict", [True, False])
@pytest.mark.parametrize("poison", [torch.nan, torch.inf])
def test_a_bad_input_is_named_and_leaves_the_model_usable(poison, strict, device):
    twins = Twins("sd15", device, torch.float16, strict=strict)
    twins.agree(calls=3)
    sample = noise(2, 4, 8, 12)
    sample[1, 2, 3, 4] = poison
    with pytest.raises(surestep.NonFiniteError, match=r"UNet2DConditionModel .* its argument sample"):
        twins.case.run(twins.fast, sample=sample)
    twins.agree()
    assert twins.report.fast_calls == 4


def test_a_bad_weight_is_named(device):
    twins = Twins("sd15", device, torch.float16, strict=False)
    twins.agree(calls=3)
    twins.fast.mid_block.resnets[1].norm2.bias[3] = torch.nan
    with pytest.raises(surestep.NonFiniteError, match=r"its weight mid_block\.resnets\.1\.norm2\.bias"):
        twins.case.run(twins.fast)


def sharpen_attention(model):
    for name, weight in model.named_parameters():
        if name.endswith(("to_q.weight", "to_k.weight")):
            weight.mul_(400)


@pytest.mark.parametrize("name", ["sd15", "svd", "vae-decode"])
def test_scores_beyond_fp16_need_no_rescue(name, device):
    twins = Twins(name, device, torch.float16)
    for model in (twins.plain, twins.fast):
        sharpen_attention(model)
    half = twins.plain.decoder if name == "vae-decode" else twins.plain
    attention = next(layer for layer in half.modules() if hasattr(layer, "to_q"))
    projected = []
    for layer in (attention.to_q, attention.to_k):
        layer.register_forward_hook(
            lambda *call: projected.append(attention.head_to_batch_dim(call[2]).float())
        )
    assert twins.case.run(twins.plain, (1, 3, 4)).isfinite().all()
    assert (projected[0] @ projected[1].mT).max() > torch.finfo(torch.float16).max
    # So sharp a softmax turns on the last bit of its scores, which leaves nothing to compare.
    assert twins.case.run(twins.fast, (1, 3, 4)).isfinite().all()
    assert (twins.report.fast_calls, twins.report.fallbacks) == (1, [])


@pytest.mark.parametrize(
    "fill",
    [torch.zeros_like, lambda x: torch.full_like(x, 300), lambda x: 2000 * x],
    ids=["zero", "flat", "huge"],
)
@pytest.mark.parametrize("name", ["sd15", "svd", "vae-decode", "vae-encode"])
def test_flat_and_huge_inputs_need_no_rescue(name, fill, device):
    twins = Twins(name, device, torch.float16)
    key, tensor = next(iter(twins.case.inputs(2, 8, 12).items()))
    twins.agree(**{key: fill(tensor)})
    assert twins.report.fast_calls == 1


def test_a_rescue_takes_positional_arguments_and_returns_a_tuple(device):
    twins = overflowing("svd", device, strict=False)
    inputs = twins.case.inputs(1, 4, 4, frames=14).values()
    arguments = [value.to(device, torch.float16) if torch.is_tensor(value) else value for value in inputs]
    with pytest.warns(UserWarning, match="runs in fp32"):
        (output,) = twins.fast(*arguments, return_dict=False)
    assert output.shape == (1, 14, 4, 4, 4) and output.isfinite().all()


def test_an_fp16_vae_that_is_not_upcast_gives_an_image(device):
    def draw(pipe):
        latents = noise(1, 4, 16, 16).to(device, pipe.dtype)
        return pipe("a cat", height=32, width=32, num_inference_steps=2, latents=latents, output_type="pt")[0]

    pipe = tiny_pipelines.sdxl().to(device, torch.float16)
    pipe.vae.get_submodule(FEEDERS["vae-decode"]).weight.mul_(1000).mul_(500)
    expected = draw(pipe)
    pipe.vae.to(torch.float16).register_to_config(force_upcast=False)
    assert draw(pipe).isnan().all()
    with pytest.warns(UserWarning, match="Decoder runs in fp32"):
        assert distance(draw(surestep.accelerate(pipe)), expected) < 1e-2
