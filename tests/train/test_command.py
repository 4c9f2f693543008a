"""`surestep train-vae` as a user meets it."""

import re
import shutil
from pathlib import Path

import diffusers
import pytest
import safetensors.torch
import torch
from omegaconf import OmegaConf
from PIL import Image
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator
from tiny_runs import LOSS, SMALL, START, TRAIN, WORDS, final_state, runs, steps_saved, write_list
from tiny_vaes import build_vae
from tiny_videos import drifting

from surestep.train.weights import WEIGHTS_NAME


def scalars(run, tag):
    return [
        (event.step, event.value)
        for event in EventAccumulator(str(run / "tensorboard")).Reload().Scalars(tag)
    ]


def changed_weights(source=START):
    before, after = (
        safetensors.torch.load_file(folder / WEIGHTS_NAME) for folder in (source, runs()[-1] / "export")
    )
    assert before.keys() == after.keys()
    return {name for name in before if not torch.equal(before[name], after[name])}, set(before)


def test_easyanimates_launch_line_trains_and_exports(train):
    output = train(
        "--precision=bf16",
        "--max_steps=4",
        "--resume=True",
        f"{LOSS}.perceptual_weight=1",
        "--vgg-weights=random",
    )
    for saying in (
        "gpus lists 4 GPUs",
        "video_len 5 of train.json becomes 9",
        "max_steps 4 means 2 batches",
        "which this run never reaches",
        "Expected peak memory",
        "source files plays no part",
        "so a new one starts",
        "random VGG16",
    ):
        assert saying in output
    assert re.search(r"step 4 +loss [\d,.]+ .* GiB +0:00:00 left", output)
    assert re.search(r"step 4 +validation: PSNR [\d.]+ +SSIM \S+ +LPIPS", output)
    (run,) = runs()
    assert re.fullmatch(r"[\d-]+T[\d-]+_cogvideox", run.name) and steps_saved(run) == [4]
    assert [step for step, _ in scalars(run, "train/total_loss")] == [2, 4]
    assert Image.open(run / "images/train/step=00000004.png").size == (4 * 2 * 16, 16)
    for folder in ("export", "export-ema"):
        assert diffusers.AutoencoderKLCogVideoX.from_pretrained(run / folder).config.scaling_factor == 0.7
    changed, every = changed_weights()
    assert changed == every


@pytest.mark.gpu
def test_a_gpu_trains_on_the_kernels_and_resumes(project, command, launches):
    whole_loss = (f"{LOSS}.perceptual_weight=1", f"{LOSS}.disc_start=0", "--vgg-weights=random")
    for steps in (4, 8):
        status, _, errors = command(
            *WORDS, "--precision=bf16", f"--max_steps={steps}", "--resume=True", *whole_loss
        )
        assert status == 0, errors
    changed, every = changed_weights()
    assert changed == every and steps_saved(*runs()) == [4, 8] and "unmodulate" in launches


def test_held_out_clips_come_back_better_and_better(train):
    wider = {"ckpt_path": "null", "block_out_channels": [16] * 2, "layers_per_block": 1, "norm_num_groups": 1}
    wider |= {f"{side.lower()}_block_types": [f"CogVideoX{side}Block3D"] * 2 for side in ("Down", "Up")}
    wider |= {"temporal_compression_ratio": 2}
    train(
        *("--max_steps=160", "--val_check_interval=20", "--seed=1", "model.base_learning_rate=2e-3"),
        *(f"model.params.{key}={value}" for key, value in wider.items()),
        *(f"data.params.{part}.params.min_crop_f=0.6" for part in ("train", "validation")),
        *("--size=8", "data.params.batch_size=4", f"{LOSS}.disc_factor=0"),
    )
    psnr, ssim = ([value for _, value in scalars(runs()[0], f"val/{name}")] for name in ("psnr", "ssim"))
    assert len(psnr) == 4 and psnr[-1] > psnr[0] + 1 and ssim[-1] > ssim[0]


def test_without_t_the_config_is_only_checked(project, command):
    status, output, _ = command(
        "train-vae", "-b", "cogvideox.yaml", "data.params.batch_size=3", "--accumulate_grad_batches", 2
    )
    assert status == 0 and "Add -t to train" in output and not Path("logs").exists()
    assert "Learning rate: 0.006" in output


