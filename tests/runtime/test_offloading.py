"""Offloading works whether it is set before or after `accelerate`."""

import accelerate
import pytest
import torch
from tiny_models import CASES, text_inputs

import surestep
from surestep.utils.arguments import map_tensors
from surestep.utils.metrics import distance

CPU = torch.device("cpu")
OFFLOADS = {
    "model": lambda model, device: accelerate.cpu_offload_with_hook(model, device)[1],
    "sequential": lambda model, device: accelerate.cpu_offload(model, device),
    "blocks": lambda model, device: model.enable_group_offload(device, CPU, "block_level", 1),
    "leaves": lambda model, device: model.enable_group_offload(device, CPU, "leaf_level"),
}


@pytest.mark.parametrize("offloaded_first", [True, False])
@pytest.mark.parametrize("offload", OFFLOADS)
def test_an_offloaded_model_keeps_its_output(offload, offloaded_first, device):
    model = CASES["sd15"].build(device)
    inputs = map_tensors(lambda tensor: tensor.to(device), text_inputs(2, 8, 8))
    expected = model(**inputs).sample
    if not offloaded_first:
        surestep.accelerate(model)(**inputs)
    handle = OFFLOADS[offload](model.cpu(), device)
    if offloaded_first:
        surestep.accelerate(model)
    for _ in range(2):
        assert all(distance(model(**inputs).sample, expected) < 1e-5 for _ in range(3))
        if offload == "model":
            handle.offload()
    report = surestep.report(model)
    if offload in ("sequential", "leaves"):
        assert (report.blocks_fast, report.plain_calls) == (0, 6) and "has no fast layer" in str(report)
    else:
        assert report.fast_calls >= 6 and report.plain_calls == 0
