"""Weights that another library has quantized keep the rest of their block fused or compiled."""

import pytest
import torch
from diffusers.hooks.layerwise_casting import apply_layerwise_casting_hook
from quantized_models import without_rewrites
from tiny_models import CASES, Twins, add_lora, first_cases
from tiny_streaming import component_of, place
from torch import nn

import surestep
from surestep import ops
from surestep.models.registry import spec_of_class
from surestep.models.stacks import repeated_blocks
from surestep.runtime.step_cache import scope
from surestep.utils.arguments import map_tensors, tensors_in
from surestep.utils.metrics import distance

SMALL = (2, 4, 4)
FAMILIES = [
    name for name in first_cases() if getattr(spec_of_class(CASES[name].cls), "is_transformer", False)
]
# GGUF packs 32 channels together.
WIDTHS = {"num_attention_heads": 2}


def replace_linears(model, convert):
    for name, layer in list(model.named_modules()):
        if type(layer) is nn.Linear and "blocks" in name and layer.in_features % 32 == 0:
            parent, _, own = name.rpartition(".")
            setattr(model.get_submodule(parent), own, convert(layer))


def by_gguf(model):
    gguf = pytest.importorskip("gguf")
    from diffusers.quantizers.gguf.utils import GGUFLinear, GGUFParameter

    def convert(layer, kind=gguf.GGMLQuantizationType.Q4_0):
        new = GGUFLinear(layer.in_features, layer.out_features, compute_dtype=layer.weight.dtype)
        packed = torch.from_numpy(gguf.quants.quantize(layer.weight.numpy(), kind))
        new.weight, new.bias = GGUFParameter(packed, quant_type=kind), layer.bias
        return new

    replace_linears(model, convert)


def by_bitsandbytes(model, name, **settings):
    def convert(layer):
        new = getattr(pytest.importorskip("bitsandbytes").nn, name)(
            layer.in_features, layer.out_features, layer.bias is not None, **settings
        )
        new.load_state_dict(layer.state_dict())
        return new

    replace_linears(model, convert)


def by_torchao(model):
    quantization = pytest.importorskip("torchao.quantization")
    for block in repeated_blocks(model):
        quantization.quantize_(block, quantization.Int8WeightOnlyConfig())


QUANTIZERS = {
    "GGUF": by_gguf,
    "bitsandbytes 4": lambda model: by_bitsandbytes(model, "Linear4bit", quant_type="nf4"),
    "bitsandbytes 8": lambda model: by_bitsandbytes(model, "Linear8bitLt", has_fp16_weights=False),
    "torchao": by_torchao,
    "layerwise casting": lambda model: model.enable_layerwise_casting(torch.float8_e4m3fn, torch.float32),
}
pytestmark = pytest.mark.filterwarnings("ignore:MatMul8bitLt")


def build(case, quantizer, device):
    QUANTIZERS[quantizer](model := case.build())
    return nn.Module.to(model, device)


def run(case, model, device, **changes):
    inputs = case.inputs(*SMALL) | changes
    return model(
        **{key: value.to(device) if torch.is_tensor(value) else value for key, value in inputs.items()}
    )[0]


def tolerance(quantizer):
    """These two round their inputs, which blows up the least difference."""
    return 1e-2 if quantizer.startswith("bitsandbytes") else 1e-5


def narrowed(case):
    return case._replace(settings=case.settings | WIDTHS)


@pytest.mark.parametrize("quantizer", QUANTIZERS)
def test_a_rewritten_block_stays_fused(quantizer, device, cpu_graphs, monkeypatch):
    case = narrowed(CASES["flux"])
    plain, fast = (build(case, quantizer, device) for _ in range(2))
    surestep.accelerate(fast, strict=True)
    expected, norms, norm = run(case, plain, device), [], ops.adaptive_norm
    assert distance(run(case, fast, device), expected) < tolerance(quantizer)
    monkeypatch.setattr(ops, "adaptive_norm", lambda *args, **how: norms.append(None) or norm(*args, **how))
    assert all(distance(run(case, fast, device), expected) < tolerance(quantizer) for _ in range(2))
    assert distance(expected, run(case, case.build(device), device)) > 1e-4 and len(norms) == 2 * 12
    report = surestep.report(fast)
    assert (report.blocks_fast, report.fast_calls, report.graphs_captured) == (4, 3, 0)
    assert len(report.fallbacks) == 1 and f"layers are quantized by {quantizer.rstrip(' 48')}" in str(report)


