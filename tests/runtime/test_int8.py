"""`quantize="int8"` and `"auto"` on rewritten models."""

import pytest
import torch
from quantized_models import Rounded, quantized_names
from tiny_models import CASES, add_lora, noise

import surestep
from surestep import ops
from surestep.ops import int8
from surestep.runtime import quantizing
from surestep.runtime.step_cache import scope
from surestep.utils.metrics import distance
from surestep.weights import transfer

SMALL = (1, 4, 4)


@pytest.fixture
def matmul_dtype(device, monkeypatch):
    """One in which the device multiplies in INT8."""
    if device.type == "cpu":
        monkeypatch.setattr(quantizing, "has_int8_matmuls", lambda *_: True)
    return torch.float32 if device.type == "cpu" else torch.float16


@pytest.fixture
def inputs(monkeypatch):
    """The classes of what INT8 matmuls were given."""
    seen, matmul = [], int8.matmul
    monkeypatch.setattr(
        int8, "matmul", lambda x, *rest, **how: seen.append(type(x)) or matmul(x, *rest, **how)
    )
    return seen


@pytest.mark.parametrize("name", ["svd", "flux"])
def test_without_int8_matmuls_only_the_weights_are_rounded(name, device):
    pair = Rounded(name, device, quantize="int8")
    pair.agree()
    assert "stored in INT8, and dequantized for each matmul" in str(surestep.report(pair.fast))
    assert not any("conv" in key for key in quantized_names(pair.fast))


@pytest.mark.parametrize(
    "name", ["sdxl", "controlnet", "flux", "flux2", "sd3.5", "qwen-image-edit", "z-image", "wan-from-image"]
)
def test_matmuls_in_int8_stay_near_the_exact_result(name, device, matmul_dtype, inputs, cpu_graphs):
    pair = Rounded(name, device, matmul_dtype, "int8")
    results = [pair.case.run(pair.fast, SMALL) for _ in range(3)]
    assert 1e-5 < distance(results[0], pair.case.run(pair.plain, SMALL)) < 0.015
    assert torch.equal(results[0], results[2]) and ops.Quantized in inputs
    assert "multiplied in INT8" in str(surestep.report(pair.fast))


def test_a_model_runs_on_the_kernels(kernel_device, launches, monkeypatch):
    monkeypatch.setattr(quantizing, "has_int8_matmuls", lambda *_: True)
    pair = Rounded("flux", kernel_device, torch.float16, "int8")
    assert distance(pair.case.run(pair.fast, SMALL), pair.case.run(pair.plain, SMALL)) < 0.015
    assert any(name.startswith("int8") for name in launches) and "quantize" in launches


def test_an_unmerged_lora_and_the_step_cache(device, matmul_dtype, inputs):
    pair = Rounded("flux", device, matmul_dtype, "int8")
    before = pair.case.run(pair.plain, SMALL)
    for model, quantize in ((pair.plain, None), (pair.fast, "int8")):
        add_lora(model)
        surestep.accelerate(model, quantize=quantize, step_cache=2, strict=True)
    steps = [{"timestep": pair.case.inputs(*SMALL)["timestep"] * factor} for factor in (1, 0.8, 0.6, 0.4)]
    with scope.generation():
        expected = [pair.case.run(pair.plain, SMALL, **step) for step in steps]
    with scope.generation():
        results = [pair.case.run(pair.fast, SMALL, **step) for step in steps]
    assert max(map(distance, results, expected)) < 0.015 < distance(expected[0], before)
    assert inputs and "calls from the step cache: 2" in str(surestep.report(pair.fast))


@pytest.mark.parametrize(
    ("name", "count"), [("flux", 6), ("qwen-image", 4), ("z-image", 3), ("sd3", 4), ("wan", 0), ("sdxl", 0)]
)
def test_modulation_layers_take_int8_beside_fp8(name, count, device, matmul_dtype, monkeypatch):
    pair, calls, matmul = Rounded(name, device, matmul_dtype), [], int8.matmul
    monkeypatch.setattr(
        int8, "matmul", lambda x, *rest, **how: calls.append((len(x), how)) or matmul(x, *rest, **how)
    )
    assert distance(pair.case.run(pair.fast, SMALL), pair.case.run(pair.plain, SMALL)) < 0.05
    assert calls == [(1, {"few_rows": True})] * count
    assert (f"{count} weights are stored in INT8, and multiplied" in str(surestep.report(pair.fast))) == bool(
        count
    )


@pytest.mark.parametrize("quantize", ["fp8", "int8"])
def test_a_large_weight_is_moved_and_quantized_in_pieces(quantize, device, monkeypatch):
    monkeypatch.setattr(transfer, "_PIECE_ELEMENTS", 100)
    monkeypatch.setattr(transfer, "_SMALL_ELEMENTS", 100)
    Rounded("flux", device, quantize=quantize).agree()
    values = noise(7, 5, 3, 3).to(device, memory_format=torch.channels_last)
    copy = transfer.copy_through(torch.empty(100), values)
    assert torch.equal(copy, values.cpu()) and copy.is_contiguous()


def test_another_format_starts_from_the_exact_weights(device, cpu_graphs):
    pair = Rounded("flux", device)
    first = pair.agree()
    surestep.accelerate(pair.fast, quantize="int8", strict=True)
    assert distance(pair.agree(), first) > 1e-4 and "FP8" not in str(surestep.report(pair.fast))


@pytest.mark.parametrize(("has_fp8", "chosen"), [(True, "FP8"), (False, "INT8")])
def test_auto_picks_fp8_where_the_gpu_multiplies_in_it(has_fp8, chosen, monkeypatch):
    monkeypatch.setattr(quantizing, "has_scaled_mm", lambda device: has_fp8)
    model = surestep.accelerate(CASES["sd15"].build(), quantize="auto", strict=True)
    assert f"{len(quantized_names(model))} weights are stored in {chosen}" in str(surestep.report(model))
