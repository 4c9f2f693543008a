"""Everything that surestep knows about one class of model."""

from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from types import MappingProxyType
from typing import Any, Literal, NamedTuple

import torch
from torch import nn

from surestep.blocks import layers, lora
from surestep.blocks.call import Call, Example, Rewrite


class Inputs(NamedTuple):
    """The names of a forward's arguments. An empty name means that it has no such argument."""

    latents: str = ""
    timestep: str = ""
    prompt: str = ""
    # A number that only multiplies the outputs, so that one graph can serve all of its values.
    strength: str = ""
    # Those that have no batch axis, whatever their length.
    shared: tuple[str, ...] = ()


class TokenPlan(NamedTuple):
    """How `--parallel` shards a transformer's tokens, where diffusers' `_cp_plan` is missing or incomplete.

    Layers go by regular expressions for their names. The model's own name is empty.
    """

    # For each layer, the arguments that are sharded, with the axis of their tokens.
    inputs: Mapping[str, Mapping[str, int]] = MappingProxyType({})
    # The layers whose output is gathered. A plan that has them replaces `_cp_plan`.
    output: str | None = None
    # The attention layers whose keys every process has in full.
    local: str | None = None
    # Layers that need all tokens. Their first argument is gathered, and their output is sharded again.
    unsharded: str | None = None
    # Arguments of the model with which a call cannot be sharded.
    refused: tuple[str, ...] = ()
    # Whether diffusers' own blocks cannot work on shards.
    needs_rewrites: bool = False


class StagedForward(NamedTuple):
    """Stands in for a forward that a CUDA graph cannot hold, in a model that runs no unknown code."""

    # Runs before any graph, and calls no layer. From the model and its arguments by name, it makes those of
    # `run`, with the latents under their usual name. With None, the model's own forward runs without a graph.
    stage: Callable[..., dict[str, Any] | None]
    # Takes the `Call`, the model, and what `stage` made.
    run: Callable[..., Any]
    # A small model, on which both forwards are compared.
    example: Callable[[Any], Example]
    # The classes, other than the model's, whose methods it does the work of.
    helpers: tuple[type, ...] = ()

    def stage_and_run(self, call: Call, model: nn.Module, **named: Any) -> Any:
        return self.run(call, model, **self.stage(model, **named) or {})


_USUAL_NAMES = (("hidden_states", "sample"), ("timestep", "timesteps", "t"), ("encoder_hidden_states",))