@pytest.mark.parametrize("quantizer", QUANTIZERS)
def test_a_generic_block_stays_compiled(quantizer, device, traced_graphs):
    case = narrowed(without_rewrites())
    plain, fast = (build(case, quantizer, device) for _ in range(2))
    surestep.accelerate(fast, strict=True)
    expected = run(case, plain, device)
    assert all(distance(run(case, fast, device), expected) < tolerance(quantizer) for _ in range(2))
    report = surestep.report(fast)
    assert (report.blocks_fast, report.fast_calls, report.fallbacks) == (3, 2, []) and traced_graphs
    assert [weight.dtype for weight in fast.parameters()] == [weight.dtype for weight in plain.parameters()]


@pytest.mark.parametrize("quantizer", QUANTIZERS)
@pytest.mark.parametrize("is_rewritten", [True, False])
def test_they_stream(quantizer, is_rewritten, streaming_device, uncompiled):
    case = narrowed(CASES["flux"] if is_rewritten else without_rewrites())
    case = case._replace(settings=case.settings | {"num_single_layers": 6})
    resident = surestep.accelerate(build(case, quantizer, streaming_device), strict=True)
    streamed = place(build(case, quantizer, "cpu"), 0.1, strict=True)
    for _ in range(2):
        assert torch.equal(run(case, streamed, streaming_device), run(case, resident, streaming_device))
    assert component_of(streamed).blocks.streamed and surestep.report(streamed).fast_calls == 2


@pytest.mark.parametrize("quantizer", ["GGUF", "layerwise casting"])
def test_a_hook_on_such_a_layer_still_runs(quantizer, device):
    case = narrowed(CASES["flux"])
    plain, fast = (build(case, quantizer, device) for _ in range(2))
    before = run(case, surestep.accelerate(fast), device)
    for model in (plain, fast):
        model.transformer_blocks[0].attn.to_v.register_forward_hook(lambda *io: 3 * io[2])
    expected = run(case, plain, device)
    assert distance(run(case, fast, device), expected) < 1e-5 < 1e-3 < distance(before, expected)
    assert "transformer_blocks.0.attn.to_v" in [block for _, block, _ in surestep.report(fast).fallbacks]


@pytest.mark.parametrize("quantizer", ["GGUF", "bitsandbytes 4"])
def test_a_loras_scale_and_the_step_cache(quantizer, device):
    case = narrowed(CASES["flux"])
    plain, fast = (build(case, quantizer, device) for _ in range(2))
    surestep.accelerate(fast, step_cache=2)
    for model in (plain, fast):
        add_lora(model)
    outputs = []
    for scale in (1.0, 4.0):
        outputs.append(run(case, plain, device, joint_attention_kwargs={"scale": scale}))
        result = run(case, fast, device, joint_attention_kwargs={"scale": scale})
        assert distance(result, outputs[-1]) < tolerance(quantizer)
    with scope.generation():
        for step in range(4):
            run(case, fast, device, timestep=torch.full((2,), 1 - step / 10))
    report = surestep.report(fast)
    assert distance(*outputs) > 0.03 and report.blocks_fast == 4 and "from the step cache: 2" in str(report)


@pytest.mark.parametrize("name", FAMILIES)
def test_every_family_runs_around_cast_layers(name, device):
    """Layerwise casting needs no other library."""
    twins = Twins(name, device, strict=False)
    for model in (twins.plain, twins.fast):
        blocks = filter(spec_of_class(type(model)).is_block, model.modules())
        for layer in {layer for block in blocks for layer in block.modules()}:
            if type(layer) is nn.Linear:
                apply_layerwise_casting_hook(layer, torch.float64, torch.float32, False)
    inputs = map_tensors(lambda tensor: tensor.to(device), twins.case.inputs(*SMALL))
    expected, result = (tensors_in(model(**inputs)) for model in (twins.plain, twins.fast))
    assert max(map(distance, result, expected)) < 1e-5
    assert twins.report.blocks_fast == twins.report.blocks_total, str(twins.report)
