"""Every form of call is checked before its first use. The faults here are injected, and all are finite."""

import copy
import sys
import warnings
from contextlib import nullcontext
from functools import partial
from unittest.mock import Mock

import pytest
import torch
from tiny_models import CASES, Twins, add_lora, noise

import surestep
from surestep import ops
from surestep.ops import fp8, int8, op, selfcheck
from surestep.ops.forms import example_of, form_of
from surestep.runtime import dispatch, quantizing
from surestep.utils import torch_private
from surestep.utils.metrics import distance

SMALL = (1, 4, 4)
REFUSAL = "CUDA error: CUBLAS_STATUS_NOT_SUPPORTED when calling `cublasLtMatmulAlgoGetHeuristic`"


def scaled_mm(fault):
    def multiply(x, weight, x_scales, weight_scales, bias, out_dtype, use_fast_accum, out=None):
        exact = (x.float() @ weight.float()) * x_scales * weight_scales + (0 if bias is None else bias)
        result = fault(exact, bias, out_dtype, out)
        result = exact.to(out_dtype) if result is None else result
        return result if out is None else out.copy_(result)

    return multiply


@pytest.fixture
def fp8_matmul(device, unchecked, monkeypatch):
    """Puts a function in the place of PyTorch's FP8 matmul."""
    monkeypatch.setattr(fp8, "has_scaled_mm", lambda device: True)
    if device.type == "cpu":
        monkeypatch.setattr(quantizing, "has_fp8_matmuls", lambda *_: not op.failures)
    return lambda fault: monkeypatch.setattr(torch_private, "scaled_mm", scaled_mm(fault))


def quantized_twins(name, device, dtype, **options):
    twins = Twins(name, device, dtype, fp8=True, **options)
    twins.tolerance = 0.05
    return twins


def test_fp16_without_a_bias_never_meets_the_kernel_that_writes_bf16(fp8_matmul, device):
    biases = []

    def as_in_cutlass(exact, bias, dtype, out):
        biases.append(bias)
        return exact.bfloat16().view(dtype) if bias is None else None

    fp8_matmul(as_in_cutlass)
    twins = quantized_twins("sd15", device, torch.float16)
    twins.agree(SMALL, calls=3)
    assert any(not bias.any() for bias in biases) and "multiplied in FP8" in str(twins.report)


@pytest.mark.parametrize(
    ("name", "is_faulty"),
    [
        ("sd15", lambda bias, dtype, out: bias is None),
        ("flux", lambda bias, dtype, out: out is not None),
        ("flux", lambda bias, dtype, out: dtype == torch.bfloat16 and out is None),
    ],
    ids=["no bias", "out=", "dtype"],
)
def test_a_fault_in_one_form_of_the_fp8_matmul_is_caught(name, is_faulty, fp8_matmul, device):
    fp8_matmul(lambda exact, *form: (-exact).to(form[1]) if is_faulty(*form) else None)
    twins = quantized_twins(name, device, torch.bfloat16, strict=False)
    with pytest.warns(UserWarning, match="in place of PyTorch's FP8 matmul, which is off by"):
        twins.agree(SMALL, calls=4)
    assert "dequantized for each matmul" in str(twins.report) and twins.report.plain_calls == 0
    with pytest.raises(surestep.SurestepError, match="goes without PyTorch's FP8 matmul"):
        twins.case.run(surestep.accelerate(twins.fast, fp8=True, strict=True), SMALL)


def test_a_shape_that_cublas_refuses_is_scaled_after_its_matmul(fp8_matmul, device, monkeypatch):
    monkeypatch.setattr(fp8, "_refused_shapes", set())
    monkeypatch.setattr(fp8, "_with_row_scales", row_scales := Mock(side_effect=RuntimeError(REFUSAL)))
    fp8_matmul(lambda *_: None)
    twins = quantized_twins("flux", device, torch.bfloat16)
    twins.agree(SMALL, calls=3)
    assert row_scales.call_count == len(fp8._refused_shapes) > 0
    assert "multiplied in FP8" in str(twins.report) and twins.report.plain_calls == 0


@pytest.fixture
def every_implementation(device, unchecked, monkeypatch):
    """On a CPU each op's reference stands in for its last implementation, so that it is checked."""
    if device.type == "cpu":
        for each in op.OPS:
            stand_in = each.implementations[-1]._replace(
                supports=lambda *_: True, run=each.reference, excerpt=None
            )
            monkeypatch.setattr(each, "implementations", [stand_in])
        monkeypatch.setattr(quantizing, "has_fp8_matmuls", lambda *_: True)
        monkeypatch.setattr(quantizing, "has_int8_matmuls", lambda *_: True)


