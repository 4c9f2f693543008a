"""Run requests on one loaded model."""

import copy
import importlib.util
from functools import cached_property
from typing import Any

import torch

from surestep.errors import SurestepError
from surestep.generation import checkpoints, loading, loras, sampling, schedulers, steps, tasks
from surestep.generation.arguments import arguments_for, parameter_for
from surestep.generation.messages import Field, Notify, RequestError
from surestep.generation.request import Request
from surestep.generation.result import Result, describe
from surestep.generation.setup import Setup
from surestep.runtime.profile import as_profile
from surestep.runtime.support import why_unsupported

__all__ = ["Result", "Runner", "Setup"]


class Runner:
    """Creating one reads only configs. `check` is safe on any thread; `load` and `run` take one at a time."""

    def __init__(self, setup: Setup, notify: Notify, shows_progress: bool = False) -> None:
        self.setup, self.shows_progress, self._notify = setup, shows_progress, notify
        if setup.profile is not None:
            as_profile(setup.profile)
        for _, source in setup.loras:
            loras.require_source(source)
        self._checkpoint = checkpoint = checkpoints.open_checkpoint(setup.model, setup.config)
        self._own_task = tasks.task_of(checkpoint, checkpoint.cls)
        self._controlnet = checkpoints.ControlNet(setup.controlnet) if setup.controlnet else None
        if self._controlnet and not tasks.with_controlnet(checkpoint.cls, self._controlnet.cls):
            raise RequestError(
                f"{setup.model} is a {checkpoint.cls.__name__}, which takes no ", Field("controlnet")
            )
        if self.makes_video and importlib.util.find_spec("av") is None:
            raise SurestepError("writing a video needs PyAV: pip install av")
        # The pipeline that has all the models. None until it is loaded.
        self.pipe: Any = None
        self._siblings: dict[type, Any] = {}

    @property
    def makes_video(self) -> bool:
        return self._own_task.makes_video

    @property
    def parameters(self) -> dict[str, Any]:
        """Those of the model's own pipeline, with their defaults."""
        return dict(self._own_task.parameters)

    @cached_property
    def device(self) -> torch.device:
        return loading.find_device(self.setup.device)

    def check(self, request: Request) -> None:
        """Raise `RequestError` for all that can be known to be wrong without the weights."""
        self._prepare(request, lambda _: None)

    def steps_of(self, request: Request) -> int | None:
        """Its own, or else the default."""
        task, arguments, _ = self._prepare(request, lambda _: None)
        return (task.parameters | arguments).get("num_inference_steps")

    def load(self) -> None:
        """Fetch, place and accelerate the weights, unless that is done."""
        if self.pipe is None:
            with loading.on_device(self.device):
                pipe = self._load_on_cpu()
                with checkpoints.explain_failed_load(self.setup.model):
                    loading.place_accelerated(pipe, self.device, self.setup.acceleration, self._notify)
                self._adopt(pipe)

    def load_plain(self, request: Request) -> Any:
        """In place of `load`: the pipeline for requests like this one, on the CPU and not accelerated."""
        pipe, cls = self._load_on_cpu(), self._task_for(request).cls
        self._adopt(pipe if self._checkpoint.is_modular or type(pipe) is cls else tasks.build_on(pipe, cls))
        self._loras.switch_to(request.loras or ())
        return self.pipe

    def run(self, request: Request, on_step: steps.OnStep | None = None) -> Result:
        """The result depends on no earlier run. What `on_step` raises ends the run, and is raised unchanged.

        A request that is too large raises `OutOfMemoryError`, and NaN raises `NonFiniteError`.
        """
        task, arguments, scheduler = self._prepare(request, self._notify)
        self.load()
        with loading.on_device(self.device), sampling.explain_failure(task.cls.__name__, request):
            pipe = self._pipeline_of(task.cls)
            self._loras.switch_to(request.loras or ())
            self._undo_upcasts()
            sampling.seed_globally(request.seed, self.device)
            parts = self._fresh_parts(pipe, request, task, scheduler)
            with sampling.using(pipe, **parts), steps.following(pipe, on_step, self.shows_progress):
                output = pipe(**arguments)
            return self._result_of(output, pipe, request, task, arguments)

    def _task_for(self, request: Request) -> tasks.Task:
        return tasks.choose_task(self._checkpoint, request, self._controlnet and self._controlnet.cls)

    def _prepare(self, request: Request, notify: Notify) -> tuple[tasks.Task, dict[str, Any], Any]:
        task, scheduler = self._task_for(request), None
        for name, _ in request.loras or ():
            if name not in dict(self.setup.loras):
                loras.require_source(name)
        if request.scheduler is not None and task.cls.__name__ == "DDIMPipeline":
            raise RequestError(f"{self.setup.model} is a DDIMPipeline, which takes no ", Field("scheduler"))
        try:
            if request.scheduler is not None or request.flow_shift is not None:
                scheduler = schedulers.choose(self._scheduler_config, request.scheduler, request.flow_shift)
            return task, arguments_for(request, self._checkpoint, task, notify), scheduler
        except RequestError:
            raise
        except SurestepError as error:  # Such as an image that cannot be read.
            raise RequestError(str(error)) from error

    @cached_property
    def _scheduler_config(self) -> dict[str, Any]:
        return self._checkpoint.scheduler_config()

    @cached_property
    def _dtypes(self) -> checkpoints.Dtypes:
        return loading.choose_dtypes(self._checkpoint, self.device.type, self.setup.dtype)

    def _load_on_cpu(self) -> Any:
        pipe = self._checkpoint.load(self._dtypes)
        if self._controlnet is None:
            return pipe
        cls = tasks.with_controlnet(type(pipe), self._controlnet.cls)
        return tasks.build_on(pipe, cls, controlnet=self._controlnet.load(self._dtypes["default"]))

    def _adopt(self, pipe: Any) -> None:
        self._loras = loras.Loras(pipe, dict(self.setup.loras))
        self._vae_dtype = getattr(getattr(pipe, "vae", None), "dtype", None)
        self.pipe = pipe

    def _pipeline_of(self, cls: type) -> Any:
        if self._checkpoint.is_modular or type(self.pipe) is cls:
            return self.pipe
        if cls not in self._siblings:
            self._siblings[cls] = tasks.build_on(self.pipe, cls)
            if not why_unsupported():
                from surestep.runtime import postprocess

                postprocess.attach(self._siblings[cls])
        return self._siblings[cls]

    def _undo_upcasts(self) -> None:
        """SDXL's VAE stays in fp32 if it fails, and the runtime remembers a retry in fp32."""
        if self._vae_dtype is not None and self.pipe.vae.dtype != self._vae_dtype:
            self.pipe.vae.to(self._vae_dtype)
        if not why_unsupported():
            from surestep.runtime.attachment import forget_overflows

            forget_overflows(self.pipe)

    def _fresh_parts(self, pipe: Any, request: Request, task: tasks.Task, scheduler: Any) -> dict[str, Any]:
        """Schedulers and guiders keep state, which a cancelled run would leave behind."""
        names = [name for name in ("scheduler", "guider") if getattr(pipe, name, None) is not None]
        parts = {name: copy.deepcopy(getattr(pipe, name)) for name in names}
        if scheduler is not None:
            cls, changes = scheduler
            parts["scheduler"] = cls.from_config(pipe.scheduler.config, **changes)
        if request.guidance is not None and parameter_for("guidance", task) is None:
            parts["guider"] = pipe.guider.new(guidance_scale=request.guidance, enabled=True)
        return parts

    def _result_of(
        self, output: Any, pipe: Any, request: Request, task: tasks.Task, arguments: dict[str, Any]
    ) -> Result:
        clips = sampling.clips_in(output, self.makes_video)
        sampling.report_changes(pipe, request, clips, self._notify)
        values = task.parameters | arguments
        fields = ("steps", "guidance", "fps", *["strength"] * bool(request.images))
        used = {field: values.get(parameter_for(field, task) or "") for field in fields}
        if self.makes_video:
            used |= {"fps": request.fps or used["fps"] or sampling.own_fps(pipe), "frames": len(clips[0])}
        used |= {
            "size": "{}x{}".format(*clips[0][0].size),
            "dtype": checkpoints.name_of(self._dtypes["default"]),
        }
        fps = used["fps"] if self.makes_video else None
        return Result(
            clips, fps, sampling.audio_in(output, pipe, self._notify), describe(self.setup, request, **used)
        )
