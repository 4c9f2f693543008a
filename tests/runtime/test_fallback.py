"""What a rewrite does not understand goes to diffusers and into the report, and its neighbours stay fast."""

import functools

import diffusers
import pytest
import torch
from diffusers.models.attention_processor import AttnProcessor2_0
from diffusers.models.resnet import ResnetBlock2D
from tiny_models import CASES, Case, Twins, add_lora, noise

import surestep
from surestep import ops
from surestep.models import unet

RESNET = "down_blocks.0.resnets.0"
TRANSFORMER = "down_blocks.0.attentions.0"
BLOCK = f"{TRANSFORMER}.transformer_blocks.0"


def assert_only_fell_back(twins, name, reason):
    report = twins.report
    noted = [each for each in report.fallbacks if not each.reason.startswith(("has no CUDA", "has no fast"))]
    assert [(fallback.block, reason in fallback.reason) for fallback in noted] == [(name, True)]
    assert report.plain_calls == 0 and report.blocks_fast >= report.blocks_total - 1
    assert name in str(report)


def add_hook(name):
    def tilt(module, inputs, output):
        return 2 * output + torch.linspace(0, 1, output.shape[-1], device=output.device)

    return lambda model: model.get_submodule(name).register_forward_hook(tilt)


@pytest.mark.parametrize(
    "name",
    [
        "conv_in",
        *(
            f"{RESNET}.{layer}"
            for layer in ("norm1", "conv1", "time_emb_proj", "norm2", "nonlinearity", "conv2")
        ),
        *(f"{TRANSFORMER}.{layer}" for layer in ("norm", "proj_in", "proj_out")),
        *(f"{BLOCK}.{layer}" for layer in ("norm2", "attn1", "attn1.to_v", "attn2.to_out.0", "norm3")),
        *(f"{BLOCK}.{layer}" for layer in ("ff", "ff.net.0", "ff.net.0.proj", "ff.net.2")),
        "up_blocks.0.upsamplers.0.conv",
        "up_blocks.0.resnets.0.conv_shortcut",
    ],
)
def test_a_hooked_layer_is_called(name, device):
    twins = Twins("sd15", device, strict=False)
    twins.follow(add_hook(name))
    assert_only_fell_back(twins, name, "has a hook")


@pytest.mark.parametrize(
    ("layer", "block"),
    [
        (f"{RESNET}.temporal_res_block.conv2", RESNET),
        (f"{TRANSFORMER}.temporal_transformer_blocks.0.attn1", TRANSFORMER),
    ],
)
def test_a_hook_over_frames_sends_its_block_to_diffusers(layer, block, device):
    twins = Twins("svd", device, strict=False)
    twins.follow(add_hook(layer))
    assert_only_fell_back(twins, block, "has a hook")


def test_a_hook_around_a_block_may_write_into_its_output(kernel_device, monkeypatch):
    if kernel_device.type == "cpu":  # Interpreted, the probes take long.
        monkeypatch.setattr("surestep.runtime.guards.probe.failing", lambda *_: {})
    twins = Twins("vae-decode", kernel_device)

    def brighten(module, inputs, output):
        output.data[:, :8] += 3

    twins.agree((1, 2, 2))
    for model in (twins.plain, twins.fast):
        model.decoder.mid_block.resnets[0].register_forward_hook(brighten)
    twins.agree((1, 2, 2))
    assert twins.report.blocks_fast == twins.report.blocks_total


class Halving(AttnProcessor2_0):
    def __call__(self, attn, hidden_states, encoder_hidden_states=None, attention_mask=None):
        return super().__call__(attn, hidden_states, encoder_hidden_states, attention_mask) / 2


def test_a_users_processor_runs(device):
    twins = Twins("sd15", device, strict=False)
    twins.follow(lambda model: model.get_submodule(f"{BLOCK}.attn2").set_processor(Halving()))
    assert_only_fell_back(twins, f"{BLOCK}.attn2", "Halving")
    with pytest.raises(surestep.SurestepError, match="attn2 has the processor Halving"):
        twins.case.run(surestep.accelerate(twins.fast, strict=True))


class Negated(ResnetBlock2D):
    def forward(self, *args, **kwargs):
        return -super().forward(*args, **kwargs)


