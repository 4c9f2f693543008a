"""A quantized model beside a plain one, with the rounding worked out independently."""

import copy

import diffusers
import torch
from tiny_case import Case
from tiny_models import CASES

import surestep
from surestep.utils.metrics import distance
from surestep.weights.tensor import QuantizedWeight

# Sides that 8-bit matmuls take.
WIDER = {
    "wan-from-image": {
        "attention_head_dim": 16,
        "added_kv_proj_dim": 48,
        "ffn_dim": 64,
        "cross_attn_norm": True,
    }
}


def quantized_names(model):
    return [name for name, weight in model.named_parameters() if isinstance(weight, QuantizedWeight)]


class Rounded:
    """A quantized model, and a plain one that stands for its exact weights."""

    def __init__(self, name, device="cpu", dtype=torch.float32, quantize="fp8"):
        self.case = CASES[name]._replace(settings=CASES[name].settings | WIDER.get(name, {}))
        self.plain = self.case.build(device, dtype)
        self.fast = surestep.accelerate(copy.deepcopy(self.plain), quantize=quantize, strict=True)

    def oracle(self):
        """diffusers' own forward, on weights rounded here."""
        return self.case.run(rounded_like(self.fast, self.plain))

    def agree(self):
        """In fp32 only the weights are rounded. A third call is a graph's first replay."""
        results, expected = [self.case.run(self.fast) for _ in range(3)], self.oracle()
        assert all(distance(result, expected) < 2e-5 for result in results)
        assert quantized_names(self.fast) and distance(expected, self.case.run(self.plain)) > 1e-4
        return expected

    def follow(self, change):
        before = self.agree()
        change(self.plain)
        change(self.fast)
        assert distance(self.agree(), before) > 1e-3


def in_fp8(weight):
    scale = weight.float().abs().amax(tuple(range(1, weight.dim())), keepdim=True) / 448
    return (weight / scale).to(torch.float8_e4m3fn).float() * scale


def in_int8(weight):
    group = torch.ones(1, 1, device=weight.device)
    while len(group) < 256 and weight.shape[1] % (4 * len(group)) == 0:
        group = torch.kron(group, torch.eye(4, device=weight.device) - 0.5)
    rotated = (weight.float().reshape(-1, len(group)) @ group).view(weight.shape)
    scale = rotated.abs().amax(1, keepdim=True) / 127
    return (((rotated / scale).round() * scale).view(-1, len(group)) @ group).view(weight.shape)


def rounded_like(quantized, plain):
    """A copy of `plain`, with those weights rounded that `quantized` stores in 8 bits."""
    model = copy.deepcopy(plain)
    for name in quantized_names(quantized):
        weight, stored = model.get_parameter(name), quantized.get_parameter(name).stored
        weight.copy_({"FP8": in_fp8, "INT8": in_int8}[stored.format.name](weight))
    return model


def without_rewrites():
    """Ovis-Image is FLUX under other names."""

    def without_guidance(named):
        return {key: value for key, value in named.items() if not key.startswith(("pool", "guid"))}

    flux = CASES["flux"]
    settings = without_guidance(flux.settings) | {"num_layers": 0, "num_single_layers": 3}
    return Case(
        diffusers.OvisImageTransformer2DModel, settings, lambda *size: without_guidance(flux.inputs(*size))
    )
