"""Find out what a model is before its weights are fetched, and then load it. Each layout has a class."""

import inspect
from collections.abc import Collection, Iterator
from contextlib import contextmanager
from functools import partial
from os.path import exists, isfile
from pathlib import Path
from typing import Any

import diffusers
import torch

from surestep.errors import SurestepError, one_line
from surestep.generation import hub
from surestep.generation.messages import Field, RequestError
from surestep.generation.setup import DTYPES
from surestep.utils.names import parts_of
from surestep.utils.support import dtype_keyword

# The default of a parameter that has none.
REQUIRED = inspect.Parameter.empty
# By part, with the key "default" for all others.
Dtypes = dict[str, torch.dtype]

_INDEX, _MODULAR_INDEX = "model_index.json", "modular_model_index.json"
_UNCONDITIONAL = ("DDPMPipeline", "DDIMPipeline")
_SINGLE_FILE_SUFFIXES = (".safetensors", ".ckpt", ".pt", ".pth", ".bin")
_TEXT_ENCODER_PREFIXES = ("cond_stage_model.", "conditioner.", "text_encoders.")
_SD_KEY = "model.diffusion_model.input_blocks.0.0.weight"
# diffusers would load the rounded weights without these, and make noise.
_QUANTIZATION_KEYS = (".scale_weight", ".weight_scale", ".quant_state.", ".wscales")


class Checkpoint:
    """A pipeline in diffusers' folders, here or on the Hub."""

    is_modular = False

    def __init__(self, repository: str, index_file: Path) -> None:
        self.name = self.repository = repository
        self.index = hub.read_json(index_file)
        self._folder = index_file.parent

    @property
    def cls(self) -> Any:
        name = self.index.get("_class_name")
        # DDIM samples the same model in a fiftieth of the steps.
        return diffusers_class("DDIMPipeline" if name in _UNCONDITIONAL else name, self.name)

    @property
    def parts(self) -> dict[str, tuple[str, str]]:
        """The library and the class of each."""
        return {
            name: (entry[0], entry[1])
            for name, entry in self.index.items()
            if isinstance(entry, list) and len(entry) > 1 and all(isinstance(it, str) for it in entry[:2])
        }

    def parameters_of(self, cls: Any) -> dict[str, Any]:
        """With their defaults."""
        _, *parameters = inspect.signature(cls.__call__).parameters.values()
        return {
            it.name: it.default for it in parameters if it.kind not in (it.VAR_KEYWORD, it.VAR_POSITIONAL)
        }

    def makes_video(self, cls: Any) -> bool:
        return bool({"num_frames", "num_videos_per_prompt"} & self.parameters_of(cls).keys())

    def scheduler_config(self) -> dict[str, Any]:
        path = hub.find(self.repository, "scheduler/scheduler_config.json", "scheduler_config.json")
        return hub.read_json(path) if path else {}

    def load(self, dtypes: Dtypes) -> Any:
        """On the CPU."""
        return self._load_folders(dtypes)

    def _load_folders(self, dtypes: Dtypes, **parts: Any) -> Any:
        """`parts` are loaded already."""
        wanted = self.parts.keys() - parts.keys()
        variant = hub.choose_variant(self.repository, self._folder, wanted, name_of(dtypes["default"]))
        folder = self.repository
        if not exists(folder):
            download = partial(self.cls.download, folder, variant=variant, **parts)
            folder = hub.fetch(download, f"cannot load {folder}")
        dtype = dtypes if len(dtypes) > 1 else dtypes["default"]  # Given a dict, old releases load fp32.
        with explain_failed_load(self.repository):
            return self.cls.from_pretrained(folder, variant=variant, **dtype_keyword(dtype), **parts)


class SingleFile(Checkpoint):
    """A whole pipeline or its denoiser in one file. A repository has the configs and any other parts."""

    def __init__(self, file: str, repository: str | None) -> None:
        if Path(file).suffix.lower() not in _SINGLE_FILE_SUFFIXES:
            raise SurestepError(
                f"{file} is not a checkpoint; name a .safetensors or .ckpt file, or a pipeline's folder"
            )
        with explain_failed_load(file):
            from diffusers.loaders import single_file_utils

            weights = single_file_utils.load_single_file_checkpoint(file)
            _require_plain_weights(file, weights)
            self._is_whole = any(key.startswith(_TEXT_ENCODER_PREFIXES) for key in weights)
            self._markers = {"v_pred", "ztsnr"} & weights.keys()
            if repository is None:
                # diffusers takes whatever it does not know for Stable Diffusion 1.5.
                if single_file_utils.infer_diffusers_model_type(weights) == "v1" and _SD_KEY not in weights:
                    raise RequestError(
                        f"{file} is no model that diffusers knows; name its base with ", Field("config")
                    )
                repository = single_file_utils.fetch_diffusers_config(weights)[
                    "pretrained_model_name_or_path"
                ]
        try:
            index_file = hub.find(repository, _INDEX)
        except SurestepError as error:
            problem = f"{file} needs the configs of its base model, but there is {error}. Name another with "
            raise RequestError(problem, Field("config")) from error
        if index_file is None:
            raise RequestError(f"{file} needs a pipeline as its ", Field("config"), f", not {repository}")
        super().__init__(repository, index_file)
        self.name = file

    def load(self, dtypes: Dtypes) -> Any:
        # Only this keyword, and only one dtype, are understood by every release.
        options = {"config": self.repository, "torch_dtype": dtypes["default"]}
        with explain_failed_load(self.name):
            if self._is_whole:
                pipe = self.cls.from_single_file(self.name, **options)
            else:
                part = "transformer" if "transformer" in self.parts else "unet"
                cls = diffusers_class(self.parts[part][1], self.repository)
                pipe = self._load_folders(
                    dtypes, **{part: cls.from_single_file(self.name, subfolder=part, **options)}
                )
        for model in parts_of(pipe).values():
            if missing := [name for name, weight in model.named_parameters() if weight.is_meta]:
                raise SurestepError(f"{self.name} does not match {self.repository}: it has no {missing[0]}")
        if "v_pred" in self._markers:  # diffusers overlooks these, and would make noise.
            changes = {"prediction_type": "v_prediction", "rescale_betas_zero_snr": "ztsnr" in self._markers}
            pipe.scheduler = type(pipe.scheduler).from_config(pipe.scheduler.config, **changes)
        return pipe


