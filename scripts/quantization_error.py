"""The error of 8-bit matmuls on the activations of a trained T5 and GPT-2, which have outlier channels.

Run `python scripts/quantization_error.py`. It needs no GPU.
"""

import math
from statistics import median

import torch
from transformers import AutoTokenizer, GPT2Model, T5EncoderModel
from transformers.pytorch_utils import Conv1D

from surestep.ops import FP8, INT8
from surestep.ops.quantizing import quantize

MODELS = {"google-t5/t5-small": T5EncoderModel, "openai-community/gpt2": GPT2Model}
PROMPTS = [
    "A lighthouse on a rocky coast at dusk, with gulls circling and a fishing boat on its way home.",
    'A shop window on a rainy street, with a neon sign that reads "OPEN 24/7", shot on 35 mm film.',
    "portrait of an old woman, oil on canvas, soft light, highly detailed, warm colours",
    "The camera follows a red fox through deep snow, then rises above the forest to show the mountains.",
]


def unrotated(x: torch.Tensor) -> torch.Tensor:
    step = x.abs().amax(-1, keepdim=True).clamp(min=1e-30) / INT8.largest
    return (x / step).round() * step


ROUNDINGS = {
    "FP8": lambda x: quantize(x, None, FP8).dequantize(),
    "INT8": lambda x: quantize(x, None, INT8).dequantize(),
    "INT8 without rotation": unrotated,
}


def inputs_by_layer(name: str) -> dict[torch.nn.Module, list[torch.Tensor]]:
    model, tokenizer = MODELS[name].from_pretrained(name), AutoTokenizer.from_pretrained(name)
    inputs = {layer: [] for layer in model.modules() if isinstance(layer, torch.nn.Linear | Conv1D)}
    for layer in inputs:
        layer.register_forward_pre_hook(lambda layer, args: inputs[layer].append(args[0][0]))
    for prompt in PROMPTS:
        model(**tokenizer(prompt, return_tensors="pt"))
    return inputs


@torch.no_grad()
def main() -> None:
    for name in MODELS:
        inputs = inputs_by_layer(name)
        for label, rounded in ROUNDINGS.items():
            ratios = []
            for layer, pieces in inputs.items():
                x, weight = torch.cat(pieces), layer.weight.T if isinstance(layer, Conv1D) else layer.weight
                exact = x @ weight.T
                error = rounded(x) @ rounded(weight.contiguous()).T - exact
                ratios.append(20 * math.log10(exact.norm() / error.norm()))
            print(f"{name}, {label}: median {median(ratios):.1f} dB, worst {min(ratios):.1f} dB")


if __name__ == "__main__":
    main()
