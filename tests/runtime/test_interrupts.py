"""Ctrl-C at any moment leaves the weights right, and the model usable."""

import copy
import os
import signal

import diffusers
import pytest
import torch
from interrupting import interrupt_at_each_step
from seeding import noise, seeded

import surestep
from surestep.runtime.attachment import engine_of
from surestep.utils.interrupts import uninterrupted
from surestep.utils.metrics import distance

# The files that change a model, or what is known of it.
FILES = ["runtime/attachment", "runtime/patching"]
FILES += [f"weights/{name}" for name in ("channels_last", "layout", "packing", "quantize", "tensor")]


class Tiny(torch.nn.Module):
    """A convolution to lay out, and an attention to pack and quantize."""

    def __init__(self):
        super().__init__()
        self.resnet = diffusers.models.resnet.ResnetBlock2D(in_channels=8, temb_channels=None, groups=2)
        self.block = diffusers.models.attention.BasicTransformerBlock(8, 1, 8)

    def forward(self, x):
        return self.block(self.resnet(x, None).flatten(2).mT)


def run(model):
    return model(noise(1, 8, 2, 2))


def accelerate(**options):
    return lambda model: surestep.accelerate(model, **options)


def scale_weights(model):
    for weight in model.parameters():
        weight.data = weight.data.clone()
        weight.mul_(1)


ACTIONS = {
    "accelerate": ([], accelerate()),
    "the first call": ([accelerate()], run),
    "restore": ([accelerate(), run], surestep.restore),
    "saving": ([accelerate(), run], torch.nn.Module.state_dict),
    "quantize": ([accelerate(), run], accelerate(fp8=True)),
    "dequantize": ([accelerate(fp8=True), run], accelerate()),
    "restore from FP8": ([accelerate(fp8=True), run], surestep.restore),
    "writing to FP8 weights": ([accelerate(fp8=True), run], scale_weights),
}


@pytest.mark.parametrize("name", ACTIONS)
def test_an_interrupt_at_any_step_leaves_the_weights_right(name):
    plain, (history, action) = seeded(Tiny), ACTIONS[name]
    exact, quantized = run(plain), run(surestep.accelerate(copy.deepcopy(plain), fp8=True))
    assert distance(quantized, exact) > 1e-3

    def prepare():
        model = copy.deepcopy(plain)
        for step in history:
            step(model)
        return model

    def check(model):
        is_quantized = engine_of(model) is not None and engine_of(model).options.quantize
        assert distance(run(model), quantized if is_quantized else exact) < 1e-5
        assert distance(run(surestep.accelerate(model)), exact) < 1e-5 and surestep.report(model).fast_calls
        for ours, theirs in zip(surestep.restore(model).parameters(), plain.parameters(), strict=True):
            assert type(ours) is torch.nn.Parameter and ours.is_contiguous() and torch.equal(ours, theirs)

    assert interrupt_at_each_step(prepare, action, check, FILES) > 10


def test_a_real_signal_waits_for_the_end_of_a_step(request):
    # A shell starts its background jobs with SIGINT ignored.
    inherited = signal.signal(signal.SIGINT, signal.default_int_handler)
    request.addfinalizer(lambda: signal.signal(signal.SIGINT, inherited))
    done = []
    with pytest.raises(KeyboardInterrupt), uninterrupted():
        os.kill(os.getpid(), signal.SIGINT)
        done.append(sum(range(10_000)))
    assert done and signal.getsignal(signal.SIGINT) is signal.default_int_handler
