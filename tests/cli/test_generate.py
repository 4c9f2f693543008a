import pickle
from dataclasses import replace
from pathlib import Path

import diffusers
import huggingface_hub
import numpy as np
import pytest
import tiny_pipelines
import torch
from PIL import Image

import surestep
from surestep.generation import loading
from surestep.generation.checkpoints import Checkpoint, open_checkpoint
from surestep.generation.messages import RequestError
from surestep.generation.request import Request
from surestep.generation.runner import Runner, Setup
from surestep.utils.files import open_image


@pytest.fixture(scope="module")
def models(tmp_path_factory):
    folder = tmp_path_factory.mktemp("models")
    for name in ("ddpm", "sd", "sdxl", "svd", "flux", "sd3", "wan", "cogvideox"):
        getattr(tiny_pipelines, name)().save_pretrained(folder / name)
    Image.radial_gradient("L").resize((48, 32)).save(folder / "start.png")
    return folder


@pytest.fixture
def loaded(monkeypatch):
    """The pipelines loaded so far."""
    pipes, load = [], Checkpoint.load
    monkeypatch.setattr(Checkpoint, "load", lambda *args: pipes.append(load(*args)) or pipes[-1])
    return pipes


def pixels(path):
    return np.asarray(Image.open(path))


def test_an_unconditional_model_gives_a_grid_that_follows_the_seed(command, models, loaded):
    for name, seed in (("a.png", 1), ("b.png", 1), ("c.png", 2)):
        assert (
            command("generate", models / "ddpm", "--steps", 2, "--count", 5, "--seed", seed, "--out", name)[0]
            == 0
        )
    assert pixels("a.png").shape == (64, 96, 3)
    assert np.array_equal(pixels("a.png"), pixels("b.png")) and not np.array_equal(
        pixels("a.png"), pixels("c.png")
    )
    assert surestep.report(loaded[0]).fast_calls == 2


@pytest.mark.parametrize("name", ["sd", "sdxl", "flux", "sd3"])
@pytest.mark.parametrize("from_image", [False, True])
def test_a_prompt_gives_an_image_of_the_size_asked(name, from_image, command, models, loaded):
    start = ["--image", models / "start.png"] * from_image
    status, output, _ = command(
        "generate", models / name, "--prompt", "a cat", "--size", "40x24", "--steps", 4, *start
    )
    assert (status, output) == (0, "Wrote surestep.png\n")
    assert pixels("surestep.png").shape == (24, 40, 3)
    assert surestep.report(loaded[0]).parts["vae"].fast_calls == 1 + from_image


def test_an_image_gives_a_video(command, models, loaded):
    av = pytest.importorskip("av")
    options = ["--image", models / "start.png", "--size", "48x32", "--frames", 4, "--steps", 2]
    assert command("generate", models / "svd", *options)[0] == 0
    with av.open("surestep.mp4") as video:
        assert [(frame.width, frame.height) for frame in video.decode(video=0)] == [(48, 32)] * 4
    assert surestep.report(loaded[0]).parts["unet"].fast_calls == 2


@pytest.mark.parametrize(("name", "fps"), [("wan", 16), ("cogvideox", 8)])
def test_a_prompt_gives_a_video_at_the_models_fps(name, fps, command, models):
    av = pytest.importorskip("av")
    options = ["--prompt", "a cat", "--size", "48x32", "--frames", 9, "--steps", 2]
    status, _, errors = command("generate", models / name, *options)
    assert status == 0 and "surestep:" not in errors
    with av.open("surestep.mp4") as video:
        assert video.streams.video[0].average_rate == fps
        assert [(frame.width, frame.height) for frame in video.decode(video=0)] == [(48, 32)] * 9


