"""From flags and YAML files to `Settings`."""

import io
import re
from argparse import Namespace
from collections.abc import Callable
from dataclasses import replace
from datetime import timedelta
from pathlib import Path
from typing import Any

import yaml
from omegaconf import OmegaConf
from omegaconf.errors import OmegaConfBaseException

from surestep.errors import SurestepError
from surestep.train.config.flags import IGNORED, REFUSED
from surestep.train.config.nesting import TOO_DEEP, check_depth, check_yaml
from surestep.train.config.sections import Section, check_number
from surestep.train.config.settings import (
    CheckpointSettings,
    ClipSettings,
    EmaSettings,
    ImageSettings,
    LoaderSettings,
    LossSettings,
    Settings,
    TrainerSettings,
)
from surestep.train.config.targets import read_model

Log = Callable[[str], None]
_DATASET = "easyanimate.vae.ldm.data.dataset_image_video.CustomSR"
_LOSS = "easyanimate.vae.ldm.modules.losses.LPIPSWithDiscriminator"


def read_settings(flags: Namespace, log: Log) -> Settings:
    top = Section(_merge(flags))
    model, data = top.section("model"), top.section("data").params("train_vae.DataModuleFromConfig")
    lightning = top.section("lightning")
    params, callbacks = model.section("params"), lightning.section("callbacks")
    loss = params.section("lossconfig").params(_LOSS)
    checkpoints = lightning.section("modelcheckpoint").params()
    images = callbacks.section("image_logger").params("train_vae.ImageLogger")
    learning_rate = model.need("base_learning_rate")
    check_number("model.base_learning_rate", learning_rate, 0, 1)
    settings = Settings(
        model=read_model(model, params, flags.model),
        loss=loss.build(LossSettings),
        train=_read_clips(data, "train", flags),
        validation=_read_clips(data, "validation", flags) if data.get("validation") else None,
        loader=data.build(LoaderSettings),
        trainer=_read_trainer(lightning.section("trainer"), flags, log),
        checkpoints=checkpoints.build(CheckpointSettings),
        images=images.build(ImageSettings),
        average=callbacks.section("ema").params().build(EmaSettings),
        base_learning_rate=learning_rate,
        scale_lr=bool(flags.base) if flags.scale_lr is None else flags.scale_lr,
        seed=flags.seed,
        vgg_weights=flags.vgg_weights,
        images_only=bool(flags.images),
        vram=flags.vram,
    )
    loss.allow("pixelloss_weight")
    lightning.allow("logger")
    data.allow("wrap", "use_worker_init_fn", "shuffle_val_dataloader", "shuffle_test_loader")
    images.allow("clamp", "rescale", "log_on_batch_idx", "log_first_step", "log_images_kwargs")
    for section, keys in (
        (data, ("test", "predict")),
        (checkpoints, ("filename", "dirpath", "monitor", "verbose", "save_last")),
        (callbacks, ("metrics_over_trainsteps_checkpoint",)),
    ):
        for key in section.allow(*keys):
            log(f"{section.name(key)} has no effect here.")
    top.refuse_unknown()
    if flags.folder:
        settings.validation = settings.train  # It is given other files of the folder.
    return settings


def _merge(flags: Namespace) -> Any:
    where = "the config"
    try:
        merged: Any = OmegaConf.create(_config_for_folder(flags.folder) if flags.folder else {})
        for where in flags.base:
            text = Path(where).read_bytes()  # As bytes, so that YAML's own rules find the encoding.
            check_yaml(text)
            merged = OmegaConf.merge(merged, OmegaConf.load(io.BytesIO(text)))
        for override in flags.overrides:
            key, _, value = override.partition("=")
            where = f"the override of {key[:100]}"
            check_yaml(value, depth=key.count(".") + 1)
            merged = OmegaConf.merge(merged, OmegaConf.from_dotlist([override]))
        where = "the config"
        check_depth(config := OmegaConf.to_container(merged, resolve=True))
        return config
    except OSError as error:
        raise SurestepError(f"cannot read {where}: {error.strerror or error}") from error
    except RecursionError as error:  # Through aliases or interpolations.
        raise SurestepError(f"cannot read {where}: {TOO_DEEP}") from error
    except (yaml.YAMLError, OmegaConfBaseException, TypeError, ValueError) as error:
        raise SurestepError(f"cannot read {where}: {' '.join(str(error).split())[:400]}") from error


