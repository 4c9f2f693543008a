"""What a release stored opens whole. Each folder here was written by the commit that it is named after."""

import json
import lzma
import pickle
from pathlib import Path

import pytest
import safetensors.torch
import torch
from released import release_files
from released.release_files import RUNS

import surestep
from surestep.utils.metrics import distance

RELEASES = sorted(file.parent for file in Path(__file__).parent.glob("*/surface.json"))
pytestmark = pytest.mark.parametrize("release", RELEASES, ids=lambda folder: folder.name)
PLAIN = {
    "pipeline": release_files.pipeline,
    "fp8": release_files.unet,
    "causal-vae": release_files.video_vae,
    "low-memory-vae": release_files.video_vae,
    "deployable-module": release_files.unet,
}


def opened(release, name):
    return pickle.loads(lzma.decompress((release / f"{name}.pickle.xz").read_bytes()))


def stored_output(release, name):
    return safetensors.torch.load_file(release / "outputs.safetensors")[name]


@pytest.mark.parametrize("name", ["pipeline", "fp8", "causal-vae", "deployable-module"])
def test_a_pickle_runs_fast_and_gives_the_output_that_it_gave(name, release, device):
    if name == "deployable-module":
        pytest.importorskip("onediff")
    target = opened(release, name).to(device)
    assert distance(RUNS[name](target), stored_output(release, name)) < 1e-4
    report = surestep.report(target)
    assert report.fast_calls and not report.plain_calls


@pytest.mark.parametrize("name", ["pipeline", "fp8"])
def test_a_pickles_lossy_option_is_kept_until_it_is_restored(name, release):
    exact = RUNS[name](PLAIN[name]())
    assert distance(stored_output(release, name), exact) > 1e-3
    assert distance(RUNS[name](surestep.restore(opened(release, name))), exact) < 1e-5


def test_a_pickled_pipeline_keeps_what_it_ignored_and_can_be_saved(release, tmp_path):
    pipe = opened(release, "pipeline")
    assert "encoder is not accelerated" in str(surestep.report(pipe))
    assert pipe.image_processor.postprocess(torch.zeros(1, 3, 2, 2))[0].getpixel((0, 0)) == (128,) * 3
    safetensors.torch.save_file(pipe.unet.state_dict(), tmp_path / "unet.safetensors")
    saved, expected = safetensors.torch.load_file(tmp_path / "unet.safetensors"), release_files.unet()
    torch.testing.assert_close(saved, expected.state_dict())


def test_a_pickled_low_memory_vae_still_saves_memory(release):
    def train(vae):
        saved = []
        counting = torch.autograd.graph.saved_tensors_hooks(
            lambda x: saved.append(x.numel()) or x, lambda x: x
        )
        with torch.enable_grad(), counting:
            output = release_files.run_vae(vae)
            return output, torch.autograd.grad(output.sum(), vae.encoder.conv_in.weight)[0], sum(saved)

    output, gradient, saved = train(opened(release, "low-memory-vae"))
    _, plain_gradient, plain_saved = train(release_files.video_vae())
    assert distance(output, stored_output(release, "low-memory-vae")) < 1e-4
    assert distance(gradient, plain_gradient) < 1e-3 and saved < 0.7 * plain_saved


def test_a_warm_up_file_installs_its_kernels_and_runs_its_sizes(release, tmp_path, monkeypatch):
    monkeypatch.setenv("TRITON_CACHE_DIR", str(tmp_path))
    pipe = surestep.accelerate(release_files.pipeline(), strict=True)
    assert surestep.load_warmup(pipe, release / "warmup.zip")
    assert [surestep.report(pipe).parts[name].fast_calls for name in ("unet", "vae")] == [1, 1]
    assert (tmp_path / "KEY" / "layer_norm_kernel.cubin").is_file()


def test_a_rerun_of_a_list_of_jobs_finds_the_files_that_it_wrote(release, command):
    names = json.loads((release / "surface.json").read_bytes())["job files"]
    Path("surestep-out").mkdir()
    for name in names:
        Path("surestep-out", name).touch()
    with release_files.prepared_jobs():
        status, output, _ = command(*release_files.JOBS_COMMAND)
    assert (status, output) == (0, f"surestep-out: {len(release_files.JOBS)} already there\n")


def test_a_pickles_channels_last_weights_are_contiguous_before_training_sees_them(release):
    unet = opened(release, "pipeline").unet
    with torch.enable_grad():
        release_files.run_unet(unet).sum().backward()
    assert all(weight.is_contiguous() and weight.grad.is_contiguous() for weight in unet.parameters())