@pytest.mark.parametrize(
    ("name", "options", "message"),
    [
        ("wan", "--frames 7", "made --frames 5, not 7"),
        ("cogvideox", "--count 2", "made --count 1, not 2"),
    ],
)
def test_what_a_pipeline_changes_of_the_request_is_reported(name, options, message, command, models):
    argv = ["--prompt", "a cat", "--size", "32x32", "--steps", 1, *options.split()]
    status, _, errors = command("generate", models / name, *argv)
    assert status == 0 and message in errors


def test_a_size_that_the_pipeline_rounds_is_reported(command, models, monkeypatch):
    def load_with_the_real_scale(*args, load=Checkpoint.load):
        pipe = load(*args)
        pipe.vae_scale_factor = 8
        return pipe

    monkeypatch.setattr(Checkpoint, "load", load_with_the_real_scale)
    status, _, errors = command("generate", models / "flux", "--prompt", "a", "--size", "40x32", "--steps", 1)
    assert status == 0 and "made --size {}x{}, not 40x32".format(*Image.open("surestep.png").size) in errors


def test_a_caller_gets_fields_instead_of_flags_and_prints(models, capsys):
    request, notices = Request(str(models / "wan"), "a cat", None, 1, (32, 32), 7, 0, None), []
    Runner(Setup(request.model), notices.append).run(request)
    assert [(str(each), each.fields) for each in notices] == [
        ("WanPipeline made frames 5, not 7", ("frames",))
    ]
    assert not any("WanPipeline made" in stream for stream in capsys.readouterr())
    with pytest.raises(RequestError, match=r"^step_cache must be at least 1, not 0$") as refusal:
        replace(request, step_cache=0)
    assert pickle.loads(pickle.dumps(refusal.value)).message.fields == ("step_cache",)


def test_an_oom_names_the_flags_to_lower(command, models, monkeypatch):
    def run_out_of_memory(*args, **kwargs):
        raise torch.OutOfMemoryError

    monkeypatch.setattr(diffusers.DDIMScheduler, "step", run_out_of_memory)
    status, _, errors = command("generate", models / "ddpm", "--steps", 1, "--count", 1)
    assert status == 1 and "out of memory; lower --size, --frames or --count" in errors


@pytest.mark.parametrize("fits", [True, False])
@pytest.mark.parametrize(
    ("name", "denoiser", "vae"),
    [
        ("sd", torch.float16, torch.float16),
        ("flux", torch.bfloat16, torch.bfloat16),
        ("wan", torch.bfloat16, torch.float32),
    ],
)
def test_on_a_gpu_each_part_gets_its_dtype_and_is_offloaded_if_vram_is_short(
    name, denoiser, vae, fits, models, monkeypatch
):
    checkpoint, gpu, placed = open_checkpoint(str(models / name)), torch.device("cuda", 1), []
    monkeypatch.setattr(torch.cuda, "mem_get_info", lambda device: (2**30 if fits else 2**10, 2**30))
    monkeypatch.setattr(checkpoint.cls, "to", lambda pipe, device: placed.append(("resident", device)))
    monkeypatch.setattr(
        checkpoint.cls, "enable_model_cpu_offload", lambda _, device: placed.append(("offloaded", device))
    )
    notices = []
    pipe = checkpoint.load(loading.choose_dtypes(checkpoint, "cuda"))
    loading.place_plain(pipe, gpu, notices.append)
    assert ((pipe.unet if name == "sd" else pipe.transformer).dtype, pipe.vae.dtype) == (denoiser, vae)
    assert placed == [("resident" if fits else "offloaded", gpu)]
    assert list(map(str, notices)) == ([] if fits else ["not enough VRAM; enabling model CPU offload"])


def test_a_pipeline_that_does_not_fit_is_streamed(command, models, simulated_gpu, monkeypatch):
    words = "generate", models / "flux", "--prompt", "a cat", "--size", "16x16", "--steps", 2
    assert command(*words, "--out", "resident.png")[0] == 0
    monkeypatch.setattr(loading, "fits", lambda *_: False)
    simulated_gpu.size = 2**22
    status, _, errors = command(*words, "--out", "streamed.png")
    assert status == 0 and "streaming the rest" in errors and simulated_gpu.uploaded
    assert Path("streamed.png").read_bytes() == Path("resident.png").read_bytes()


