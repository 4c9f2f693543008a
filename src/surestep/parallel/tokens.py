"""Shard a transformer's tokens, with diffusers' context parallelism."""

import math
import re
from collections.abc import Mapping
from functools import partial
from typing import Any

import diffusers
import torch
import torch.distributed as dist
from diffusers.models._modeling_parallel import ContextParallelOutput
from torch.distributed.device_mesh import init_device_mesh

from surestep.errors import SurestepError
from surestep.models import spec_for
from surestep.models.spec import TokenPlan
from surestep.parallel.gathering import gather, lengths_of
from surestep.runtime.attachment import engine_of
from surestep.utils.arguments import map_tensors
from surestep.utils.signatures import argument_names, by_name
from surestep.utils.support import why_diffusers_before


def can_shard(model: Any) -> bool:
    spec = spec_for(model)
    if spec.parallel != "sequence":
        return False
    if spec.token_plan.output is None:
        return bool(getattr(model, "_cp_plan", None))
    return spec.has_stock_forward(model) and not (spec.token_plan.needs_rewrites and engine_of(model) is None)


def shard(model: Any) -> None:
    """Ulysses attention, in the variant that takes any number of tokens."""
    if cause := why_diffusers_before("0.41"):
        raise SurestepError(
            f"cannot shard the tokens of {type(model).__name__}, since {cause}; "
            "upgrade diffusers, or leave --parallel out"
        )
    world_size, ours = dist.get_world_size(), spec_for(model).token_plan
    heads = model.config.get("num_attention_heads", model.config.get("n_heads"))
    # The last rank would get no head.
    if isinstance(heads, int) and -heads % world_size >= math.ceil(heads / world_size):
        raise SurestepError(
            f"cannot shard the {heads} attention heads of {type(model).__name__} across {world_size} "
            f"processes; start a number of processes that divides {heads}"
        )
    plan = {} if ours.output else dict(model._cp_plan)
    for name, entry in list(plan.items()):
        if isinstance(entry, ContextParallelOutput) and "*" not in name:
            del plan[name]
            model.get_submodule(name).register_forward_hook(partial(_gather_output, entry.gather_dim))
    # diffusers' own set-up divides by the number of GPUs, which fails on a CPU, so this model gets a config
    # that is set up already. `enable_parallelism` still checks the attention back end and adds the hooks.
    config = _ulysses_config(world_size)
    model._resolve_parallel_config = partial(_adopt_config, model)
    try:
        model.enable_parallelism(config=config, cp_plan=plan)
    finally:
        del model._resolve_parallel_config
    _follow(model, ours)


def _follow(model: Any, plan: TokenPlan) -> None:
    def layers(pattern: str | None) -> list[Any]:
        named = () if pattern is None else model.named_modules()
        return [layer for name, layer in named if re.fullmatch(pattern or "", name)]

    if plan.refused:
        model.register_forward_pre_hook(partial(_refuse, plan.refused), with_kwargs=True)
    for pattern, axes in plan.inputs.items():
        for layer in layers(pattern):
            layer.register_forward_pre_hook(partial(_shard_inputs, axes), with_kwargs=True)
    for layer in layers(plan.output):
        layer.register_forward_hook(partial(_gather_output, 1))
    for layer in layers(plan.local):
        layer.processor._parallel_config = None
    for layer in layers(plan.unsharded):
        layer.register_forward_pre_hook(lambda _, args: (_gathered(1, args[0]), *args[1:]))
        layer.register_forward_hook(lambda _, args, output: _own_shard(1, output))


def _ulysses_config(world_size: int) -> Any:
    has_gpu = torch.cuda.is_available()
    device = torch.device("cuda", torch.cuda.current_device()) if has_gpu else torch.device("cpu")
    mesh = init_device_mesh(device.type, (1, world_size), mesh_dim_names=("ring", "ulysses"))
    ulysses = diffusers.ContextParallelConfig(ulysses_degree=world_size, ulysses_anything=True, mesh=mesh)
    config = diffusers.ParallelConfig(context_parallel_config=ulysses)
    config.setup(dist.get_rank(), world_size, device, mesh=mesh)
    return config


def _adopt_config(model: Any, config: Any) -> Any:
    model._parallel_config = config
    return config


def _gather_output(dim: int, layer: Any, args: Any, local: torch.Tensor) -> torch.Tensor:
    """Replaces diffusers' hook, which fails on gloo when the tokens do not divide evenly."""
    return _gathered(dim, local)


def _gathered(dim: int, local: torch.Tensor) -> torch.Tensor:
    return gather(local, lengths_of(local, dim), dim)


def _own_shard(dim: int, whole: torch.Tensor) -> torch.Tensor:
    """The same tokens that diffusers' hooks take."""
    return whole.tensor_split(dist.get_world_size(), dim)[dist.get_rank()]


def _shard_inputs(axes: Mapping[str, int], layer: Any, args: Any, kwargs: Any) -> tuple[Any, Any]:
    def shard_of(name: str, value: Any) -> Any:
        return map_tensors(partial(_own_shard, axes[name]), value) if name in axes else value

    listed = (*map(shard_of, argument_names(layer), args), *args[len(argument_names(layer)) :])
    return listed, {name: shard_of(name, value) for name, value in kwargs.items()}


def _refuse(names: tuple[str, ...], model: Any, args: Any, kwargs: Any) -> None:
    for name, value in by_name(model, args, kwargs).items():
        if name in names and value is not None:
            raise SurestepError(
                f"cannot shard a call of {type(model).__name__} with {name}={value!r}; run it in one process"
            )
