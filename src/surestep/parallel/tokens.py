"""Share out a transformer's tokens, with diffusers' context parallelism."""

import math
from functools import partial
from typing import Any
from unittest import mock

import diffusers
import torch
import torch.distributed as dist
from diffusers.models._modeling_parallel import ContextParallelOutput
from torch.distributed.device_mesh import init_device_mesh

from surestep.errors import SurestepError
from surestep.parallel.gathering import gather, lengths_of


def can_share(model: Any) -> bool:
    return bool(getattr(model, "_cp_plan", None))


def share(model: Any) -> None:
    """Ulysses' exchange of heads for tokens, in the form that takes any number of tokens."""
    count, has_gpu = dist.get_world_size(), torch.cuda.is_available()
    heads = model.config.get("num_attention_heads")
    if isinstance(heads, int) and -heads % count >= math.ceil(heads / count):  # The last would get none.
        raise SurestepError(
            f"{count} processes cannot share the {heads} heads of {type(model).__name__}: "
            "start a number that divides them"
        )
    mesh = init_device_mesh("cuda" if has_gpu else "cpu", (1, count), mesh_dim_names=("ring", "ulysses"))
    config = diffusers.ContextParallelConfig(ulysses_degree=count, ulysses_anything=True, mesh=mesh)
    plan = dict(model._cp_plan)
    for name, entry in model._cp_plan.items():
        if isinstance(entry, ContextParallelOutput) and "*" not in name:
            del plan[name]
            model.get_submodule(name).register_forward_hook(partial(_join, entry.gather_dim))
    # diffusers divides by the number of GPUs.
    with mock.patch.object(torch.accelerator, "device_count", return_value=max(torch.cuda.device_count(), 1)):
        model.enable_parallelism(config=config, cp_plan=plan)


def _join(dim: int, layer: Any, args: Any, own: torch.Tensor) -> torch.Tensor:
    """In place of diffusers' own, which fails on gloo when the tokens do not divide evenly."""
    return gather(own, lengths_of(own, dim), dim)
