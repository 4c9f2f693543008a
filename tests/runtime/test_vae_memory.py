"""The peak of the live tensors in real VAEs at full size, as a Hopper GPU runs them. Nothing is computed."""

import pytest
import torch
from live_tensors import LiveTensors
from torch.utils._python_dispatch import TorchDispatchMode

import surestep
from surestep.bench.models import build_model
from surestep.ops import backend
from surestep.runtime.attachment import engine_of
from surestep.runtime.dispatch import Invocation
from surestep.runtime.executors.base import Attempt
from surestep.runtime.recovery.oom import SLICE_ELEMENTS

GIB, META = 2**30, torch.device("meta")


class NoCopies(TorchDispatchMode):
    """A meta tensor has nothing to copy to the host."""

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        return args[0] if function is torch.ops.aten.copy_.default else function(*args, **kwargs or {})


@pytest.fixture
def peak_gib(unchecked, monkeypatch):
    """With the weights. It leaves out cuDNN's workspace and the allocator's gaps."""
    pytest.importorskip("triton")
    monkeypatch.setenv("SURESTEP_KERNELS", "triton")
    monkeypatch.setattr(backend, "_unfit_device", lambda device: None)
    monkeypatch.setattr("surestep.kernels.launch.Kernel.__call__", lambda *_, **__: None)
    monkeypatch.setattr("surestep.runtime.guards.probe.failing", lambda *_: {})
    monkeypatch.setattr(torch.backends.cudnn, "allow_tf32", True)

    def peak_gib(name, dtype, method, shape, elements=0):
        vae = surestep.accelerate(build_model(name, META, dtype), strict=True)
        x = torch.empty(shape, dtype=dtype, device=META)

        def own(model, args, kwargs):
            return getattr(type(model), method)(model, *args)

        with NoCopies(), LiveTensors(META) as live:
            call = Invocation((x,), {}, own, method=method)
            engine_of(vae).executor(vae).run(vae, call, Attempt(x, slice_elements=elements))
        return (live.peak + x.nbytes + sum(weight.nbytes for weight in vae.parameters())) / GIB

    return peak_gib


def test_wan_decodes_81_frames_of_720p_in_fp32_within_8_gib(peak_gib):
    assert peak_gib("wan-vae", torch.float32, "_decode", (1, 16, 21, 90, 160), SLICE_ELEMENTS[0]) < 6.5
    assert peak_gib("wan-vae", torch.float32, "_decode", (1, 16, 3, 90, 160)) > 8


@pytest.mark.parametrize(
    ("name", "method", "shape", "share"),
    [
        ("wan-vae", "_encode", (1, 3, 9, 1080, 1920), 0.6),
        ("cogvideox-vae", "_decode", (1, 16, 3, 96, 170), 0.7),
        ("ltx2-vae", "_decode", (1, 128, 16, 34, 60), 0.4),
        ("hunyuan-video15-vae", "_encode", (1, 3, 33, 480, 848), 0.4),
    ],
)
def test_bands_take_a_share_of_the_memory(name, method, shape, share, peak_gib):
    whole, banded = (peak_gib(name, torch.bfloat16, method, shape, size) for size in (0, SLICE_ELEMENTS[0]))
    assert banded < share * whole


def test_rings_of_caches_do_not_raise_wans_peak(peak_gib, monkeypatch):
    decode = "wan-vae", torch.bfloat16, "_decode", (1, 16, 3, 60, 104)
    in_rings = peak_gib(*decode)
    monkeypatch.setattr("surestep.blocks.vae.rings.gather", lambda places: False)
    assert in_rings < peak_gib(*decode)
