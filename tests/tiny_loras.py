"""Random LoRAs for the tiny pipelines, in the layouts that people have."""

import inspect

import torch
from torch import nn

UNET_LAYERS = ("to_q", "to_k", "to_v", "to_out.0", "ff.net.0.proj", "proj_in", "conv1", "conv_shortcut")
TEXT_LAYERS = ("q_proj", "out_proj", "fc1")


def random_factors(pipe, seed=0, rank=2, unet_layers=UNET_LAYERS):
    """Yields each layer's part, its name as files have it, and two factors."""
    generator = torch.Generator().manual_seed(seed)
    for part in ("unet", "text_encoder", "text_encoder_2"):
        for name, layer in getattr(pipe, part, nn.Module()).named_modules():
            if name.endswith(unet_layers if part == "unet" else TEXT_LAYERS):
                outputs, *rest = layer.weight.shape
                shapes = (rank, *rest), (outputs, rank, *[1] * (len(rest) - 1))
                name = name if part == "unet" else "text_model." + name.removeprefix("text_model.")
                yield part, name, *(0.1 * torch.randn(shape, generator=generator) for shape in shapes)


def peft_layout(pipe, **settings):
    return {
        f"{part}.{name}.lora_{letter}.weight": factor
        for part, name, *factors in random_factors(pipe, **settings)
        for letter, factor in zip("AB", factors, strict=True)
    }


def diffusers_layout(pipe, **settings):
    return {
        f"{part}.{name}.{'lora' if part == 'unet' else 'lora_linear_layer'}.{role}.weight": factor
        for part, name, *factors in random_factors(pipe, **settings)
        for role, factor in zip(("down", "up"), factors, strict=True)
    }


def kohya_layout(pipe, **settings):
    tensors = {}
    first = "te1" if hasattr(pipe, "text_encoder_2") else "te"
    for part, name, down, up in random_factors(pipe, **settings):
        prefix = {"unet": "unet", "text_encoder": first, "text_encoder_2": "te2"}[part]
        stem = f"lora_{prefix}_{name.replace('.', '_')}"
        tensors |= {f"{stem}.lora_down.weight": down, f"{stem}.lora_up.weight": up}
        tensors[f"{stem}.alpha"] = torch.tensor(3.0 if part == "unet" else 1.0)
    return tensors


def noise(*shape, seed=0):
    return torch.randn(shape, generator=torch.Generator().manual_seed(seed))


def factors_for(shapes, down="lora_A", up="lora_B", alpha=None, seed=0):
    """`shapes` has the outputs and inputs of each layer, by its name in the file."""
    tensors = {}
    for number, (name, (rows, columns)) in enumerate(shapes.items(), 100 * seed):
        tensors[f"{name}.{down}.weight"] = 0.3 * noise(2, columns, seed=2 * number)
        tensors[f"{name}.{up}.weight"] = 0.3 * noise(rows, 2, seed=2 * number + 1)
        tensors |= {} if alpha is None else {f"{name}.alpha": torch.tensor(alpha)}
    return tensors


def kohya_factors_for(shapes, alpha=3.0):
    return factors_for(shapes, "lora_down", "lora_up", alpha)


def pipeline_of(cls, **parts):
    """With None for every other part."""
    needed = [name for name, it in inspect.signature(cls).parameters.items() if it.default is it.empty]
    return cls(**dict.fromkeys(needed) | parts)


def weights_of(pipe):
    parts = (part for part in pipe.components.values() if isinstance(part, nn.Module))
    return [weight.detach().clone() for part in parts for weight in part.parameters()]


def has_weights(pipe, weights):
    return all(map(torch.equal, weights_of(pipe), weights))
