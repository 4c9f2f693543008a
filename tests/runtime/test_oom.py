"""Out of memory, a call is redone in slices, with the untiled result."""

import pytest
import tiny_pipelines
import torch
from live_tensors import LiveTensors
from tiny_models import Twins, add_lora

import surestep
from surestep import ops
from surestep.blocks.vae import bands
from surestep.runtime.executors.rewritten import Rewritten
from surestep.runtime.recovery import oom

DECODERS = ["vae-decode", "video-vae-decode"]
pytestmark = pytest.mark.filterwarnings("ignore:.*rerun in slices")


@pytest.fixture
def band_counts(monkeypatch):
    counts, cut = [], bands._bands

    def count(*args):
        counts.append(0)
        for band in cut(*args):
            counts[-1] += 1
            yield band

    monkeypatch.setattr(bands, "_bands", count)
    return counts


@pytest.mark.parametrize("elements", [1, 10_000, 2**27])
@pytest.mark.parametrize("name", DECODERS)
def test_bands_give_the_untiled_image(name, elements, device, room, band_counts, monkeypatch):
    monkeypatch.setattr(oom, "SLICE_ELEMENTS", (2**28, elements))
    room.elements = elements
    twins = Twins(name, device)
    with pytest.warns(UserWarning, match="ran out of memory, and was rerun in slices") as caught:
        twins.agree((2, 11, 7), calls=2)
    assert len(caught) == 1 and "rerun in slices" in str(twins.report)
    assert (twins.report.fast_calls, band_counts[-1] > 1) == (2, elements < 2**27)


@pytest.mark.parametrize(("elements", "height"), [(1, 11), (1, 12), (3000, 21), (2**27, 11)])
def test_bands_give_the_untiled_latents(elements, height, device, room, band_counts, monkeypatch):
    monkeypatch.setattr(oom, "SLICE_ELEMENTS", (elements,))
    twins = Twins("vae-encode", device)
    twins.agree((2, height, 7))
    assert (twins.report.fast_calls, band_counts[-1] > 1) == (1, elements < 2**27)


@pytest.mark.parametrize("name", DECODERS)
def test_bands_on_the_kernels(name, kernel_device, room, launches, monkeypatch):
    monkeypatch.setattr(oom, "SLICE_ELEMENTS", (1,))
    if kernel_device.type == "cpu":
        if name.startswith("video"):
            pytest.skip("takes minutes in the interpreter, as the probes would")
        monkeypatch.setattr("surestep.runtime.guards.probe.failing", lambda *args: {})
    Twins(name, kernel_device, torch.float16).agree((1, 2, 1) if kernel_device.type == "cpu" else (1, 3, 2))
    assert "coarsen" in launches


@pytest.mark.parametrize("name", DECODERS)
def test_the_last_block_holds_little_but_its_input_and_output(name, room, monkeypatch):
    monkeypatch.setattr(oom, "SLICE_ELEMENTS", (2**15,))
    twins = Twins(name)
    # The middle block is not sliced. In a real VAE it has a sixteenth as many positions again.
    for model in (twins.plain, twins.fast):
        model.decoder.mid_block.attentions[0] = None if name == "vae-decode" else torch.nn.Identity()
    image = twins.agree((1, 256, 16))
    with LiveTensors() as live:
        twins.case.run(twins.fast, (1, 256, 16))
    input_and_output = image.nbytes // 3 * (64 + 32)
    assert input_and_output < live.peak < 1.3 * input_and_output


def test_an_encoder_holds_little_but_its_first_levels_input_and_output(room, monkeypatch):
    monkeypatch.setattr(oom, "SLICE_ELEMENTS", (2**15,))
    twins, size = Twins("vae-encode"), (1, 512, 32)
    for model in (twins.plain, twins.fast):
        model.encoder.mid_block = torch.nn.Identity()
    twins.agree(size)
    with LiveTensors() as live:
        twins.case.run(twins.fast, size)
    first_level = 4 * 512 * 32 * twins.plain.encoder.conv_in.out_channels
    assert 1.25 * first_level < live.peak < 1.7 * first_level


def add_hook(vae):
    vae.decoder.up_blocks[1].resnets[0].conv1.register_forward_hook(
        lambda _, __, out: out - out.mean(2, True)
    )


def widen_a_convolution(vae):
    conv = vae.decoder.up_blocks[1].resnets[0].conv2
    conv.dilation = conv.padding = (2, 2)


@pytest.mark.parametrize(
    "change",
    [add_hook, widen_a_convolution, add_lora],
    ids=["hook", "dilation", "LoRA"],
)
def test_layers_that_are_not_understood_never_see_a_band(change, room, monkeypatch):
    monkeypatch.setattr(oom, "SLICE_ELEMENTS", (1,))
    Twins("vae-decode", strict=False).follow(change)


def test_a_denoiser_slices_its_feed_forwards(device, room, monkeypatch):
    rows, geglu = [], ops.geglu
    twins = Twins("svd", device)
    twins.agree()
    monkeypatch.setattr(ops, "geglu", lambda x, *weights: rows.append(len(x)) or geglu(x, *weights))
    twins.agree(calls=2)
    assert max(rows) == 2 * 3 * 8 * 12 // 16 and twins.report.graphs_captured == 0


def test_with_no_room_at_all_the_error_stands_and_the_model_is_usable(device, room):
    twins = Twins("vae-decode", device)
    room.elements = 0
    with pytest.raises(torch.OutOfMemoryError):
        twins.agree()
    room.elements = 2**40
    twins.agree()
    assert (twins.report.fast_calls, twins.report.plain_calls) == (1, 0)


@pytest.mark.parametrize(("name", "part"), [("sdxl", "decoder"), ("svd", "encoder"), ("svd", "decoder")])
def test_a_pipeline_that_fails_while_its_vae_is_upcast_is_usable(name, part, device, monkeypatch):
    pipe = surestep.accelerate(getattr(tiny_pipelines, name)().to(device, torch.float16), strict=True)
    before, run = tiny_pipelines.draw(pipe), Rewritten.run

    def fail_in_part(path, model, *args):
        if model is getattr(pipe.vae, part):
            raise torch.OutOfMemoryError("no room")
        return run(path, model, *args)

    with monkeypatch.context() as patch, pytest.raises(torch.OutOfMemoryError):
        patch.setattr(Rewritten, "run", fail_in_part)
        tiny_pipelines.draw(pipe)
    assert pipe.vae.dtype == torch.float16 and torch.equal(tiny_pipelines.draw(pipe), before)


def test_a_vae_that_the_user_keeps_in_fp32_stays_so(room):
    pipe = surestep.accelerate(tiny_pipelines.svd())
    room.elements = 0
    with pytest.raises(torch.OutOfMemoryError):
        tiny_pipelines.draw(pipe)
    assert pipe.vae.dtype == torch.float32
