"""`quantize` on models without rewrites: compiled transformers, and text encoders."""

import copy
import pickle

import pytest
import tiny_pipelines
import torch
from interrupting import interrupt_at_each_step
from quantized_models import quantized_names, rounded_like, without_rewrites
from seeding import seeded
from tiny_models import add_lora, noise
from tiny_streaming import component_of, place
from tiny_text_encoders import WITHOUT_GRAPH, build_text_encoder
from torch import nn

import surestep
from surestep.models import quantizable
from surestep.ops import traced
from surestep.runtime import quantizing
from surestep.utils.metrics import distance

SMALL = (2, 4, 4)


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.attn, self.norm_linear, self.router = nn.Linear(32, 32), nn.Linear(32, 32), nn.Linear(32, 2)
        self.read_directly = nn.Linear(32, 32, bias=False)

    def forward(self, x):
        x = x.to(self.attn.weight.dtype)
        update = self.attn(x) + self.norm_linear(x.mean(1))[:, None] + x @ self.read_directly.weight.T
        return x + update * self.router(x).softmax(2)[..., :1]


class Stack(nn.Module):
    _repeated_blocks = ("Block",)

    def __init__(self):
        super().__init__()
        self.blocks, self.last = nn.ModuleList(Block() for _ in range(4)), nn.Linear(32, 32)

    def forward(self, x):
        for block in self.blocks:
            x = block(x)
        return self.last(x)


@pytest.fixture
def matmul_dtype(device, monkeypatch):
    """One in which the device multiplies in 8 bits."""
    if device.type == "cpu":
        for name in ("has_fp8_matmuls", "has_int8_matmuls"):
            monkeypatch.setattr(quantizing, name, lambda *_: True)
    return torch.float32 if device.type == "cpu" else torch.float16


@pytest.mark.parametrize(("quantize", "error"), [("auto", 0.05), ("int8", 0.015)])
def test_a_compiled_transformer_multiplies_in_8_bits(
    quantize, error, device, matmul_dtype, traced_graphs, monkeypatch
):
    if device.type == "cpu":
        monkeypatch.setattr(quantizing, "has_scaled_mm", lambda device: True)
    case = without_rewrites()
    plain = case.build(device, matmul_dtype)
    fast = surestep.accelerate(copy.deepcopy(plain), quantize=quantize, strict=True)
    first, calls, linear = case.run(fast, SMALL), [], traced.linear
    monkeypatch.setattr(traced, "linear", lambda *args, **how: calls.append(None) or linear(*args, **how))
    second = case.run(fast, SMALL)
    assert len(calls) == len(quantized_names(fast)) == 18
    assert torch.equal(first, second) and distance(first, case.run(plain, SMALL)) < error
    assert distance(first, case.run(rounded_like(fast, plain), SMALL)) > 1e-4
    report = surestep.report(fast)
    assert report.blocks_fast == 3 and "multiplied in" in str(report) and "dequantized" not in str(report)
    assert 0 < len(traced_graphs) < 3


def test_a_users_blocks_follow_sizes_and_changes(device, traced_graphs):
    plain = seeded(Stack).to(device)
    fast = surestep.accelerate(copy.deepcopy(plain), quantize="fp8", strict=True)
    formats = {name: fast.get_parameter(name).stored.format.name for name in quantized_names(fast)}
    assert len(formats) == 12 and not any("router" in name or "last" in name for name in formats)
    assert (formats["blocks.0.attn.weight"], formats["blocks.0.norm_linear.weight"]) == ("FP8", "INT8")

    def agree(model, *shape):
        x = noise(*shape).to(device)
        expected = rounded_like(fast, plain)(x)
        assert distance(model(x), expected) < 1e-5 < distance(expected, plain(x))
        return expected

    before = agree(fast, 2, 5, 32)
    for shape in ((3, 7, 32), (4, 9, 32)):
        agree(fast, *shape)
    for model in (plain, fast):
        model.blocks[1].attn.weight.mul_(3)
    assert distance(agree(fast, 2, 5, 32), before) > 1e-2 and len(traced_graphs) == 2
    with torch.inference_mode():
        agree(fast, 2, 5, 32)
    agree(other := pickle.loads(pickle.dumps(fast)), 2, 5, 32)
    assert surestep.report(fast).blocks_fast == surestep.report(other).blocks_fast == 4
    assert all(map(torch.equal, surestep.restore(fast).parameters(), plain.parameters()))
    assert not quantized_names(fast)


def test_a_lora_a_hook_and_tied_weights(device, matmul_dtype, uncompiled):
    case = without_rewrites()
    plain = case.build(device, matmul_dtype)
    blocks = plain.single_transformer_blocks
    blocks[2].proj_mlp.weight = blocks[1].proj_mlp.weight
    fast = surestep.accelerate(copy.deepcopy(plain), quantize="int8")
    before = case.run(fast, SMALL)
    for model in (plain, fast):
        add_lora(model)
        model.single_transformer_blocks[0].attn.to_v.register_forward_hook(lambda *io: 2 * io[2])
    assert (
        distance(case.run(fast, SMALL), expected := case.run(plain, SMALL))
        < 0.015
        < distance(before, expected)
    )
    names = " ".join(quantized_names(fast))
    assert "to_q.base_layer" in names and "lora_" not in names and names.count("proj_mlp") == 1