@pytest.mark.parametrize("half", ["encoder", "decoder"])
def test_one_half_may_be_trained_alone(half, train):
    output = train("--max_steps=2", f"model.params.train_{half}_only=true", f"{LOSS}.disc_start=0")
    changed, every = changed_weights()
    assert changed == {name for name in every if name.startswith(half)}
    assert ("moves the latent space" in output) == (half == "encoder")


@pytest.mark.parametrize("name", ["magvit", "wan", "wan-2.2"])
def test_a_folder_of_videos_and_images_needs_no_config(name, project, command):
    vae = build_vae(name)
    vae.save_pretrained("vae")
    for number in range(2):
        Image.fromarray(drifting(phase=number)[0]).save(f"片段/{number}.png")
    Path("片段/notes.txt").touch()
    words = (
        "--videos",
        "片段",
        "--model",
        "vae",
        "--frames",
        5,
        "--size",
        32,
        "--max_epochs=1",
        "--precision=32",
    )
    status, output, _ = command("train-vae", *words, f"{LOSS}.perceptual_weight=0", f"{LOSS}.disc_factor=0")
    assert status == 0 and "files for validation: 1" in output and steps_saved(runs()[0]) == [12]
    assert type(vae).from_pretrained(runs()[0] / "export").num_parameters() == vae.num_parameters()
    changed, every = changed_weights(Path("vae"))
    assert changed == every


@pytest.mark.parametrize(
    ("words", "saying"),
    [
        (f"{LOSS}.kl_wieght=1", f"unknown key {LOSS}.kl_wieght; is it kl_weight?"),
        ("lightning.trainer.max_step=3", "is it max_steps?"),
        ("model.params.latent_chanels=3", "is it latent_channels?"),
        (f"{TRAIN}.video_len=many", f"{TRAIN}.video_len: Value 'many'"),
        (f"{TRAIN}.video_size=20", "multiple of 8"),
        (f"{TRAIN}.slice_interval=0", "rand or a whole number"),
        (
            f"{TRAIN}.data_root=/nowhere",
            "do not exist, such as /nowhere/片段/clip 0.mp4; data_root is /nowhere",
        ),
        (f"{TRAIN}.data_json_path=no.json", "cannot read no.json"),
        ("data.params.batch_size=0", "at least 1"),
        ("model.params.latent_channels=8", "with the wrong shape"),
        ("model.params.layers_per_block=2", "missing, such as encoder.down_blocks.0.resnets.1"),
        ("model.params.ckpt_path=no.ckpt", "there is no file no.ckpt"),
        ("model.params.ckpt_path=train.json", "cannot read weights from train.json"),
        ("model.params.down_block_types=open('made','w')", "must be a list"),
        ("model.target=pathlib.Path", "cannot train pathlib.Path"),
        ("model.params.lossconfig.target=other.Loss", "other.Loss"),
        (f"{LOSS}.disc_conditional=true", "disc_conditional must be False"),
        (f"{LOSS}.perceptual_weight=1 --vgg-weights=no.pth", "there is no file no.pth"),
        ("--tpu_cores=8 --sync_batchnorm", "does not support tpu_cores, sync_batchnorm"),
        ("--strategy=deepspeed", "must be ddp"),
        ("--precision=64", "32 or bf16 or 16"),
        ("--max_time=90", "DD:HH:MM:SS"),
        ("--max_stepps=1", "unrecognized arguments: --max_stepps"),
        ("--scale_lr=maybe", "neither true nor false"),
        ("--resume=nowhere", "neither true, false, a run's folder nor a checkpoint"),
        ("--resume -n other", "cannot go with --resume"),
        ("--videos 片段", "either a config"),
        ("-b no.yaml", "cannot read no.yaml"),
        ("-b 片段", "cannot read 片段"),
        ("-l train.json", "cannot make train.json"),
    ],
)
def test_a_mistake_stops_the_run_at_once_with_its_cause(words, saying, project, assert_refused):
    assert_refused(*WORDS, *words.split(), saying=saying)
    assert not Path("logs").exists() and not Path("made").exists()


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_config_may_have_a_bom_and_crlf(encoding, train):
    Path("cogvideox.yaml").write_text(Path("cogvideox.yaml").read_text("utf-8"), encoding, newline="\r\n")
    assert "from 模型/My VAE" in train("-t", "no")


def test_flags_that_do_nothing_say_so(train):
    output = train(
        "-t=0", "--profiler=simple", "--no-test", "--precision=32", "lightning.trainer.precision=bf16"
    )
    assert "no effect here: profiler" in output and "the config's bf16 stands" in output


