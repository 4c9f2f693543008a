"""Z-Image's forward for samples of one size, in a form that a CUDA graph can hold.

The model pads each prompt to a multiple of 32 tokens. That is done before the graph, which then serves every
prompt of the same padded length.
"""

import math
from collections.abc import Sequence
from typing import Any

import torch
from diffusers.models.modeling_outputs import Transformer2DModelOutput
from diffusers.models.transformers import transformer_z_image as source
from torch import Tensor

from surestep.blocks.call import Call, Example, Noise
from surestep.blocks.dit.attention import key_mask
from surestep.models.spec import StagedForward


def _stage(
    model: Any,
    x: Any = None,
    t: Any = None,
    cap_feats: Any = None,
    return_dict: bool = True,
    controlnet_block_samples: dict[int, Tensor] | None = None,
    patch_size: int = 2,
    f_patch_size: int = 1,
    joint_attention_kwargs: Any = None,
    **others: Any,
) -> dict[str, Any] | None:
    if any(value is not None for value in others.values()):
        return None
    if not (_are_alike(x, 4, 0) and _are_alike(cap_feats, 2, 1) and len(x) == len(cap_feats)):
        return None  # Omni's lists are nested.
    if type(model.rope_embedder) is not source.RopeEmbedder:
        return None
    words, multiple = list(map(len, cap_feats)), source.SEQ_MULTI_OF
    lengths = [count + -count % multiple for count in words]
    prompts = cap_feats[0].new_zeros(len(x), max(lengths), cap_feats[0].shape[1])
    for sample, prompt in enumerate(cap_feats):
        prompts[sample, : len(prompt)] = prompt
    return {
        "x": x,
        "t": t,
        "prompts": prompts,
        "words": torch.tensor(words, device="cpu"),
        "lengths": lengths,
        "tables": _rope_tables(model.rope_embedder, x[0].device),
        "residuals": controlnet_block_samples or {},
        "patch": (f_patch_size, patch_size, patch_size),
        "multiple": multiple,
        "return_dict": return_dict,
    }


def _are_alike(tensors: Any, dims: int, first_axis: int) -> bool:
    """Whether it lists tensors that have `dims` axes, and the same sizes from `first_axis` on."""
    if type(tensors) is not list or not all(type(each) is Tensor and each.numel() for each in tensors):
        return False
    forms = {(each.shape[first_axis:], each.dtype, each.device) for each in tensors}
    return len(forms) == 1 and tensors[0].dim() == dims


def _rope_tables(embedder: Any, device: torch.device) -> list[Tensor]:
    """One for each axis. They enter a graph as inputs, since the embedder may replace them at any time."""
    if embedder.freqs_cis is None or embedder.freqs_cis[0].device != device:
        embedder(torch.zeros(1, len(embedder.axes_dims), dtype=torch.int32, device=device))
    return list(embedder.freqs_cis)


def _run(
    call: Call,
    model: Any,
    x: list[Tensor],
    t: Tensor,
    prompts: Tensor,
    words: Tensor,
    lengths: list[int],
    tables: list[Tensor],
    residuals: dict[int, Tensor],
    patch: tuple[int, int, int],
    multiple: int,
    return_dict: bool,
) -> Any:
    samples, (channels, *size), name = len(x), x[0].shape, f"{patch[1]}-{patch[0]}"
    grid = [side // step for side, step in zip(size, patch, strict=True)]
    count, longest = math.prod(grid), max(lengths)
    time = model.t_embedder(t * model.t_scale).type_as(x[0])

    split_sides = (side for pair in zip(grid, patch, strict=True) for side in pair)
    patches = torch.stack(x).view(samples, channels, *split_sides).permute(0, 2, 4, 6, 3, 5, 7, 1)
    image = model.all_x_embedder[name](patches.reshape(samples, count, -1))
    # An image's frames are numbered on from its own prompt's tokens, and its padding lies at the origin.
    by_length = {length: _rotations(tables, length + 1, grid) for length in set(lengths)}
    image_rope = torch.stack([by_length[length] for length in lengths])
    if padding := -count % multiple:
        image = _extended(image, call.parameter(model, "x_pad_token"), padding)
        image_rope = _extended(image_rope, _rotations(tables, 0, (1, 1, 1)), padding)
    for block in model.noise_refiner:
        image = block(image, None, image_rope, time)

    is_word = torch.arange(longest, device=prompts.device) < words.to(prompts.device)[:, None]
    text = model.cap_embedder(prompts).where(is_word[..., None], call.parameter(model, "cap_pad_token"))
    text_rope = _rotations(tables, 1, (longest, 1, 1)).expand(samples, -1, -1)
    mask = key_mask(call, lengths, text.device)
    for block in model.context_refiner:
        text = block(text, mask, text_rope)

    mask = key_mask(call, [image.shape[1] + length for length in lengths], text.device)
    tokens, rope = torch.cat([image, text], 1), torch.cat([image_rope, text_rope], 1)
    del image, text, image_rope, by_length
    for index, block in enumerate(model.layers):
        tokens = block(tokens, mask, rope, time)
        if index in residuals:
            tokens = tokens + residuals[index]

    patches = model.all_final_layer[name](tokens[:, :count], c=time).view(samples, *grid, *patch, -1)
    images = list(patches.permute(0, 7, 1, 4, 2, 5, 3, 6).reshape(samples, model.out_channels, *size))
    return Transformer2DModelOutput(sample=images) if return_dict else (images,)


def _rotations(tables: list[Tensor], first_frame: int, grid: Sequence[int]) -> Tensor:
    """[positions, half a head's width], for a grid of frames, rows and columns."""
    frames, rows, columns = (
        table.narrow(0, start, count)
        for table, start, count in zip(tables, (first_frame, 0, 0), grid, strict=True)
    )
    parts = frames[:, None, None], rows[:, None], columns
    return torch.cat([part.expand(*grid, -1) for part in parts], 3).flatten(0, 2)


def _extended(tokens: Tensor, row: Tensor, count: int) -> Tensor:
    return torch.cat([tokens, row.expand(len(tokens), count, -1)], 1)


def _example(model: Any) -> Example:
    """Both the image and the prompts need padding, and the prompts to unequal lengths."""
    settings = {"in_channels": 4, "dim": 48, "n_heads": 3, "n_kv_heads": 3, "cap_feat_dim": 8}
    settings |= {"n_layers": 1, "n_refiner_layers": 1}
    inputs = {
        "x": (Noise((4, 1, 6, 10)),) * 2,
        "t": Noise((2,)),
        "cap_feats": (Noise((20, 8)), Noise((45, 8))),
    }
    return Example(settings | {"axes_dims": [4, 6, 6], "axes_lens": [80, 8, 8]}, inputs, _drive)


def _drive(forward: Any, inputs: dict[str, Any]) -> Any:
    return forward(x=list(inputs["x"]), t=inputs["t"], cap_feats=list(inputs["cap_feats"]))


FORWARD = StagedForward(_stage, _run, _example, helpers=(source.RopeEmbedder,))
