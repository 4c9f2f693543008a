"""Which models count as transformers, and which of their modules as repeated blocks."""

import inspect

import diffusers
import pytest
import torch
from diffusers.models.attention import BasicTransformerBlock
from diffusers.models.attention_processor import Attention
from torch import nn

from surestep.models import find_spec
from surestep.models.registry import GENERIC, spec_of_class
from surestep.models.stacks import repeated_blocks
from surestep.runtime.attachment import models_in

CLASSES = [
    cls
    for cls in (getattr(diffusers.models, name) for name in dir(diffusers.models))
    if isinstance(cls, type) and issubclass(cls, nn.Module) and not spec_of_class(cls)
]
NO_DENOISERS = {
    "Transformer2DModel",
    "DualTransformer2DModel",
    "DreamLiteTransformer2DModel",
    "TransformerTemporalModel",
    "MiniMaxMusic3RVQDepthDecoder",
}
PATCHES = {"in_channels": 4, "patch_size": 2, "sample_size": 8}
# Where a class cannot be built from its defaults.
SETTINGS = {
    "EasyAnimateTransformer3DModel": {"in_channels": 4, "out_channels": 4, "patch_size": 2},
    "HiDreamImageTransformer2DModel": {"patch_size": 2, "caption_channels": [8, 8]},
    "HunyuanDiT2DModel": PATCHES,
    "HunyuanDiT2DControlNetModel": PATCHES | {"transformer_num_layers": 6},
    "LatteTransformer3DModel": PATCHES | {"norm_type": "ada_norm_single", "caption_channels": 8},
    "LuminaNextDiT2DModel": {"ffn_dim_multiplier": 1, "num_kv_heads": 32},
    "OmniGenTransformer2DModel": {"rope_scaling": {"short_factor": [1] * 48, "long_factor": [1] * 48}},
    "ZImageControlNetModel": {"control_layers_places": [0, 1], "control_in_dim": 16},
}


def is_in(cls, package):
    return cls.__module__.startswith(f"diffusers.models.{package}.")


def shallow(cls):
    depths = {
        name: 2
        for name, parameter in inspect.signature(cls.__init__).parameters.items()
        if name.endswith(("layers", "depth", "blocks")) and type(parameter.default) is int
    }
    with torch.device("meta"):
        return cls(**depths | SETTINGS.get(cls.__name__, {}))


def unbuilt(cls):
    model = cls.__new__(cls)
    nn.Module.__init__(model)
    return model


def test_every_transformer_of_diffusers_has_its_blocks_found():
    controlnets = ("Sana", "Cosmos", "HunyuanDiT2D", "ZImage")
    names = {f"{family}ControlNetModel" for family in controlnets}
    classes = [cls for cls in CLASSES if is_in(cls, "transformers") or cls.__name__ in names]
    models = (shallow(cls) for cls in classes if cls.__name__ not in NO_DENOISERS)
    missed = [type(model).__name__ for model in models if not (find_spec(model) and repeated_blocks(model))]
    assert len(classes) > 40 and missed == []


def test_no_other_model_of_diffusers_counts():
    others = [
        cls
        for cls in CLASSES
        if cls.__name__ in NO_DENOISERS or not (is_in(cls, "transformers") or is_in(cls, "controlnets"))
    ]
    models = [unbuilt(cls) for cls in others if not getattr(cls, "_repeated_blocks", None)]
    models += [shallow(diffusers.SparseControlNetModel), shallow(diffusers.UNetControlNetXSModel)]
    assert [type(model).__name__ for model in models if find_spec(model)] == []


@pytest.mark.parametrize("family", ["QwenImage", "HunyuanDiT2D"])
def test_several_controlnets_are_each_a_model(family):
    nets = [shallow(getattr(diffusers, f"{family}ControlNetModel")) for _ in range(2)]
    assert list(models_in(getattr(diffusers, f"{family}MultiControlNetModel")(nets)).values()) == nets


class Layer(nn.Module):
    def __init__(self, attention=lambda: nn.MultiheadAttention(8, 2)):
        super().__init__()
        self.mixer, self.mlp = attention(), nn.Linear(8, 8)


class Denoiser(nn.Module):
    def __init__(self, layer=Layer, extra=None):
        super().__init__()
        self.layers, self.extra = nn.ModuleList(layer() for _ in range(2)), extra
        self.heads = nn.ModuleList(nn.Linear(8, 8) for _ in range(2))

    def forward(self, x, t):
        raise NotImplementedError


class PromptModel(Denoiser):
    def forward(self, input_ids, attention_mask):
        raise NotImplementedError


class DiffusionDecoder(Denoiser):
    pass


@pytest.mark.parametrize(
    ("layer", "names"),
    [
        (Layer, ["layers.0", "layers.1"]),
        (lambda: Layer(lambda: Attention(8)), ["layers.0", "layers.1"]),
        (lambda: nn.TransformerEncoderLayer(8, 2, 8), ["layers.0", "layers.1"]),
        (lambda: nn.Sequential(Layer(), Layer()), ["layers.0.0", "layers.0.1", "layers.1.0", "layers.1.1"]),
    ],
)
def test_a_users_transformer_needs_no_declaration(layer, names):
    model = Denoiser(layer)
    assert find_spec(model) is GENERIC and list(repeated_blocks(model).values()) == names


@pytest.mark.parametrize(
    "build",
    [
        PromptModel,
        DiffusionDecoder,
        lambda: Denoiser(lambda: nn.Linear(8, 8)),
        lambda: Denoiser(lambda: BasicTransformerBlock(8, 2, 4)),
        lambda: Denoiser(extra=nn.GroupNorm(2, 8)),
        lambda: Denoiser(extra=shallow(diffusers.FluxTransformer2DModel)),
        lambda: Denoiser(Denoiser),
    ],
)
def test_a_users_other_models_and_wrappers_do_not_count(build):
    assert find_spec(build()) is None