@pytest.mark.parametrize(
    ("words", "steps"),
    [
        ("--max_steps=3", [4]),
        ("--max_epochs=2 --limit_train_batches=0.5", [8]),
        ("--max_epochs=1 --accumulate_grad_batches=2", [4]),
        ("--max_time=00:00:00:00", [0]),
        ("--fast_dev_run", []),
        ("--max_steps=10 lightning.modelcheckpoint.params.every_n_train_steps=2", [6, 8, 10]),
    ],
)
def test_limits_end_the_run(words, steps, train):
    train(*SMALL, *words.split(), f"{LOSS}.disc_factor=0")
    assert steps_saved(runs()[0]) == steps


def test_a_corrupt_file_is_skipped_and_named_once(train):
    Path("片段/clip 1.mp4").write_bytes(b"no video")
    Path("only.png").write_bytes(b"no image")
    write_list("train.json", ["片段/clip 0.mp4", "片段/clip 1.mp4", "only.png"])
    output = train(*SMALL, "--max_steps=10", f"{LOSS}.disc_factor=0")
    assert output.count("Skipping 片段/clip 1.mp4") == output.count("Skipping only.png") == 1
    assert steps_saved(runs()[0]) == [10]


@pytest.mark.parametrize(("good", "bad"), [(0, 2), (10, 30)])
def test_many_corrupt_files_stop_the_run(good, bad, project, assert_refused):
    for number in range(good + bad):
        shutil.copy("片段/clip 0.mp4" if number < good else "val.json", f"{number}.mp4")
    write_list("train.json", [f"{number}.mp4" for number in range(good + bad)])
    assert_refused(
        *WORDS, *SMALL, "--max_steps=100", f"{LOSS}.disc_factor=0", saying="too many files cannot be read"
    )


class Call:
    """Leaves a mark if it is ever unpickled."""

    def __init__(self, *call):
        self.call = call

    def __reduce__(self):
        return self.call[0], self.call[1:]


def test_a_checkpoint_that_cannot_be_read_without_running_code_is_refused(project, assert_refused):
    torch.save({"state_dict": {}, "callbacks": Call(Path.touch, Path("made"))}, "a.ckpt")
    assert_refused(*WORDS, "model.params.ckpt_path=a.ckpt", saying="without running code")
    assert not Path("made").exists()


def test_an_easyanimate_checkpoint_gives_weights_and_vgg_and_runs_no_code(train, assert_refused):
    from surestep.train.losses.lpips import Lpips

    weights = {name: 2 * weight for name, weight in build_vae("cogvideox").state_dict().items()}
    trunk = {
        f"loss.perceptual_loss.net.slice1.{name}": weight
        for name, weight in Lpips(None).features.state_dict().items()
    }
    torch.save(
        {
            "state_dict": weights | trunk | {"loss.logvar": torch.zeros(())},
            "callbacks": [Call(shutil.copy, "train.json", "made"), Path("logs")],
            "hyper_parameters": OmegaConf.load("cogvideox.yaml"),
        },
        START / "a.ckpt",
    )
    output = train("--max_steps=0", f"model.params.ckpt_path={START}/a.ckpt", f"{LOSS}.perceptual_weight=1")
    assert "LPIPS" in output and not Path("made").exists()
    assert all(torch.equal(final_state()[f"/state_dict/{name}"], weights[name]) for name in list(weights)[:3])
    assert_refused(*WORDS, f"--resume={START}/a.ckpt", saying="make it model.params.ckpt_path")


def test_vgg_comes_from_the_hub_cache_or_the_run_stops_with_instructions(train, assert_refused, monkeypatch):
    from surestep.train.losses.lpips import Lpips

    def offline(url, path, hash_prefix):
        assert hash_prefix == "397923af"
        raise OSError("no route")

    monkeypatch.setattr(torch.hub, "get_dir", lambda: "hub")
    monkeypatch.setattr(torch.hub, "download_url_to_file", offline)
    assert_refused(*WORDS, f"{LOSS}.perceptual_weight=1", saying="--vgg-weights FILE")
    torch.save(
        Lpips(None).state_dict(), "hub/checkpoints/vgg16-397923af.pth", _use_new_zipfile_serialization=False
    )
    assert "The config is valid" in train("-t=no", f"{LOSS}.perceptual_weight=1")
