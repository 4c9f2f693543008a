"""What FP8 computes, and what becomes of quantized weights in either format."""

import copy
import pickle

import pytest
import tiny_pipelines
import torch
from quantized_models import Rounded, quantized_names
from tiny_loras import has_weights, peft_layout, weights_of
from tiny_models import CASES, add_lora

import surestep
from surestep import lora, ops
from surestep.ops import fp8
from surestep.runtime import quantizing
from surestep.utils.metrics import distance

MODELS = ["sdxl", "controlnet", "svd", "flux", "sd3.5", "wan-from-image", "cogvideox-5b"]
FORMATS = pytest.mark.parametrize("quantize", ["fp8", "int8"])


@pytest.mark.parametrize("name", MODELS)
def test_without_fp8_matmuls_only_the_weights_are_rounded(name, device):
    pair = Rounded(name, device)
    pair.agree()
    assert "dequantized for each matmul" in str(surestep.report(pair.fast))
    assert not any("norm_" in key or "emb" in key or "conv_" in key for key in quantized_names(pair.fast))
    levels = {key.partition(".resnets")[0] for key in quantized_names(pair.fast) if "conv" in key}
    assert levels == ({"down_blocks.1", "mid_block", "up_blocks.0"} if name == "svd" else set())


@pytest.fixture
def matmul_dtype(device, monkeypatch):
    """One in which the device multiplies in FP8."""
    if device.type == "cpu":
        monkeypatch.setattr(quantizing, "has_fp8_matmuls", lambda *_: True)
    elif torch.cuda.get_device_capability() < (8, 9):
        pytest.skip("this GPU has no FP8 matmuls")
    return torch.float32 if device.type == "cpu" else torch.float16


@pytest.mark.parametrize(("name", "gain"), [*((name, 1) for name in MODELS), ("flux", 300), ("sd3.5", 300)])
def test_matmuls_in_fp8_stay_near_the_exact_result(name, gain, device, matmul_dtype, monkeypatch):
    pair = Rounded(name, device, matmul_dtype)
    for model in (pair.plain, pair.fast):  # Far past FP8's 448 within the feed-forwards, and no more after.
        for key, weight in model.named_parameters():
            weight *= gain if "ff.net.0.proj.weight" in key else 1
            weight /= gain if "ff.net.2.weight" in key else 1
    inputs, matmul = [], fp8.matmul
    monkeypatch.setattr(fp8, "matmul", lambda x, *rest: inputs.append(type(x)) or matmul(x, *rest))
    results = [pair.case.run(pair.fast) for _ in range(3)]
    assert distance(results[0], pair.case.run(pair.plain)) < 0.05
    assert distance(results[0], pair.oracle()) > 1e-4 and torch.equal(results[0], results[2])
    assert fp8.Quantized in inputs and "multiplied in FP8" in str(surestep.report(pair.fast))


def test_a_video_unets_resnets_convolve_in_fp8_and_follow_changes(device, matmul_dtype, monkeypatch):
    if not ops.has_fp8_convolutions(device):
        pytest.skip("this GPU has no FP8 convolutions")
    pair, calls, convolve = Rounded("svd", device, matmul_dtype), [], ops.fp8_conv
    surestep.accelerate(pair.fast, fp8=True, graphs=False)
    monkeypatch.setattr(ops, "fp8_conv", lambda *args, **kw: calls.append(None) or convolve(*args, **kw))
    filters = sum("conv" in key for key in quantized_names(pair.fast))
    changes = [
        (lambda block: block.temporal_res_block.conv2.weight.mul_(-4), 0),
        (lambda block: block.spatial_res_block.conv1.weight[:, :, 0].mul_(-3), 0),
        (lambda block: setattr(block.spatial_res_block.conv1, "padding_mode", "circular"), 1),
        (lambda block: block.spatial_res_block.norm2.register_forward_hook(lambda *io: -io[2]), 2),
        (lambda block: block.temporal_res_block.conv1.register_forward_hook(lambda *io: -io[2]), 4),
    ]
    for change, in_16_bits in changes:
        before = pair.oracle()
        for model in (pair.plain, pair.fast):
            change(model.up_blocks[0].resnets[-1])
        calls.clear()
        expected = pair.oracle()
        assert distance(pair.case.run(pair.fast), expected) < 0.05 < distance(before, expected)
        assert len(calls) == filters - in_16_bits


