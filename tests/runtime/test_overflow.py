"""An output is finite, or the call raises and says where the fault began."""

import copy
import warnings

import pytest
import torch
from tiny_models import Twins, noise

import surestep
from surestep.ops.selfcheck import distance

# A layer that feeds the residual stream, which then leaves fp16's range.
FEEDERS = {
    "sd15": "mid_block.resnets.0.conv2",
    "ddpm": "mid_block.resnets.0.conv2",
    "svd": "mid_block.resnets.0.spatial_res_block.conv2",
    "vae-decode": "decoder.mid_block.resnets.0.conv2",
    "video-vae-decode": "decoder.mid_block.resnets.0.spatial_res_block.conv2",
}


def overflowing(name, device, **options):
    twins = Twins(name, device, torch.float16, **options)
    twins.agree(calls=3)
    for model in (twins.plain, twins.fast):
        model.get_submodule(FEEDERS[name]).weight.mul_(1000).mul_(500)
    assert not twins.case.run(twins.plain).isfinite().all()
    return twins


@pytest.mark.parametrize("name", FEEDERS)
def test_an_overflow_is_redone_in_fp32_and_remembered(name, device):
    twins = overflowing(name, device, strict=False)
    expected = twins.case.run(copy.deepcopy(twins.plain).float())
    addresses = [weight.data_ptr() for weight in twins.fast.parameters()]
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        outputs = [twins.case.run(twins.fast) for _ in range(2)]
    assert all(output.dtype == torch.float16 and distance(output, expected) < 2e-3 for output in outputs)
    assert sum("runs in fp32" in str(warning.message) for warning in caught) == 1
    assert [weight.data_ptr() for weight in twins.fast.parameters()] == addresses
    assert twins.report.plain_calls == 2 and "runs in fp32" in str(twins.report)


def test_other_weights_run_fast_again(device):
    twins = overflowing("sd15", device, strict=False)
    with pytest.warns(UserWarning, match="runs in fp32"):
        twins.case.run(twins.fast)
    twins.plain = twins.case.build(device, torch.float16)
    twins.fast.load_state_dict(copy.deepcopy(twins.plain.state_dict()), assign=True)
    twins.agree()
    assert twins.report.fast_calls == 4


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