@dataclass(frozen=True, kw_only=True)
class ModelSpec:
    # The registry fills this in.
    cls: type[nn.Module] = nn.Module
    role: Literal["denoiser", "controlnet", "vae", "text_encoder", "other"]
    # A transformer's call may advance a cache or exchange tokens with other processes, which forbids a rerun.
    is_transformer: bool = False
    inputs: Inputs = field(default_factory=Inputs)
    # The argument whose "scale" the forward applies to LoRAs. No default: left out, the scale would be 1.
    lora_scale_arg: str | None
    # The children that the forward of diffusers 0.36 runs before it applies that scale.
    before_lora_scale: tuple[str, ...] = ()
    # By the class of block. A transformer that has none goes to torch.compile.
    rewrites: Mapping[type, Rewrite] = field(default_factory=dict)
    # The attention processors that the rewrites stand in for.
    processors: tuple[type, ...] = ()
    # Methods to guard in place of `forward`, each with the name of the child that it runs.
    entry_points: Mapping[str, str] = field(default_factory=dict)
    # Methods that loop over a clip's chunks. diffusers' own read each cache of frames only once.
    chunk_loops: tuple[str, ...] = ()
    # What runs after an OOM, by the name of the method, or the entry point's child, that it replaces.
    oom_rewrites: Mapping[str, Rewrite] = field(default_factory=dict)
    # Runs in place of the model's own forward where it can.
    staged_forward: StagedForward | None = None
    # The most latent elements for which a CUDA graph pays. With None, even `graphs=True` gives none.
    graph_limit: int | None = 0
    # Whether the forward rounds a timestep that is a Python float down to an integer.
    has_integer_timesteps: bool = False
    # Whether the model was made for images so small that its launches cost the host more than the GPU.
    has_small_images: Callable[[Any], bool] = lambda model: False
    # Layers to quantize beyond those that the rewrites name.
    also_quantizes: Callable[[Any], Iterable[nn.Module]] = lambda model: ()
    step_cache: Literal["deep_cache", "taylorseer"] | None = None
    # What `--parallel` shards. "batch" needs samples that do not affect each other.
    parallel: Literal["batch", "sequence"] | None = None
    token_plan: TokenPlan = field(default_factory=TokenPlan)
    # The arguments that have a row for each frame of each sample.
    per_frame: tuple[str, ...] = ()
    # The dtype to load it in, where that is not the pipeline's.
    dtype: torch.dtype | None = None
    # Of a video VAE's config: the frame rate that its family was trained on.
    fps: Callable[[Any], int] | None = None
    # Why the model runs only its own code, such as that its family's file could not be imported.
    why_disabled: str | None = None
    # Why a transformer takes the generic path although its family has rewrites.
    why_generic: str | None = None

    @property
    def is_denoiser(self) -> bool:
        """A ControlNet is called in every step too."""
        return self.role in ("denoiser", "controlnet")

    @property
    def executor(self) -> Literal["rewritten", "compiled", "graph_only"]:
        if self.role == "text_encoder":
            return "graph_only"
        return "compiled" if self.is_transformer and not self.rewrites else "rewritten"

    def has_stock_forward(self, model: nn.Module) -> bool:
        """A subclass that inherits it counts too."""
        return type(model).forward is self.cls.forward

    def inputs_of(self, model: nn.Module, given: Collection[str]) -> Inputs:
        """For a forward that we do not know, diffusers' usual names among the `given` ones."""
        if self.has_stock_forward(model):
            return self.inputs
        latents, timestep, prompt = (
            next((name for name in names if name in given), "") for names in _USUAL_NAMES
        )
        return Inputs(latents, timestep, prompt)

    def is_block(self, module: nn.Module) -> bool:
        """Whether it is of a class that we rewrite. A subclass is, though it keeps its own forward."""
        rewrites = (self.rewrites[cls] for cls in type(module).__mro__ if cls in self.rewrites)
        return any(rewrite.is_block and rewrite.applies(module) for rewrite in rewrites)

    def rewrite_for(self, module: nn.Module, name: str) -> Rewrite | None:
        """The rewrite for the module that its model calls `name`."""
        cls = type(module)
        if layers.LONE_LAYERS.get(name) is cls:
            return layers.LONE_REWRITES[cls]
        if lora.is_lora(module):
            return lora.REWRITE
        for base in cls.__mro__:
            if rewrite := self.rewrites.get(base):
                serves = base is cls or (rewrite.serves_subclasses and cls.forward is base.forward)  # type: ignore[attr-defined]
                return rewrite if serves and rewrite.applies(module) else None
        return None

    def packed_groups(self, model: nn.Module) -> Iterator[Any]:
        for block in model.modules():
            for cls in type(block).__mro__:
                if (rewrite := self.rewrites.get(cls)) and rewrite.applies(block):
                    yield from rewrite.packs(block)

    def quantizable_layers(self, model: nn.Module) -> Iterator[nn.Module]:
        """Within a LoRA, its base layer."""
        for block in model.modules():
            if (rewrite := self.rewrites.get(type(block))) and rewrite.quantizes:
                for name, layer in block.named_modules():
                    if rewrite.quantizes.fullmatch(name.removesuffix(".base_layer")):
                        yield layer
        yield from map(lora.base_of, self.also_quantizes(model))


def diffusion_transformer(**fields: Any) -> ModelSpec:
    """A spec with the defaults that suit most of diffusers' transformers. `fields` replace them."""
    defaults: dict[str, Any] = {
        "role": "denoiser",
        "is_transformer": True,
        "inputs": Inputs("hidden_states", "timestep", "encoder_hidden_states"),
        # Four FLUX images of 1024². Beyond it the GPU is the bottleneck, and a graph only holds VRAM.
        "graph_limit": 2**20,
        "step_cache": "taylorseer",
    }
    return ModelSpec(**defaults | fields)


def causal_vae(**fields: Any) -> ModelSpec:
    """For a VAE whose halves advance caches from chunk to chunk, so that a rerun must start above them."""
    return ModelSpec(
        role="vae",
        lora_scale_arg=None,
        entry_points={"_encode": "encoder", "_decode": "decoder"},
        chunk_loops=("_encode", "_decode", "tiled_encode", "tiled_decode"),
        graph_limit=None,  # It keeps the GPU busy with few launches.
        **fields,
    )
