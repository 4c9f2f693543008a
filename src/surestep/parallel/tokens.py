"""Shard a transformer's tokens, with diffusers' context parallelism."""

import math
from functools import partial
from typing import Any

import diffusers
import torch
import torch.distributed as dist
from diffusers.models._modeling_parallel import ContextParallelOutput
from torch.distributed.device_mesh import init_device_mesh

from surestep.errors import SurestepError
from surestep.models import spec_for
from surestep.parallel.gathering import gather, lengths_of
from surestep.utils.support import why_diffusers_before


def can_shard(model: Any) -> bool:
    return spec_for(model).parallel == "sequence" and bool(getattr(model, "_cp_plan", None))


def shard(model: Any) -> None:
    """Ulysses attention, in the variant that takes any number of tokens."""
    if cause := why_diffusers_before("0.41"):
        raise SurestepError(
            f"cannot shard the tokens of {type(model).__name__}, since {cause}; "
            "upgrade diffusers, or leave --parallel out"
        )
    world_size, heads = dist.get_world_size(), model.config.get("num_attention_heads")
    # The last rank would get no head.
    if isinstance(heads, int) and -heads % world_size >= math.ceil(heads / world_size):
        raise SurestepError(
            f"cannot shard the {heads} attention heads of {type(model).__name__} across {world_size} "
            f"processes; start a number of processes that divides {heads}"
        )
    plan = dict(model._cp_plan)
    for name, entry in model._cp_plan.items():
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
    return gather(local, lengths_of(local, dim), dim)