def test_a_video_unets_filters_come_back_whole(device, tmp_path):
    pair = Rounded("svd", device)
    pair.case.run(surestep.accelerate(pair.fast))  # Its filters are now channels-last.
    surestep.accelerate(pair.fast, fp8=True, strict=True)
    pair.agree()
    pair.fast.save_pretrained(tmp_path)
    pair.agree()
    for model in (pair.case.cls.from_pretrained(tmp_path).to(device), surestep.restore(pair.fast)):
        assert all(map(torch.equal, model.parameters(), pair.plain.parameters()))
    assert all(weight.is_contiguous() for weight in pair.fast.parameters())


def large_weights(model):
    return [
        weight for name, weight in model.named_parameters() if name.endswith("proj.weight") and "ff" in name
    ]


def rebind(model):
    for weight in large_weights(model):
        weight.data = 2 * weight.data


def through_views(model):
    for weight in large_weights(model):
        weight[:8] = 0.5
        weight.t().chunk(2)[1].neg_()


def add_to_data(model):
    for weight in large_weights(model):
        weight.data += 0.1


def scaled_weights(model):
    return {name: 1.25 * weight.to(model.device) for name, weight in model.state_dict().items()}


CHANGES = {
    "in place": lambda model: [weight.mul_(2) for weight in large_weights(model)],
    "in inference mode": torch.inference_mode()(through_views),
    "all at once": lambda model: torch._foreach_mul_(large_weights(model), 2),
    "through data": add_to_data,
    "through views": through_views,
    "through a state dict": lambda model: [weight.mul_(1.25) for weight in model.state_dict().values()],
    "rebound": rebind,
    "loaded": lambda model: model.load_state_dict(scaled_weights(model)),
    "assigned": lambda model: model.load_state_dict(scaled_weights(model), assign=True),
    "a LoRA": add_lora,
    "a fused LoRA": lambda model: (add_lora(model), model.fuse_lora(), model.unload_lora()),
}


@pytest.mark.parametrize("change", CHANGES)
def test_a_change_of_weights_takes_effect_and_survives_restore(change, device, cpu_graphs):
    pair = Rounded("sd15", device)
    pair.follow(CHANGES[change])
    assert surestep.report(pair.fast).plain_calls == 0
    surestep.restore(pair.fast)
    assert (
        not quantized_names(pair.fast)
        and distance(pair.case.run(pair.fast), pair.case.run(pair.plain)) < 1e-6
    )


@FORMATS
def test_restoring_gives_back_the_same_parameters_with_the_same_bits(quantize, device):
    model = CASES["flux"].build(device, torch.bfloat16)
    weights, values = list(model.parameters()), copy.deepcopy(model.state_dict())
    for undo in (surestep.restore, surestep.accelerate):
        CASES["flux"].run(surestep.accelerate(model, quantize=quantize, strict=True))
        assert quantized_names(model) and not quantized_names(undo(model))
        assert all(
            old is new and new.device == device for old, new in zip(weights, model.parameters(), strict=True)
        )
        assert all(torch.equal(values[name], weight) for name, weight in model.state_dict().items())


@FORMATS
def test_saved_copied_and_pickled_models_have_the_exact_weights(quantize, device, tmp_path):
    pair = Rounded("flux", device, quantize=quantize)
    expected, exact = pair.agree(), pair.case.run(pair.plain)
    pair.fast.save_pretrained(tmp_path)
    assert distance(pair.case.run(pair.case.cls.from_pretrained(tmp_path).to(device)), exact) < 1e-6
    for other in (copy.deepcopy(pair.fast), pickle.loads(pickle.dumps(pair.fast))):
        assert distance(pair.case.run(other), expected) < 2e-5
        assert distance(pair.case.run(surestep.restore(other)), exact) < 1e-6


