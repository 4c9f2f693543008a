"""Out of memory, encoders and causal VAEs are redone in bands, with the untiled result."""

import random

import pytest
import torch
import torch.nn.functional as F
from tf32 import allow_tf32
from tiny_models import Twins, noise
from vae_checks import twins_with

from surestep import ops
from surestep.blocks.vae import chains
from surestep.blocks.vae.bands import HALF
from surestep.runtime.recovery import oom
from surestep.utils.metrics import distance

pytestmark = pytest.mark.filterwarnings("ignore:.*rerun in slices")
# Tall enough that bands do not reach from edge to edge.
TALL = {
    "wan-vae-decode": {"z": (2, 4, 3, 23, 2)},
    "wan-vae-encode": {"x": (2, 3, 10, 71, 8)},
    "wan-2.2-vae-decode": {"z": (1, 4, 3, 23, 2)},
    "wan-2.2-vae-encode": {"x": (1, 3, 9, 200, 8)},
    "qwen-vae-decode": {"z": (2, 4, 1, 23, 2)},
    "qwen-vae-encode": {"x": (1, 3, 1, 102, 8)},
    "cogvideox-vae-decode": {"z": (2, 4, 7, 5, 2)},
    "cogvideox-vae-encode": {"x": (2, 3, 25, 29, 8)},
    "ltx2-vae-decode": {"z": (2, 8, 2, 13, 2)},
    "ltx2-vae-encode": {"x": (2, 3, 5, 104, 16)},
    "hunyuan-video15-vae-decode": {"z": (1, 4, 3, 13, 2)},
    "hunyuan-video15-vae-encode": {"x": (1, 3, 5, 52, 8)},
}


def tall(name):
    return {key: noise(*shape) for key, shape in TALL[name].items()}


@pytest.fixture
def in_bands(room, monkeypatch):
    """Sets the size of the slices. Returns a list of the number of pixels that each convolution is given."""
    sizes, convolve = [], ops.conv_over_clip

    def record(x, *rest, **options):
        sizes.append(x.shape[2] * x.shape[3])
        return convolve(x, *rest, **options)

    def in_bands(elements):
        monkeypatch.setattr(oom, "SLICE_ELEMENTS", (elements,))
        monkeypatch.setattr(ops, "conv_over_clip", record)
        sizes.clear()
        return sizes

    return in_bands


def assert_banded(twins):
    reasons = [why for *_, why in twins.report.fallbacks]
    assert (twins.report.plain_calls, reasons) == (0, ["ran out of memory, and was rerun in slices"])


@pytest.mark.parametrize("name", TALL)
def test_bands_give_the_untiled_result(name, device, in_bands):
    twins, largest = Twins(name, device), []
    for elements in (2**27, 2**27, 3000):  # The first call includes the probes.
        sizes = in_bands(elements)
        twins.agree(**tall(name))
        largest.append(max(sizes))
    assert largest[2] < 0.8 * largest[1]
    assert_banded(twins)


@pytest.mark.parametrize(
    ("name", "settings", "changes"),
    [
        ("ltx2-vae-decode", {"timestep_conditioning": True}, {"temb": torch.tensor([0.0, 0.05])}),
        ("ltx2-vae-decode", {"upsample_type": ("temporal", "spatial")}, {"causal": True}),
        ("ltx2-vae-decode", {"decoder_block_out_channels": (8, 32), "upsample_factor": (1, 1)}, {}),
        (
            "ltx2-vae-encode",
            {"downsample_type": ("spatial", "temporal", "conv")},
            {"x": noise(1, 3, 5, 52, 16)},
        ),
        ("ltx2-vae-encode", {"encoder_spatial_padding_mode": "reflect"}, {}),
        ("wan-vae-decode", {"temperal_downsample": [False, True]}, {"return_dict": False}),
        ("qwen-vae-decode", {}, {"z": noise(1, 4, 2, 9, 2)}),
        ("cogvideox-vae-decode", {}, {"z": noise(1, 4, 1, 3, 2)}),
    ],
)
def test_other_architectures_and_calls(name, settings, changes, device, in_bands):
    in_bands(2000)
    twins = twins_with(name, settings, device)
    twins.agree(**tall(name) | changes)
    assert_banded(twins)


