"""Settings that could never work stop at once, in one line that names the key."""

import json
from pathlib import Path

import pytest
from tiny_runs import LOSS, QUICK, START, TRAIN, WORDS, runs

from surestep.train.checkpoints import list_checkpoints
from surestep.train.config.nesting import MAX_DEPTH, check_yaml, parse_json

TOO_DEEP = "nested more than 32 levels"


@pytest.mark.parametrize(
    ("words", "saying"),
    [
        ("--frames=1000000000", "video_len must be at most 100,000"),
        ("--frames=1000000000 -t=no", "video_len must be at most 100,000"),
        ("--frames=99993 --size=4096", "video_len 99993 and video_size 4096 would take about"),
        ("--frames=99993 --size=4096 -t=no", "far more than any GPU has"),
        ("--vram=22", "--vram: 22 is neither auto nor a size"),
        ("--vram=0GiB", "--vram: 0GiB is neither"),
        ("--vram=1GiB --frames=99993 -t=no", "far more than the 1.0 GiB of --vram"),
        ("data.params.batch_size=60000 --size=4096", "batch_size 60000"),
        (
            "data.params.validation.params.video_size=32768 data.params.validation.params.video_len=9001",
            "validation with",
        ),
        ("data.params.num_workers=1000000", "num_workers must be at most"),
        ("--accumulate_grad_batches=1000000000", "accumulate_grad_batches must be at most"),
        ("--gpus=1000000000000", "gpus must be at most"),
        (f"{LOSS}.disc_num_layers=1000000000000", "disc_num_layers must be at most"),
        ("model.params.layers_per_block=1000000000", "model.params.layers_per_block must be at most"),
        ("model.params.temporal_compression_ratio=0", "temporal_compression_ratio must be at least 1"),
        (
            "model.params.ckpt_path=null model.params.block_out_channels=[262144,32,32,32]",
            "model.params describes",
        ),
        ("model.params.norm_eps='1e-6'", "model.params.norm_eps must be a number, not '1e-6'"),
        ("model.params.latent_channels='4'", "model.params.latent_channels must be a number"),
        ("model.params.block_out_channels=[4,'8',8,8]", "block_out_channels must be a number"),
        ("model.params.block_out_channels=8", "block_out_channels must be a list"),
        ("model.params.use_quant_conv='false'", "use_quant_conv must be true or false"),
        ("model.base_learning_rate='1e-4'", "base_learning_rate must be a number"),
        ("lightning.trainer.limit_val_batches=half", "limit_val_batches"),
        ("model.base_learning_rate=.inf", "base_learning_rate must be a finite number"),
        ("model.base_learning_rate=1e10", "base_learning_rate must be at most 1"),
        (f"{LOSS}.kl_weight=.inf", "kl_weight must be a finite number"),
        (f"{LOSS}.logvar_init=.nan", "logvar_init must be a finite number"),
        ("--limit_train_batches=inf", "limit_train_batches must be a finite number"),
        ("--max_time=99999999999:00:00:00", "max_time must be"),
        ("lightning.callbacks.ema.params.decay=2", "decay must be at most 1"),
        pytest.param("lightning.logger=" + "[" * 5000, TOO_DEEP, id="deep value"),
        pytest.param("lightning.logger" + ".a" * 5000 + "=1", TOO_DEEP, id="deep key"),
    ],
)
def test_a_setting_is_refused(words, saying, project, assert_refused):
    assert_refused(*WORDS, *words.split(), saying=saying)
    assert not Path("logs").exists()


@pytest.mark.parametrize("depth", [MAX_DEPTH + 1, 200_000])
@pytest.mark.parametrize("path", ["cogvideox.yaml", "train.json", START / "config.json"], ids=str)
def test_a_file_that_nests_too_deeply_is_named(path, depth, project, command):
    Path(path).write_text("[" * depth + "]" * depth)
    status, _, errors = command(*WORDS)
    assert status == 1 and errors.count("\n") == 1 and TOO_DEEP in errors and str(path) in errors


def test_nesting_up_to_the_limit_is_read():
    text = b"[" * MAX_DEPTH + b"1" + b"]" * MAX_DEPTH
    check_yaml(text)
    assert parse_json(text) == json.loads(text)


def test_an_alias_of_itself_is_refused(project, assert_refused):
    Path("cogvideox.yaml").write_text("a: &a [*a]")
    assert_refused(*WORDS, saying="cannot read cogvideox.yaml")


def test_a_tilde_is_the_home_folder(train, project, monkeypatch):
    monkeypatch.setenv("HOME", str(project))
    Path("val.json").write_text('[{"file_path": "~/\\u7247\\u6bb5/clip 4.mp4"}]')
    Path("elsewhere").mkdir()
    monkeypatch.chdir("elsewhere")
    words = ("-b", "~/cogvideox.yaml", f"{TRAIN}.data_json_path=~/train.json", f"{TRAIN}.data_root=~/")
    words += ("data.params.validation.params.data_json_path=~/val.json", "--logdir=~/logs")
    for start in (f"model.params.ckpt_path=~/{START}", f"--model=~/{START}"):
        assert f"from {project / START}" in train(*words, start, "-t=no")
    train(*words, *QUICK, "--max_steps=0")
    checkpoint = list_checkpoints(runs(project / "logs")[0])[0].relative_to(project)
    for flag in ("--resume", "--resume_from_checkpoint"):
        assert "Resuming at step 0" in train(*words, *QUICK, "--max_steps=0", f"{flag}=~/{checkpoint}")
    assert not any(Path().iterdir())