def test_an_overflow_is_rerun_in_fp32(device, matmul_dtype, uncompiled):
    plain, x = seeded(Stack).to(device, torch.float16), 100 * noise(1, 3, 32).to(device, torch.float16)
    plain.blocks[3].attn.weight.mul_(1e4)
    plain.last.weight.mul_(1e-3)
    fast = surestep.accelerate(copy.deepcopy(plain), quantize="int8")
    with pytest.warns(UserWarning, match="in fp32"):
        assert not plain(x).isfinite().all() and distance(fast(x), plain.float()(x.float())) < 0.05


def test_compiled_blocks_stream_in_8_bits(streaming_device, matmul_dtype, traced_graphs):
    model, x = seeded(Stack).to(matmul_dtype), noise(2, 5, 32).to(streaming_device, matmul_dtype)
    resident = surestep.accelerate(copy.deepcopy(model), quantize="int8", strict=True).to(streaming_device)
    place(model, 0, quantize="int8", strict=True)
    assert all(torch.equal(model(x), resident(x)) for _ in range(2)) and component_of(model).blocks.streamed
    assert surestep.report(model).blocks_fast == 4 and "multiplied in INT8" in str(surestep.report(model))


def test_an_interrupt_leaves_no_stand_in_behind(uncompiled):
    model, x = surestep.accelerate(seeded(Stack), quantize="int8", strict=True), noise(1, 3, 32)
    expected, weights = model(x), list(model.parameters())

    def check(model):
        assert all(old is new for old, new in zip(weights, model.parameters(), strict=True))
        assert torch.equal(model(x), expected)

    assert (
        interrupt_at_each_step(lambda: model, lambda model: model(x), check, ["runtime/executors/stand_ins"])
        > 20
    )


@pytest.fixture
def large_encoders(monkeypatch):
    monkeypatch.setattr(quantizable, "LARGE_TEXT_ENCODER", 1)


@pytest.mark.parametrize(
    ("name", "quantize"),
    [("t5", "fp8"), ("umt5", "int8"), ("qwen3", "int8"), *((name, "fp8") for name in WITHOUT_GRAPH)],
)
def test_a_large_text_encoder_keeps_its_weights_in_8_bits(name, quantize, device, large_encoders, cpu_graphs):
    plain = build_text_encoder(name).to(device)
    fast = surestep.accelerate(
        copy.deepcopy(plain), quantize=quantize, strict=True, graphs="auto" if name in WITHOUT_GRAPH else True
    )
    tokens = torch.arange(2, 20, device=device).view(2, 9)

    def agree(model):
        expected = rounded_like(fast, plain)(tokens)[0]
        assert all(distance(model(tokens)[0], expected) < 2e-5 for _ in range(2))
        assert 1e-4 < distance(expected, plain(tokens)[0]) < 0.3
        return expected

    before, weight = agree(fast), quantized_names(fast)[2]
    assert surestep.report(fast).graphs_captured == (name not in WITHOUT_GRAPH)
    assert f"stored in {quantize.upper()}" in str(surestep.report(fast))
    assert not any("embed" in key or "shared" in key for key in quantized_names(fast))
    for model in (plain, fast):
        model.get_parameter(weight).mul_(-3)
    assert distance(agree(fast), before) > 1e-3
    if name in ("t5", "Llama"):
        agree(pickle.loads(pickle.dumps(fast)))
    assert torch.equal(surestep.restore(fast)(tokens)[0], plain(tokens)[0])


def test_a_small_or_ignored_text_encoder_stays_exact(monkeypatch):
    pipe = surestep.accelerate(tiny_pipelines.flux(), quantize="int8", strict=True)
    assert quantized_names(pipe.transformer) and not quantized_names(pipe.text_encoder_2)
    with pytest.warns(UserWarning, match="has no effect: the model .* less than a billion"):
        surestep.accelerate(pipe.text_encoder_2, quantize="int8")
    monkeypatch.setattr(quantizable, "LARGE_TEXT_ENCODER", 1)
    surestep.accelerate(pipe, quantize="int8", ignore="text_encoder", strict=True)
    assert quantized_names(pipe.text_encoder_2) and not quantized_names(pipe.text_encoder)
    assert tiny_pipelines.draw(pipe).isfinite().all()
    pipe.transformer.enable_group_offload(torch.device("cpu"), num_blocks_per_group=1)
    with pytest.warns(UserWarning, match="transformer cannot be quantized: its layers are offloaded"):
        surestep.accelerate(pipe, quantize="int8")