def break_implementation(monkeypatch, name, is_faulty):
    """It then negates its first argument wherever `is_faulty` holds. Returns a list of those calls."""
    calls = []

    def run(right, x, *rest):
        if is_faulty(x, *rest):
            calls.append((x.values if isinstance(x, ops.FeatureMap) else x).neg_())
        return right(x, *rest)

    for each in op.OPS:
        broken = [
            own._replace(run=partial(run, own.run)) if own.name == name else own
            for own in each.implementations
        ]
        monkeypatch.setattr(each, "implementations", broken)
    return calls


def unpacked(twins):
    """A view keeps q, k and v from being packed."""
    twins.views = twins.fast.state_dict()


def with_lora(twins):
    for model in (twins.plain, twins.fast):
        add_lora(model)


# Forms that no block's probe makes, and one that a probe finds first.
FAULTS = {
    "layout": ("sd15", "cuBLAS's matmul with a residual", lambda out, *_: not out.is_contiguous(), with_lora),
    "out=": ("flux", "cuBLAS's matmul into a buffer", lambda x, w, b, out: not out.is_contiguous(), unpacked),
    "broadcast": (
        "wan",
        "the kernel for an adaptive norm",
        lambda x, u, g, s, *_: s is not None and len(s) == 1,
        None,
    ),
    "one sample": ("ddpm", "the kernels for GroupNorm", lambda x, *_: len(x.values) == 1, None),
    "any form": ("ddpm", "the kernel for a bias and a residual", lambda *_: True, None),
}


@pytest.mark.parametrize("fault", FAULTS)
def test_a_fault_in_one_form_disables_only_that_implementation(
    fault, device, every_implementation, monkeypatch
):
    name, implementation, is_faulty, change = FAULTS[fault]
    twins = Twins(name, device, strict=False)
    if change:
        change(twins)
    calls = break_implementation(monkeypatch, implementation, is_faulty)
    with pytest.warns(UserWarning, match=f"in place of {implementation}, which is off by") as caught:
        twins.agree(SMALL)
    twins.agree(SMALL)
    assert len(caught) == 1 and calls and op._sound and list(op.failures) == [(implementation, device)]
    assert (twins.report.plain_calls, twins.report.blocks_fast) == (0, twins.report.blocks_total)
    assert implementation in str(twins.report)


@pytest.mark.parametrize(
    "name", ["sdxl", "svd", "flux", "wan-from-image", "wan-vae-encode", "cogvideox-vae-decode"]
)
def test_no_op_runs_in_a_form_that_was_not_checked(name, device, every_implementation, monkeypatch):
    unchecked, call = [], op.Op.__call__

    def record(self, *args):
        result = call(self, *args)
        if dispatch._running.get() is not None and not op._only_references.get():
            chosen = [own.name for own in self.implementations if own.supports(*args)][:1]
            keys = [(name, device, self.form_of(args)) for name in chosen]
            unchecked.extend(key for key in keys if key not in op._sound)
        return result

    monkeypatch.setattr(op.Op, "__call__", record)
    model = CASES[name].build(device, torch.float16 if device.type == "cuda" else torch.float32)
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "surestep: quantize=.* has no effect")
        for quantize in (None, "fp8", *["int8"] * (name in ("sdxl", "flux"))):
            fast = surestep.accelerate(copy.deepcopy(model), quantize=quantize)
            for size in (SMALL, SMALL, (2, 6, 4), (2, 6, 4)):
                CASES[name].run(fast, size)
    assert len(op._sound) > 5 and (unchecked, op.failures) == ([], {})


@pytest.mark.parametrize("form", ["bias", "gates", "few_rows", "columns"])
def test_a_fault_in_one_form_of_the_int8_matmul_is_caught(form, new_machine, monkeypatch):
    from surestep.kernels import int8_matmul

    def faulty(*args, right=int8_matmul.matmul, **how):
        right(*args, **how)
        *_, bias, out = args
        if (how | {"bias": bias is None, "columns": not out.is_contiguous()}).get(form):
            out.neg_()

    monkeypatch.setattr(int8_matmul, "matmul", faulty)
    monkeypatch.setattr(int8, "has_tma", lambda device: False)
    x, weight, bias = (noise(*shape).to(new_machine).half() for shape in ((3, 64), (32, 64), (32,)))
    rows, matrix = (ops.quantize(each, None, ops.INT8) for each in (x, weight))
    expected, wide = ops.linear(rows, matrix, bias), x.new_zeros(3, 64)
    assert not op.failures and distance(expected, x @ weight.T + bias) < 0.02
    with pytest.warns(UserWarning, match="in place of the kernel for a matmul in INT8, which is off by"):
        assert distance(ops.linear(rows, matrix) + bias, expected) < 2e-3
        assert distance(ops.geglu(rows, matrix, bias), ops.gate(expected)) < 2e-3
        assert distance(ops.linear(rows, matrix, bias, few_rows=True), expected) < 2e-3
        ops.linear_into(wide[:, 32:], rows, matrix, bias)
    assert distance(wide[:, 32:], expected) < 2e-3 and not int8.has_int8_matmuls(new_machine, x.dtype)


