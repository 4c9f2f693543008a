"""The command line. It is argparse's, as EasyAnimate's is: `-t` and `--resume` take a value or none."""

import argparse
import os
import re
from contextlib import suppress
from dataclasses import fields
from typing import Any, NoReturn

from surestep.errors import SurestepError
from surestep.train.config.settings import TrainerSettings
from surestep.utils.sizes import parse_size

IMPLEMENTED = tuple(field.name for field in fields(TrainerSettings))
IGNORED = (
    *("accelerator", "logger", "default_root_dir", "enable_model_summary", "inference_mode", "profiler"),
    *("move_metrics_to_cpu", "multiple_trainloader_mode", "replace_sampler_ddp", "track_grad_norm"),
    *("reload_dataloaders_every_n_epochs", "limit_test_batches", "limit_predict_batches", "auto_lr_find"),
    *("auto_scale_batch_size", "auto_select_gpus", "num_processes", "min_epochs", "min_steps"),
)
REFUSED = ("tpu_cores", "ipus", "plugins", "amp_backend", "amp_level", "sync_batchnorm", "overfit_batches")
BOOLEANS = dict.fromkeys(("yes", "true", "t", "y", "1"), True) | dict.fromkeys(
    ("no", "false", "f", "n", "0"), False
)
_OVERRIDE = re.compile(r"[A-Za-z_]\w*(\.\w+)+=")


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        raise SurestepError(message)


def parse_flags(words: list[str]) -> argparse.Namespace:
    """Beside the flags it has `overrides`, the words like `a.b=c`, `trainer`, Lightning's, and `folder`."""
    flags = _parser().parse_args([word for word in words if not _OVERRIDE.match(word)])
    flags.overrides = [word for word in words if _OVERRIDE.match(word)]
    flags.trainer = {
        name: getattr(flags, name) for name in (*IMPLEMENTED, *IGNORED, *REFUSED) if name in flags
    }
    flags.resume = BOOLEANS.get(flags.resume.lower(), flags.resume)
    flags.folder = flags.videos or flags.images
    if sum(map(bool, (flags.base, flags.videos, flags.images))) != 1:
        raise SurestepError(
            "name either a config, with -b YAML, or a folder, with --videos DIR or --images DIR"
        )
    if flags.folder and not flags.model:
        flag = "--videos" if flags.videos else "--images"
        raise SurestepError(f"{flag} needs --model, the folder or Hub name of the VAE to start from")
    if flags.name and flags.resume:
        raise SurestepError("--name starts a new run, so it cannot go with --resume; --postfix can")
    if not 0 <= flags.seed < 2**63:
        raise SurestepError(f"--seed must be from 0 to 2^63 - 1, not {flags.seed}")
    return flags


def _parser() -> argparse.ArgumentParser:
    parser = _Parser(
        prog="surestep train-vae",
        usage="%(prog)s (-t -b YAML... | (--videos | --images) DIR --model VAE) [flags] [a.b.c=value ...]",
        description="Train a video or image VAE in little memory. It takes EasyAnimate's flags and YAML.",
        epilog=f"Lightning's flags: {', '.join(f'--{name}' for name in IMPLEMENTED)}.",
    )
    add = parser.add_argument
    switch: dict[str, Any] = {"type": _boolean, "nargs": "?", "const": True, "metavar": "BOOL"}
    path = os.path.expanduser  # A shell leaves the `~` of `--flag=~/a` as it is.
    add(
        "-b", "--base", nargs="*", type=path, default=[], metavar="YAML", help="configs, merged left to right"
    )
    add("-t", "--train", **switch, default=False, help="without it a config is only checked")
    add("--videos", type=path, metavar="DIR", help="train on this folder's videos and images, with no config")
    add("--images", type=path, metavar="DIR", help="train on this folder's images, with no config")
    add("--model", type=path, metavar="VAE", help="the diffusers VAE to start from: a folder or a Hub name")
    add("--frames", type=int, metavar="N", help="frames of a clip (with --videos: 49)")
    add("--size", type=int, metavar="N", help="side of a clip or image in pixels (with a folder: 256)")
    add("--vram", type=_size, metavar="SIZE", help="the most VRAM for each process, such as 22GiB")
    add(
        "-r",
        "--resume",
        nargs="?",
        type=path,
        const="true",
        default="",
        help="true: this config's latest run; or a path",
    )
    add("-n", "--name", default="", help="of the run's folder (default: the first config's)")
    add("-f", "--postfix", default="", help="appended to that name")
    add("-l", "--logdir", type=path, default="logs", help="where runs are kept (default: logs)")
    add("-s", "--seed", type=int, default=23)
    add("--scale_lr", **switch, help="by accumulation, GPUs and batch size (default: true with a config)")
    add(
        "--vgg-weights",
        type=path,
        metavar="FILE",
        help="VGG16 for LPIPS; `random` is for trying the trainer out",
    )
    for names in (["--no-test"], ["-d", "--debug"]):
        add(*names, **switch, help=argparse.SUPPRESS)
    for names in (["-p", "--project"], ["--local_rank", "--local-rank"]):
        add(*names, help=argparse.SUPPRESS)
    for name in (*IMPLEMENTED, *IGNORED, *REFUSED):
        add(
            f"--{name}", type=_value, nargs="?", const=True, default=argparse.SUPPRESS, help=argparse.SUPPRESS
        )
    return parser


def _boolean(word: str) -> bool:
    if word.lower() not in BOOLEANS:
        raise argparse.ArgumentTypeError(f"{word} is neither true nor false")
    return BOOLEANS[word.lower()]


def _size(word: str) -> int | None:
    if word == "auto":
        return None
    if not (nbytes := parse_size(word)):
        raise argparse.ArgumentTypeError(f"{word} is neither auto nor a size such as 22GiB")
    return nbytes


def _value(word: str) -> Any:
    for number in (int, float):
        with suppress(ValueError):
            return number(word)
    return BOOLEANS.get(word.lower(), word)