def _require_plain_weights(file: str, keys: Collection[str]) -> None:
    if any(".lora" in key or key.startswith("lora_") for key in keys):
        raise RequestError(f"{file} is a LoRA; name its base model, and give it as ", Field("lora"))
    if any(mark in key for key in keys for mark in _QUANTIZATION_KEYS):
        raise RequestError(
            f"{file} was quantized by another tool; use its 16-bit file with ", Field("quantize")
        )


class Modular(Checkpoint):
    """A pipeline of blocks, which picks its own task from its inputs."""

    is_modular = True

    def __init__(self, repository: str, index_file: Path) -> None:
        super().__init__(repository, index_file)
        with explain_failed_load(repository):
            self._empty = self._without_weights()
        blocks = self._empty.blocks
        # Blocks also call inputs required that an earlier block makes, such as the latents.
        self._parameters = {
            it.name: REQUIRED if it.required and it.name == "image" else it.default
            for it in blocks.inputs
            if it.name
        }
        self._makes_video = any(it.name == "videos" for it in blocks.outputs)
        for name, entry in self.index.items():
            match entry:
                case [None, None, {"type_hint": [str(), str()] as hint}]:  # It was saved without this part.
                    self.index[name] = hint
        if "guider" in self._empty.components:
            self.index["guider"] = ["diffusers", type(self._empty.guider).__name__]

    def parameters_of(self, cls: Any) -> dict[str, Any]:
        return self._parameters

    def makes_video(self, cls: Any) -> bool:
        return self._makes_video

    def scheduler_config(self) -> dict[str, Any]:
        with explain_failed_load(self.name):
            scheduler = self._empty.get_component_spec("scheduler").load()
        return {**scheduler.config, "_class_name": type(scheduler).__name__}

    def load(self, dtypes: Dtypes) -> Any:
        with explain_failed_load(self.name):
            pipe, parts = self._without_weights(), {}
            # One at a time, since `load_components` only logs a failure.
            for name in pipe.pretrained_component_names:
                spec = pipe.get_component_spec(name)
                if name in self.parts and spec.pretrained_model_name_or_path:
                    parts[name] = spec.load(**dtype_keyword(dtypes.get(name, dtypes["default"])))
            pipe.update_components(**parts)
        return pipe

    def _without_weights(self) -> Any:
        return diffusers_class("ModularPipeline", self.name).from_pretrained(self.repository)


def open_checkpoint(model: str, config: str | None = None) -> Checkpoint:
    if isfile(model):
        return SingleFile(model, config)
    if config is not None:
        raise RequestError(Field("config"), f" is for a single-file checkpoint, and there is no file {model}")
    index_file = hub.find(model, _INDEX, _MODULAR_INDEX)
    if index_file is None:
        raise SurestepError(f"{model} is not a diffusers pipeline; name one that has a {_INDEX}")
    is_modular = "Modular" in str(hub.read_json(index_file).get("_class_name"))
    return (Modular if is_modular else Checkpoint)(model, index_file)


class ControlNet:
    """A ControlNet in diffusers' layout, to add to a pipeline."""

    def __init__(self, repository: str) -> None:
        config_file = hub.find(repository, "config.json")
        name = config_file and hub.read_json(config_file).get("_class_name")
        if config_file is None or "ControlNet" not in str(name):
            problem = f" needs a ControlNet's folder or its name on the Hub, not {repository}"
            raise RequestError(Field("controlnet"), problem)
        self.cls = diffusers_class(name, repository)
        self._repository, self._folder = repository, config_file.parent

    def load(self, dtype: torch.dtype) -> Any:
        variant = hub.choose_variant(self._repository, self._folder, [""], name_of(dtype))
        with explain_failed_load(self._repository):
            return self.cls.from_pretrained(self._repository, variant=variant, **dtype_keyword(dtype))


def diffusers_class(name: object, model: str) -> Any:
    if (cls := getattr(diffusers, str(name), None)) is None:
        raise SurestepError(
            f"{model} is a {name}, which diffusers {diffusers.__version__} does not have; upgrade diffusers"
        )
    return cls


def name_of(dtype: torch.dtype) -> str:
    return next(name for name, own in DTYPES.items() if getattr(torch, own) == dtype)


@contextmanager
def explain_failed_load(model: str) -> Iterator[None]:
    try:
        yield
    except SurestepError:
        raise
    except Exception as error:  # A damaged file raises whatever its parser does.
        raise SurestepError(f"cannot load {model}: {one_line(error)}") from error
