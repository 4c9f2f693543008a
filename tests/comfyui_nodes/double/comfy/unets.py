"""Tiny UNets that compute with plain diffusers, but have the original checkpoints' names and arguments.

Their weights also load into the real ComfyUI, which is what shows these names to be right.
"""

import re

import diffusers
from seeding import seeded, vary_gammas
from torch import nn

CONTEXT, LABELS, WIDTHS, HEADS = 24, 12, (32, 64), 2
_NAMES = [
    (r"^conv_in", "input_blocks.0.0"),
    (
        r"^down_blocks\.(\d)\.(resnets|attentions)\.0",
        lambda m: f"input_blocks.{1 + 2 * int(m[1])}.{_place(m[2])}",
    ),
    (r"^down_blocks\.0\.downsamplers\.0\.conv", "input_blocks.2.0.op"),
    (r"^mid_block\.resnets\.(\d)", lambda m: f"middle_block.{2 * int(m[1])}"),
    (r"^mid_block\.attentions\.0", "middle_block.1"),
    (r"^up_blocks\.0\.upsamplers\.0", "output_blocks.1.2"),
    (r"^up_blocks\.(\d)\.(\w+)\.(\d)", lambda m: f"output_blocks.{2 * int(m[1]) + int(m[3])}.{_place(m[2])}"),
    (r"^conv_norm_out", "out.0"),
    (r"^conv_out", "out.2"),
    (r"^time_embedding", "time_embed"),
    (r"^(class|add)_embedding", "label_emb.0"),
    (r"linear_(\d)", lambda m: str(2 * int(m[1]) - 2)),
    (r"\.spatial_res_block", ""),
    (r"temporal_(res_block|transformer_blocks)", "time_stack"),
    (r"(?<!blocks\.\d\.)(?<!stack\.\d\.)norm(\d)$", lambda m: f"{_side(m[1])}_layers.0"),
    (r"conv(\d)$", lambda m: f"{_side(m[1])}_layers.{1 + int(m[1])}"),
    (r"time_emb_proj", "emb_layers.1"),
    (r"conv_shortcut", "skip_connection"),
]


def _place(kind):
    return int(kind == "attentions")


def _side(number):
    return "in" if number == "1" else "out"


def _build(family):
    """SDXL's has no attention at its outer level, and deeper transformers."""
    settings = {"block_out_channels": WIDTHS, "layers_per_block": 1, "cross_attention_dim": CONTEXT}
    if family == "svd":
        unet = diffusers.UNetSpatioTemporalConditionModel(
            **settings,
            down_block_types=("CrossAttnDownBlockSpatioTemporal",) * 2,
            up_block_types=("CrossAttnUpBlockSpatioTemporal",) * 2,
            num_attention_heads=HEADS,
            projection_class_embeddings_input_dim=LABELS,
        )
        unet.add_time_proj = nn.Identity()
        return unet
    outer = "CrossAttn" * (family == "sd15")
    if family == "sdxl":
        settings |= {"class_embed_type": "projection", "projection_class_embeddings_input_dim": LABELS}
        settings |= {"use_linear_projection": True, "transformer_layers_per_block": 2}
    return diffusers.UNet2DConditionModel(
        **settings,
        down_block_types=(f"{outer}DownBlock2D", "CrossAttnDownBlock2D"),
        up_block_types=("CrossAttnUpBlock2D", f"{outer}UpBlock2D"),
        attention_head_dim=HEADS,
    )


class Tree(nn.Module):
    """Its children are numbered, or named."""

    heads = HEADS

    def __getitem__(self, index):
        return self._modules[str(index)]

    def __len__(self):
        return len(self._modules)

    def __iter__(self):
        return (self[index] for index in range(len(self)))


class UNet(nn.Module):
    """Its layers are those of the hidden model, so a change to one takes effect."""

    def __init__(self, family):
        super().__init__()
        self._hidden = (vary_gammas(seeded(_build, family=family)).requires_grad_(False),)
        for name, layer in self._hidden[0].named_modules():
            if layer._parameters:
                for pattern, replacement in _NAMES:
                    name = re.sub(pattern, replacement, name)
                *path, last = name.split(".")
                owner = self
                for step in path:
                    owner = owner._modules.setdefault(step, Tree())
                owner.add_module(last, layer)

    def forward(self, x, timesteps, context, y=None, control=None, transformer_options=None, **others):
        from comfy.patcher_extension import WrapperExecutor

        groups = transformer_options["wrappers"].get("diffusion_model", {}).values()
        executor = WrapperExecutor(self._forward, self, [wrapper for group in groups for wrapper in group])
        return executor.execute(x, timesteps, context, y, control, transformer_options, **others)

    def _forward(self, x, timesteps, context, y=None, control=None, transformer_options=None, **others):
        (plain,), patches = self._hidden, transformer_options.get("patches", {}).get("emb_patch", ())
        hooks = [
            plain.time_embedding.register_forward_hook(lambda _, __, out, p=patch: p(out, None, None))
            for patch in patches
        ]
        try:
            if frames := others.get("num_video_frames"):
                by_clip = (each[::frames] for each in (timesteps, context, y))
                return plain(x.unflatten(0, (-1, frames)), *by_clip).sample.flatten(0, 1)
            residuals = control and {
                "down_block_additional_residuals": control["output"],
                "mid_block_additional_residual": control["middle"][0],
            }
            return plain(x, timesteps, context, y, **residuals or {}).sample
        finally:
            for hook in hooks:
                hook.remove()