@FORMATS
def test_moving_and_casting_keep_the_form(quantize, device):
    pair = Rounded("sd15", "cpu", torch.float16, quantize)
    for target in (torch.float32, device, "cpu", device):
        pair.plain.to(target)
        assert quantized_names(pair.fast.to(target))
        pair.agree()


@FORMATS
def test_switching_loras_leaves_the_same_bits(quantize, device):
    pipe = tiny_pipelines.sd().to(device)
    base, adapter = weights_of(pipe), peft_layout(pipe)
    bare = tiny_pipelines.draw(surestep.accelerate(pipe, quantize=quantize, strict=True))
    lora.load(pipe, adapter)
    merged = tiny_pipelines.sd().to(device)
    lora.load(merged, adapter)
    expected = tiny_pipelines.draw(surestep.accelerate(merged, quantize=quantize))
    assert distance(tiny_pipelines.draw(pipe), expected) < 1e-5 < 1e-2 < distance(bare, expected)
    lora.activate(pipe, [])
    assert (
        torch.equal(tiny_pipelines.draw(pipe), bare)
        and has_weights(pipe, base)
        and quantized_names(pipe.unet)
    )


def test_hooks_gradients_and_group_offloading(device):
    pair = Rounded("flux", device)
    surestep.accelerate(pair.fast, fp8=True)
    pair.follow(
        lambda model: model.transformer_blocks[0].attn.to_v.register_forward_hook(lambda *io: 2 * io[2])
    )
    with torch.enable_grad():
        for model in (pair.plain, pair.fast):
            pair.case.run(model).square().sum().backward()
    assert distance(*(large_weights(model)[0].grad for model in (pair.fast, pair.plain))) < 0.1
    pair.fast.zero_grad()
    pair.fast.enable_group_offload(device, num_blocks_per_group=1)
    inputs = {key: value.to(device) for key, value in pair.case.inputs(2, 4, 4).items()}
    assert distance(pair.fast(**inputs).sample, pair.plain(**inputs).sample) < 1e-5
    assert "not quantized: its layers are offloaded" in str(surestep.report(pair.fast))


def test_ignored_layers_and_models_with_nothing_to_hold():
    model = surestep.accelerate(CASES["flux"].build(), fp8=True, ignore="transformer_blocks")
    assert quantized_names(model) and all(name.startswith("single_") for name in quantized_names(model))
    for name in ("ddpm", "video-vae-decode"):
        with pytest.warns(UserWarning, match='quantize="fp8" has no effect'):
            surestep.accelerate(CASES[name].build(), fp8=True)


@FORMATS
def test_a_weight_that_is_not_finite_is_named(quantize, device):
    pair = Rounded("flux", device, quantize=quantize)
    large_weights(pair.fast)[0][0, 0] = torch.nan
    with pytest.raises(surestep.NonFiniteError, match=r"its weight .*proj\.weight"):
        pair.case.run(pair.fast)


@pytest.mark.gpu
def test_the_originals_leave_the_gpu():
    case = CASES["flux"]._replace(settings=CASES["flux"].settings | {"num_attention_heads": 32})
    model = case.build("cuda", torch.bfloat16)
    torch.ones(8, 8, device="cuda") @ torch.ones(8, 8, device="cuda")  # cuBLAS takes its workspace.
    before = torch.cuda.memory_stats()["requested_bytes.all.current"]
    surestep.accelerate(model, fp8=True, strict=True)
    elements = sum(model.get_parameter(name).numel() for name in quantized_names(model))
    assert before - torch.cuda.memory_stats()["requested_bytes.all.current"] > 0.95 * elements