def test_a_subclass_keeps_its_own_forward(device):
    twins = Twins("sd15", device, strict=False)
    twins.follow(lambda model: setattr(model.get_submodule(RESNET), "__class__", Negated))
    assert_only_fell_back(twins, RESNET, "Negated")


def test_a_patched_class_keeps_its_patch(device, monkeypatch):
    twins = Twins("sd15", device, strict=False)
    own = ResnetBlock2D.forward
    halved = functools.wraps(own)(lambda *args, **kwargs: own(*args, **kwargs) / 2)
    twins.follow(lambda model: monkeypatch.setattr(ResnetBlock2D, "forward", halved))
    assert 0 < twins.report.blocks_fast < twins.report.blocks_total


def test_dora_runs_in_peft_on_contiguous_weights(device):
    twins = Twins("sd15", device, strict=False)
    twins.follow(lambda model: add_lora(model, use_dora=True))
    assert twins.report.plain_calls == 0 and "is a variant of LoRA" in str(twins.report)
    assert twins.fast.get_submodule(RESNET).conv1.base_layer.weight.is_contiguous()


def test_a_mask_is_honoured(device):
    twins = Twins("sd15", device, strict=False)
    twins.follow(lambda model: None, encoder_attention_mask=torch.tensor([[1, 1, 0, 0, 0, 0, 0]] * 2))
    assert all("attn2" in name for _, name, reason in twins.report.fallbacks if "CUDA graph" not in reason)
    assert "was given a mask" in str(twins.report)


@pytest.mark.parametrize(
    "settings",
    [{"resnet_time_scale_shift": "scale_shift"}, {"downsample_type": "resnet", "upsample_type": "resnet"}],
)
def test_unusual_blocks_run_as_they_were(settings, device, monkeypatch):
    usual = CASES["ddpm"]
    blocks = {"down_block_types": ("AttnDownBlock2D",) * 2, "up_block_types": ("AttnUpBlock2D",) * 2}
    monkeypatch.setitem(
        CASES, "unusual", Case(diffusers.UNet2DModel, usual.settings | blocks | settings, usual.inputs)
    )
    twins = Twins("unusual", device, strict=False)
    twins.agree(calls=3)
    assert 0 < twins.report.blocks_fast < twins.report.blocks_total


def test_autocast_runs_plainly(device):
    twins = Twins("sd15", device, strict=False)
    with torch.autocast(device.type, torch.bfloat16):
        assert twins.agree().dtype == torch.bfloat16
    assert twins.report.plain_calls == 1 and "autocast" in str(twins.report)


def test_a_rewrite_that_fails_its_probe_is_not_used(device, monkeypatch):
    right = unet.BLOCKS.rewrites[ResnetBlock2D]
    wrong = right._replace(forward=lambda *args, **kwargs: 1.05 * right.forward(*args, **kwargs))
    monkeypatch.setitem(unet.BLOCKS.rewrites, ResnetBlock2D, wrong)
    twins = Twins("ddpm", device, strict=False)
    with pytest.warns(UserWarning, match="leaves ResnetBlock2D to diffusers"):
        twins.agree()
    assert 0 < twins.report.blocks_fast < twins.report.blocks_total
    assert "on a probe" in str(twins.report)


def raise_error(x, *args, **kwargs):
    raise RuntimeError("the kernel broke")


@pytest.mark.parametrize("fault", [raise_error, lambda x, *args, **kwargs: x * torch.nan])
def test_a_failed_call_is_rerun_from_a_clean_start(fault, device, monkeypatch):
    twins = Twins("sd15", device, strict=False, graphs=False)
    twins.agree()
    upsample = ops.upsample_conv
    monkeypatch.setattr(ops, "upsample_conv", lambda x, *args: upsample(fault(x), *args))
    # The UNet has popped these by the time it fails.
    with pytest.warns(UserWarning, match="rerun by diffusers"):
        twins.agree(down_intrablock_additional_residuals=[noise(2, 32, 8, 12), noise(2, 64, 4, 6)])
    assert (twins.report.fast_calls, twins.report.plain_calls) == (1, 1)


def test_a_users_mistake_gets_diffusers_own_error(device):
    twins = Twins("sd15", device, strict=False)
    with pytest.raises(RuntimeError, match="shapes cannot be multiplied"):
        twins.case.run(twins.fast, encoder_hidden_states=noise(2, 7, 25))
    twins.agree()
