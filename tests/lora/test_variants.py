"""DoRA, LoKr and LoHa on linear and convolutional layers, against PEFT's own layers."""

import copy
from functools import cache

import diffusers
import peft
import pytest
import safetensors.torch
import tiny_pipelines
import torch
from tiny_loras import has_weights, noise, pipeline_of, weights_of

from surestep import lora
from surestep.utils.metrics import distance

pytestmark = pytest.mark.filterwarnings("error:surestep")

# diffusers' names, and those that Kohya's trainer takes from Stability's code.
LAYERS = {
    "mid_block.attentions.0.transformer_blocks.0.ff.net.2": "middle_block_1_transformer_blocks_0_ff_net_2",
    "down_blocks.0.resnets.0.conv1": "input_blocks_1_0_in_layers_2",
    "up_blocks.1.resnets.0.conv_shortcut": "output_blocks_2_0_skip_connection",
}
KOHYA = {"lora_A": "lora_down", "lora_B": "lora_up", "lora_magnitude_vector": "dora_scale"}
VARIANTS = {
    "LoRA": (peft.LoraConfig, {"r": 2, "lora_alpha": 3}),
    "DoRA": (peft.LoraConfig, {"r": 2, "lora_alpha": 3, "use_dora": True}),
    "LoKr": (peft.LoKrConfig, {"r": 2, "alpha": 3}),
    "LoKr, both decomposed": (peft.LoKrConfig, {"r": 1, "alpha": 3, "decompose_both": True}),
    "LoKr, Tucker": (peft.LoKrConfig, {"r": 2, "alpha": 3, "use_effective_conv2d": True}),
    "LoKr, full": (peft.LoKrConfig, {"r": 16, "alpha": 16}),
    "LoHa": (peft.LoHaConfig, {"r": 2, "alpha": 3}),
    "LoHa, Tucker": (peft.LoHaConfig, {"r": 2, "alpha": 3, "use_effective_conv2d": True}),
}


@cache
def base_unet():
    return tiny_pipelines.sd().unet


def fresh():
    unet = copy.deepcopy(base_unet())
    return pipeline_of(diffusers.StableDiffusionPipeline, unet=unet, requires_safety_checker=False)


def step(unet):
    return unet(noise(1, 4, 4, 4), 500, noise(1, 3, 32))[0]


def trained(**variants):
    """A UNet with PEFT's layers, and random values in each of these adapters."""
    model = None
    for name, variant in variants.items():
        config = VARIANTS[variant][0](target_modules=list(LAYERS), **VARIANTS[variant][1])
        if model is None:
            model = peft.get_peft_model(copy.deepcopy(base_unet()), config, name)
        else:
            model.add_adapter(name, config)
    for seed, (key, tensor) in enumerate(model.named_parameters()):
        if variants.keys() & key.split("."):
            values = 0.3 * noise(*tensor.shape, seed=seed)
            tensor.copy_(tensor * (1 + values) if "magnitude" in key else values)
    return model.eval()


def set_scales(model, scales):
    diffusers.utils.set_weights_and_activate_adapters(model, list(scales), list(scales.values()))


def in_kohyas_layout(model, name):
    tensors = {}
    for key, tensor in peft.get_peft_model_state_dict(model, adapter_name=name).items():
        layer, _, role = key.removeprefix("base_model.model.").removesuffix(".weight").rpartition(".")
        stem = f"lora_unet_{LAYERS[layer]}"
        if role == "lora_magnitude_vector":
            tensor = tensor.reshape(-1, *[1] * max(tensor.dim() - 1, 1))
        ending = ".weight" if role in ("lora_A", "lora_B") else ""
        tensors |= {f"{stem}.{KOHYA.get(role, role)}{ending}": tensor, f"{stem}.alpha": torch.tensor(3.0)}
    return tensors