def _config_for_folder(folder: str) -> dict[str, Any]:
    """EasyAnimate's recipe for CogVideoX, at a learning rate that suits trained weights."""
    loss = {"disc_start": 50001, "kl_weight": 1e-6, "disc_weight": 0.5, "l2_loss_weight": 0.1}
    clips = {"data_json_path": folder.replace("${", r"\${"), "video_size": 256, "video_len": 49}
    return {
        "model": {"base_learning_rate": 1e-5, "params": {"lossconfig": {"params": loss}}},
        "data": {"params": {"num_workers": 4, "train": {"params": clips}}},
        "lightning": {"trainer": {"precision": "bf16", "val_check_interval": 500}},
    }


def _read_clips(data: Section, key: str, flags: Namespace) -> ClipSettings:
    params = data.section(key).params(f"{_DATASET}Train", f"{_DATASET}Validation")
    params.allow("degradation", "downscale_f", "s_t")
    for name, value in {"video_len": flags.frames, "video_size": flags.size, "size": flags.size}.items():
        if value is not None:
            params.values[name] = value
    clips = params.build(ClipSettings)
    if not re.fullmatch(r"rand|[1-9][0-9]{0,8}", clips.slice_interval):
        raise SurestepError(
            f"{params.name('slice_interval')} must be rand or a whole number from 1 to 999,999,999, "
            f"not {clips.slice_interval}"
        )
    if not clips.min_crop_f <= clips.max_crop_f <= 1:
        raise SurestepError(
            f"{params.name('max_crop_f')} must be from min_crop_f={clips.min_crop_f} to 1, "
            f"not {clips.max_crop_f}"
        )
    return clips


def _read_trainer(section: Section, flags: Namespace, log: Log) -> TrainerSettings:
    for name, value in flags.trainer.items():
        is_default = str(value) == str(getattr(TrainerSettings, name, None))
        if is_default and flags.base and str(section.values.get(name, value)) != str(value):
            log(
                f"--{name}={value} is Lightning's default, so the config's {section.values[name]} stands, "
                f"as in EasyAnimate. lightning.trainer.{name}={value} overrides it."
            )
        else:
            section.values[name] = value
    if refused := [name for name in section.allow(*REFUSED) if section.values[name]]:
        raise SurestepError(f"surestep does not support {', '.join(refused)}; remove them from the settings")
    if ignored := section.allow(*IGNORED):
        log(f"These have no effect here: {', '.join(ignored)}.")
    trainer = section.build(TrainerSettings)
    if trainer.fast_dev_run:
        batches = int(trainer.fast_dev_run)
        limits: dict[str, Any] = dict.fromkeys(("limit_train_batches", "limit_val_batches"), batches)
        trainer = replace(trainer, **limits, max_epochs=1, num_sanity_val_steps=0, enable_checkpointing=False)
    if trainer.limit_train_batches == 0:
        raise SurestepError("limit_train_batches of 0 leaves nothing to train on")
    if trainer.max_epochs is None and trainer.max_steps < 0 and trainer.max_time is None:
        trainer.max_epochs = 1000
    trainer.max_time = _in_seconds(trainer.max_time)
    return trainer


def _in_seconds(duration: Any) -> float | None:
    if duration is None:
        return None
    try:
        if isinstance(duration, str):
            units = ("days", "hours", "minutes", "seconds")
            duration = dict(zip(units, map(int, duration.split(":")), strict=True))
        return timedelta(**duration).total_seconds()
    except (TypeError, ValueError, OverflowError) as error:
        raise SurestepError(f'max_time must be "DD:HH:MM:SS", with the quotes, not {duration}') from error


def sources_of(flags: Namespace) -> list[Path]:
    """The paths that tell one experiment from another."""
    return [Path(path) for path in (*flags.base, flags.folder, flags.model) if path]
