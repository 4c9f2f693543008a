"""`surestep train-vae`. Its flags are EasyAnimate's, which Typer cannot express, so it passes them on."""

import os
from importlib.util import find_spec

import typer

from surestep.errors import SurestepError
from surestep.runtime.support import require_support
from surestep.train.config.flags import parse_flags

PASS_THROUGH = {"allow_extra_args": True, "ignore_unknown_options": True, "help_option_names": []}


def train_vae(context: typer.Context) -> None:
    """Train a VAE in little VRAM, from EasyAnimate's config or a folder of videos or images."""
    flags = parse_flags(context.args)
    if missing := [name for name in ("omegaconf", "tensorboard") if find_spec(name) is None]:
        raise SurestepError(f"training needs {' and '.join(missing)}: pip install 'surestep[train]'")

    from surestep.train.config.reading import read_settings

    settings = read_settings(flags, _say)

    require_support("train-vae")
    from surestep.train.command import train

    raise typer.Exit(train(flags, settings, _say))


def _say(message: str) -> None:
    """Only on rank 0, so that it appears once."""
    if os.environ.get("RANK", "0") == "0":
        print(message, flush=True)
