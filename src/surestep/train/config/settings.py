"""A run's settings. Fields have the names and defaults of EasyAnimate and of Lightning 1.9."""

from dataclasses import dataclass, field
from typing import Any

_MAX_SIDE, _MAX_FRAMES, _MAX_BATCH = 32_768, 100_000, 65_536


def _at_least(least: float, default: Any) -> Any:
    return field(default=default, metadata={"least": least})


def _within(least: float, most: float, default: Any) -> Any:
    return field(default=default, metadata={"least": least, "most": most})


def _path(**default: Any) -> Any:
    """A leading `~` is expanded."""
    return field(**default, metadata={"is_path": True})


def _one_of(*choices: Any) -> Any:
    return field(default=choices[0], metadata={"choices": choices})


@dataclass
class ModelSettings:
    class_name: str
    # What the YAML says, and what holds where neither it nor a config.json beside the weights does.
    architecture: dict[str, Any]
    defaults: dict[str, Any]
    weights: str | None
    trains_encoder: bool
    trains_decoder: bool


@dataclass
class LossSettings:
    disc_start: int
    logvar_init: float = _within(-50, 50, 0.0)
    kl_weight: float = _at_least(0, 1.0)
    l1_loss_weight: float = _at_least(0, 1.0)
    l2_loss_weight: float = _at_least(0, 0.0)
    perceptual_weight: float = _at_least(0, 1.0)
    disc_factor: float = _at_least(0, 1.0)
    disc_weight: float = _at_least(0, 1.0)
    disc_loss: str = _one_of("hinge", "vanilla")
    disc_num_layers: int = _within(1, 12, 3)
    disc_in_channels: int = _one_of(3)
    disc_conditional: bool = _one_of(False)
    use_actnorm: bool = _one_of(False)
    outlier_penalty_loss_r: float = _at_least(0, 3.0)
    outlier_penalty_loss_weight: float = _at_least(0, 1e5)


@dataclass
class ClipSettings:
    """One set of files, and how clips are cut from them."""

    data_json_path: str = _path()
    size: int = _within(1, _MAX_SIDE, 256)
    data_root: str | None = _path(default=None)
    video_size: int = _within(1, _MAX_SIDE, 128)
    video_len: int = _within(1, _MAX_FRAMES, 25)
    slice_interval: str = "1"  # a number, or "rand"
    random_crop: bool = True
    min_crop_f: float = _at_least(0.01, 0.25)
    max_crop_f: float = _at_least(0.01, 1.0)


@dataclass
class LoaderSettings:
    batch_size: int = _within(1, _MAX_BATCH, 1)
    num_workers: int | None = _within(0, 1024, None)


@dataclass
class TrainerSettings:
    precision: str = _one_of("32", "bf16", "16")
    max_steps: int = _at_least(-1, -1)
    max_epochs: int | None = _at_least(-1, None)
    max_time: Any = None
    accumulate_grad_batches: int = _within(1, _MAX_BATCH, 1)
    gradient_clip_val: float | None = _at_least(0, None)
    gradient_clip_algorithm: str | None = _one_of(None, "norm", "value")
    gpus: Any = None
    devices: Any = None
    num_nodes: int = _at_least(1, 1)
    benchmark: bool | None = None
    resume_from_checkpoint: str | None = _path(default=None)
    # A whole number counts batches, and a float is a fraction of them.
    limit_train_batches: int | float | None = _at_least(0, None)
    limit_val_batches: int | float | None = _at_least(0, None)
    val_check_interval: int | float | None = _at_least(0, None)
    check_val_every_n_epoch: int | None = _at_least(1, 1)
    num_sanity_val_steps: int = _at_least(-1, 2)
    log_every_n_steps: int = _at_least(1, 50)
    fast_dev_run: int | bool = _at_least(0, False)
    detect_anomaly: bool = False
    enable_progress_bar: bool = True
    enable_checkpointing: bool = True
    strategy: str | None = _one_of(None, "ddp", "ddp_find_unused_parameters_false")


@dataclass
class CheckpointSettings:
    every_n_train_steps: int = _at_least(0, 1000)
    # How many of the latest are kept. All are with −1.
    save_top_k: int = _at_least(-1, 3)


@dataclass
class ImageSettings:
    batch_frequency: int = _at_least(1, 750)
    max_images: int = _at_least(0, 4)
    increase_log_steps: bool = True
    disabled: bool = False


@dataclass
class EmaSettings:
    decay: float = _within(0, 1, 0.9999)


@dataclass
class Settings:
    model: ModelSettings
    loss: LossSettings
    train: ClipSettings
    validation: ClipSettings | None
    loader: LoaderSettings
    trainer: TrainerSettings
    checkpoints: CheckpointSettings
    images: ImageSettings
    average: EmaSettings
    base_learning_rate: float
    scale_lr: bool
    seed: int
    vgg_weights: str | None
    images_only: bool
    vram: int | None  # bytes


def count_batches(limit: int | float | None, total: int) -> int:
    """As Lightning reads a limit."""
    if limit is None:
        return total
    return min(limit, total) if isinstance(limit, int) else min(total, max(limit > 0, int(limit * total)))