@pytest.mark.parametrize("variant", list(VARIANTS)[1:])
def test_each_variant_gives_pefts_output_from_each_layout(variant, tmp_path):
    model, ours = trained(default=variant), fresh()
    base, bare = weights_of(ours), step(ours.unet)
    model.save_pretrained(tmp_path / "peft")
    saved = peft.get_peft_model_state_dict(model)
    layers = {key.removeprefix("base_model.model."): tensor for key, tensor in saved.items()}
    settings = model.peft_config["default"].to_dict()
    ours.save_lora_weights(tmp_path / "diffusers", layers, unet_lora_adapter_metadata=settings)
    safetensors.torch.save_file(in_kohyas_layout(model, "default"), tmp_path / "kohya.safetensors")
    names = [lora.load(ours, path, scale=None) for path in tmp_path.iterdir()]
    assert len(names) == 3
    for scale in (1.0, -0.6):
        set_scales(model, {"default": scale})
        expected = step(model)
        assert distance(expected, bare) > 1e-3
        for name in names:
            lora.activate(ours, {name: scale})
            assert distance(step(ours.unet), expected) < 1e-5
    lora.activate(ours, [])
    assert has_weights(ours, base)


@pytest.mark.parametrize("variants", [("DoRA", "LoRA", "DoRA"), ("LoKr", "LoKr, Tucker", "LoKr")])
def test_adapters_stack_as_in_peft(variants, device):
    model, ours = trained(**dict(zip("abc", variants, strict=True))), fresh().to(device)
    ours.unet.to(memory_format=torch.channels_last)
    base, places = weights_of(ours), [weight.data_ptr() for weight in ours.unet.parameters()]
    for name in "abc":
        lora.load(ours, in_kohyas_layout(model, name), name, keep_on="cpu" if name == "b" else "device")
    previous = step(base_unet())
    for scales in ({"a": 1.0, "b": 1.0, "c": 1.0}, {"a": 0.4, "c": 1.5}, {"a": 0.0, "b": -0.5}):
        lora.activate(ours, scales)
        set_scales(model, scales)
        expected = step(model)
        assert distance(step(copy.deepcopy(ours.unet).cpu()), expected) < 1e-5
        assert distance(expected, previous) > 1e-3
        previous = expected
    lora.delete(ours)
    assert has_weights(ours, base) and places == [weight.data_ptr() for weight in ours.unet.parameters()]


def test_the_forms_that_only_lycoris_has():
    """A LoCon with a Tucker core and a magnitude for each input, and a norm's differences."""
    ours, stem = fresh(), "lycoris_down_blocks_0_resnets_0"
    block, plain = ours.unet.down_blocks[0].resnets[0], base_unet().down_blocks[0].resnets[0]
    down, mid, up = noise(2, 32, 1, 1), noise(2, 2, 3, 3), 0.1 * noise(32, 2, 1, 1, seed=1)
    magnitude = 1 + noise(1, 32, 1, 1).abs()
    tensors = {
        "lora_down.weight": down,
        "lora_mid.weight": mid,
        "lora_up.weight": up,
        "dora_scale": magnitude,
    }
    tensors = {f"{stem}_conv1.{key}": tensor for key, tensor in tensors.items()}
    lora.load(ours, tensors | {f"{stem}_norm1.w_norm": noise(32), f"{stem}_norm1.b_norm": noise(32, seed=1)})
    # A convolution's weight is its response to each single input.
    response = torch.eye(32 * 9).view(-1, 32, 3, 3)
    for factor in (down, mid, up):
        response = torch.nn.functional.conv2d(response, factor)
    direction = plain.conv1.weight + response.flatten(1).T.reshape(32, 32, 3, 3)
    expected = magnitude * direction / direction.square().sum((0, 2, 3), keepdim=True).sqrt()
    assert distance(block.conv1.weight, expected) < 1e-5
    assert block.norm1.weight.equal(plain.norm1.weight + noise(32))
    assert block.norm1.bias.equal(plain.norm1.bias + noise(32, seed=1))
    assert distance(step(ours.unet), step(base_unet())) > 1e-2