def test_a_kernel_that_is_wrong_without_a_bias_is_caught_at_that_call(new_machine, monkeypatch, launches):
    name = "the kernel for each pixel's norm"
    break_implementation(monkeypatch, name, lambda x, bias, *_: bias is None)
    x, gamma = noise(1, 1, 1, 3, 8).to(new_machine), noise(8).to(new_machine)
    ops.pixel_norm(x, gamma, gamma, 1.0, False, out := torch.empty_like(x))
    assert launches == ["pixel_norm"] * 2 and not op.failures
    with pytest.warns(UserWarning, match=f"in place of {name}"):
        ops.pixel_norm(x, None, gamma, 1.0, False, out)
    torch.testing.assert_close(out, torch.nn.functional.normalize(x, dim=-1) * gamma)
    assert ops.gate(x).isfinite().all() and launches[-1] == "gate"


@pytest.mark.parametrize(
    "view",
    [
        lambda x: x,
        lambda x: x[:, :, 16:32],
        lambda x: x[:, 3:],
        lambda x: x[:1, :1],
        lambda x: x[:, :1].expand(-1, 9, -1),
        lambda x: x.transpose(0, 1),
        lambda x: x[:, :, 1:],
    ],
)
def test_an_example_is_small_and_has_the_form_of_its_call(view):
    x = view(noise(6, 40, 48))
    example = example_of(form := form_of(x, (2, 3)), torch.Generator())
    assert form_of(example, (2, 3)) == form and example.numel() <= 6 * x.shape[2]
    assert (example.is_contiguous(), example.stride(2)) == (x.is_contiguous(), x.stride(2))


def test_the_doctor_reaches_every_implementation(kernel_device, monkeypatch):
    reached = set()
    for each in op.OPS:
        counted = [
            own._replace(run=lambda *args, own=own: reached.add(own.name) or own.run(*args))
            for own in each.implementations
        ]
        monkeypatch.setattr(each, "implementations", counted)
    assert all(check.ok for check in selfcheck.check_kernels(kernel_device, (torch.float16,)))
    missed = {own.name for each in op.OPS for own in each.implementations} - reached
    missed.discard("FlashAttention 3")  # It is optional.
    if kernel_device.type == "cpu":
        missed = {name for name in missed if not any(word in name for word in ("cuBLAS", "cuDNN", "FP8"))}
    elif torch.cuda.get_device_capability()[0] != 9:
        pytest.skip("only Hopper runs every implementation")
    assert missed == set()


def test_a_fault_that_only_a_probe_shows_disables_only_that_implementation(
    device, every_implementation, monkeypatch
):
    """An op's own check takes other sizes than a probe's five rows."""
    name = "the kernel for a bias and a residual"
    break_implementation(monkeypatch, name, lambda x, *_: x.shape[1:3] == (5, 6))
    twins = Twins("ddpm", device, strict=False)
    with pytest.warns(UserWarning, match=f"in place of {name}, which makes .* fail its probe"):
        twins.agree((1, 10, 12))
    assert list(op.failures) == [(name, device)] and twins.report.blocks_fast == twins.report.blocks_total


@pytest.mark.parametrize("fault", [None, "wrong", "NaN input"])
def test_cudnns_attention_is_checked_on_rows_of_the_real_call(fault, unchecked, monkeypatch):
    """Each new shape costs cuDNN a second, so the check may bring none."""
    attention, shapes = sys.modules["surestep.ops.attention"]._attention, set()

    def run(q, *rest):
        shapes.add(q.shape)
        return attention.reference(q, *rest) * (-1 if fault else 1)

    stand_in = attention.implementations[-1]._replace(supports=lambda *_: True, run=run)
    monkeypatch.setattr(attention, "implementations", [stand_in])
    q, k, v = (noise(2, 70, 24, seed=seed) for seed in range(3))
    with pytest.warns(UserWarning, match="cuDNN") if fault == "wrong" else nullcontext():
        result = ops.attention(q * torch.nan if fault == "NaN input" else q, k, v, 3)
    assert shapes == {q.shape} and (bool(op.failures), bool(op._sound)) == (fault == "wrong", not fault)
    assert fault == "NaN input" or torch.equal(result, attention.reference(q, k, v, 3, False, None))
