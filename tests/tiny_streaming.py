"""Tiny models that have enough blocks to stream, and budgets for them."""

import copy

import diffusers
import tiny_pipelines
import torch
import transformers
from seeding import seeded
from tiny_models import CASES
from torch.utils._python_dispatch import TorchDispatchMode

import surestep
from surestep.runtime import budget
from surestep.utils.names import parts_of

SMALL = (2, 4, 4)


def deep(name, layers=6):
    case = CASES[name]
    depths = {key: layers for key in ("num_layers", "num_single_layers", "n_layers") if key in case.settings}
    return case._replace(settings=case.settings | depths)


def place(target, share, **options):
    """With a budget that lies this far from the least that works towards all of the weights."""
    parts = parts_of(surestep.accelerate(target, **options))
    sizes = budget.lay_out(parts, 2**50).sizes.values()
    least, total = max(own.least for own in sizes), sum(own.total for own in sizes)
    vram = int(1.02 * (least + share * (total - least)))
    surestep.accelerate(
        target, vram=vram + sum(b.nbytes for p in parts.values() for b in p.buffers()), **options
    )
    # The simulated GPU does not count buffers.
    next(filter(None, map(component_of, parts.values()))).planner.budget = vram
    return target


def component_of(part):
    return vars(part)["_surestep_vram"]


class Matmuls(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.calls = []

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        if "mm" in function.__name__:
            self.calls.append((function, [(each.shape, each.stride()) for each in args]))
        return function(*args, **kwargs or {})


class Pair:
    """An accelerated model that is resident, and one with the same weights that is streamed."""

    def __init__(self, name, device="cpu", share=0.3, dtype=torch.float32, **options):
        self.case, options = deep(name), {"strict": True} | options
        model = self.case.build(dtype=dtype)
        self.resident = surestep.accelerate(copy.deepcopy(model), **options).to(device)
        self.streamed = place(model, share, **options)

    def agree(self, size=SMALL, calls=2, **changes):
        for _ in range(calls):
            expected = self.case.run(self.resident, size, **changes)
            assert torch.equal(self.case.run(self.streamed, size, **changes), expected)
        return expected

    def require_same_matmuls(self):
        """A CPU gives the same bits for matmuls whose shapes would make a GPU pick different kernels."""
        if self.resident.device.type == "cpu":
            with Matmuls() as expected:
                self.case.run(self.resident, SMALL)
            with Matmuls() as streamed:
                self.case.run(self.streamed, SMALL)
            assert streamed.calls == expected.calls != []

    def follow(self, change):
        before = self.agree(calls=3)
        change(self.resident)
        change(self.streamed)
        assert not torch.allclose(self.agree(), before, rtol=1e-3)

    @property
    def blocks(self):
        return component_of(self.streamed).blocks


def deep_flux():
    pipe = tiny_pipelines.flux()
    pipe.transformer = _deeper(pipe.transformer, num_layers=3, num_single_layers=9)
    config = transformers.T5Config(**pipe.text_encoder_2.config.to_dict() | {"num_layers": 6})
    pipe.text_encoder_2 = seeded(transformers.T5EncoderModel, config=config)
    return pipe


def deep_wan():
    pipe = tiny_pipelines.wan()
    pipe.transformer, pipe.transformer_2 = (_deeper(pipe.transformer, num_layers=8) for _ in range(2))
    pipe.transformer_2.proj_out.weight.mul_(2)
    return pipe


def _deeper(model: diffusers.ModelMixin, **depths):
    return seeded(type(model), **{k: v for k, v in model.config.items() if k[0] != "_"} | depths)