@pytest.mark.parametrize("name", ["wan-vae-decode", "vae-encode"])
def test_bands_on_fp16_operands(name, in_bands, monkeypatch):
    in_bands(3000)
    twins, inputs = Twins(name), allow_tf32(monkeypatch, torch.device("cpu"))
    twins.tolerance = 3e-3
    twins.agree(**tall(name) if name in TALL else {})
    assert inputs
    assert_banded(twins)


def dilate(path):
    def change(vae):
        conv = vae.get_submodule(path)
        conv.dilation = (1, 2, 1)
        if hasattr(conv, "_padding"):
            conv._padding = (1, 1, 2, 2, 2, 0)
        else:
            conv.padding = (0, conv.padding[1] + 1, conv.padding[2])

    return change


def centre(path):
    def change(vae):
        vae.get_submodule(path).register_forward_hook(lambda _, __, out: out - out.mean(3, True))

    return change


def widen_the_downsampler(vae):
    conv = vae.encoder.down_blocks[1].resample[1]
    conv.dilation, conv.padding = (3, 3), (2, 2)


def wrap_around(vae):
    vae.decoder.up_blocks[1].resnets[0].conv1.conv.padding_mode = "circular"


@pytest.mark.filterwarnings("ignore:surestep leaves")
@pytest.mark.parametrize(
    ("name", "change"),
    [
        ("wan-vae-decode", centre("decoder.up_blocks.1.resnets.0")),
        ("wan-vae-decode", dilate("decoder.up_blocks.1.resnets.0.conv1")),
        ("wan-2.2-vae-decode", dilate("decoder.up_blocks.1.resnets.0.conv1")),
        ("wan-vae-encode", widen_the_downsampler),
        ("cogvideox-vae-decode", dilate("decoder.up_blocks.3.resnets.0.conv2.conv")),
        ("ltx2-vae-decode", wrap_around),
        ("hunyuan-video15-vae-encode", dilate("encoder.down_blocks.0.resnets.0.conv2.conv")),
    ],
)
def test_what_reaches_further_than_a_band_is_run_whole(name, change, in_bands):
    in_bands(1000)
    twins = Twins(name, strict=False)
    before = twins.case.run(twins.plain, **tall(name))
    change(twins.plain)
    change(twins.fast)
    assert distance(twins.agree(**tall(name)), before) > 1e-3 and twins.report.plain_calls == 0


def test_wan_keeps_the_tiles_that_the_user_asked_for(in_bands):
    in_bands(1000)
    twins, latents = Twins("qwen-vae-decode"), noise(1, 4, 1, 12, 2)
    before = twins.case.run(twins.plain, z=latents)
    for vae in (twins.plain, twins.fast):
        vae.enable_tiling(32, 32, 16, 16)
    assert distance(twins.agree(z=latents), before) > 1e-3


@pytest.mark.parametrize("seed", range(40))
def test_any_chain_gives_what_its_links_give_on_the_whole(seed):
    """Each link mixes every row within its reach, and pads with zeros."""
    rng = random.Random(seed)

    def link(reach, growth):
        weight = noise(1, 1, 1, 2 * reach + 1, 1, seed=rng.randrange(99)).double()

        def work(x, cache=None):
            x = F.conv3d(x, weight, padding=(0, reach, 0))
            return x[:, :, :, : x.shape[3] // 2 * 2 : 2] if growth < 1 else x.repeat_interleave(growth, 3)

        return chains.Link(work, rng.choice((1, 4)), reach, growth)

    links = [
        link(*rng.choice([(1, 1), (2, 1), (5, 1), (1, 2), (1, 3), (2, HALF), (4, HALF)])) for _ in range(4)
    ]
    expected = x = noise(1, 1, 1, rng.randrange(16, 70), 1).double()
    for each in links:
        expected = each.work(expected)
    elements = rng.choice((0, 9, 40))
    torch.testing.assert_close(chains.stream(links, x, elements), expected)
    bands = [band for *_, band in chains.through_chunks(links, [x], elements, lambda: [None])]
    torch.testing.assert_close(torch.cat(bands, 3), expected)