@pytest.mark.parametrize("byte_order", "<>")
def test_a_16_bit_image_keeps_its_greys(byte_order, tmp_path):
    Image.fromarray(np.array([[0, 32896, 65535]], f"{byte_order}u2")).save(tmp_path / "deep.tif")
    assert np.asarray(open_image(tmp_path / "deep.tif"))[0, :, 0].tolist() == [0, 128, 255]


def test_a_folder_with_only_fp16_weights_loads(command, tmp_path):
    tiny_pipelines.ddpm().save_pretrained(tmp_path / "model", variant="fp16")
    assert command("generate", "model", "--steps", 1, "--count", 1)[0] == 0
    assert pixels("surestep.png").shape == (32, 32, 3)


@pytest.mark.parametrize(
    ("argv", "message"),
    [
        ("sd --prompt a --size 512", "WIDTHxHEIGHT"),
        ("sd --prompt a --size 0x8", "WIDTHxHEIGHT"),
        ("sd --prompt a --size 100x64", "multiples of 8"),
        ("sd --prompt a --steps 0", "--steps must be at least 1"),
        ("sd --prompt a --step-cache 0", "--step-cache must be at least 1"),
        ("sd --prompt a --frames 3", "takes no --frames"),
        ("sd --prompt a --out missing/a.png", "no folder missing"),
        ("sd --prompt a --out a.mp4", "name a .png"),
        ("sd --prompt a --out a.txt", "name a .png, .jpg, .webp or"),
        ("sd --prompt a --image missing.png", "cannot read missing.png"),
        ("sd", "needs --prompt"),
        ("svd", "needs --image"),
        ("ddpm --size 64x64", "takes no --size"),
        ("ddpm --prompt a", "takes no --prompt"),
        ("sd/unet", "not a diffusers pipeline"),
        ("missing", "no model"),
    ],
)
def test_a_bad_request_gets_one_line_before_any_loading(argv, message, assert_refused, models, loaded):
    model, *options = argv.split()
    assert_refused("generate", models / model, *options, saying=message)
    assert loaded == []


@pytest.mark.parametrize("is_downloaded", [True, False])
def test_a_downloaded_model_does_not_need_the_hub(is_downloaded, command, models, monkeypatch):
    def hub(path, *, local_files_only=False, variant=None):
        if not (local_files_only and is_downloaded):
            raise (FileNotFoundError if local_files_only else RuntimeError)("the connection dropped")
        return path

    monkeypatch.setattr(
        huggingface_hub, "hf_hub_download", lambda _, name, **options: hub(models / "ddpm" / name, **options)
    )
    monkeypatch.setattr(
        diffusers.DDIMPipeline, "download", lambda _, **options: hub(models / "ddpm", **options)
    )
    monkeypatch.setattr(huggingface_hub, "list_repo_files", hub)
    status, _, errors = command("generate", "someone/model", "--count", 1, "--steps", 1)
    assert (status, "RuntimeError: the connection dropped" in errors) == (
        1 - is_downloaded,
        not is_downloaded,
    )


def test_the_default_model_generates_images(command, loaded):
    try:
        diffusers.DDIMPipeline.download("google/ddpm-cifar10-32")
    except Exception as error:
        pytest.skip(f"the Hub cannot be reached: {type(error).__name__}")
    status, _, errors = command("generate", "--count", 1, "--steps", 10)
    assert status == 0, errors
    image = pixels("surestep.png").astype(float)
    # Unlike noise, an image changes little from one pixel to the next.
    assert np.abs(np.diff(image, axis=1)).mean() < 0.5 * image.std()
    assert surestep.report(loaded[0]).fast_calls == 10
