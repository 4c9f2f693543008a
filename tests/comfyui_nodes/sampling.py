"""Tiny UNets in the host's patcher, and a few steps of its sampler."""

import torch
from comfyui_nodes.double.comfy import unets
from comfyui_nodes.hosts import CHECKOUT, CPU
from seeding import noise

FRAMES, STEPS = 3, 4


def load_model(family, device=CPU, dtype=torch.float32):
    import comfy.model_patcher

    unet = unets.UNet(family)
    if CHECKOUT:
        model = _real_model(family, dtype)
        model.diffusion_model.load_state_dict(unet.state_dict())
    else:
        model = torch.nn.ModuleDict({"diffusion_model": unet.to(dtype)})
    model.family = family
    return comfy.model_patcher.ModelPatcher(model, device, CPU)


def sample(patcher, height=6, width=10):
    """With guidance. SVD's batch is the frames of one clip."""
    family = patcher.model.family
    latents = noise(FRAMES if family == "svd" else 1, 4, height, width)
    prompts = noise(2, 1, 1 if family == "svd" else 5, unets.CONTEXT)
    if not CHECKOUT:
        return _sample_on_the_double(patcher, latents, prompts)
    import comfy.sample

    conditions = ([[prompt, {}]] for prompt in prompts)
    start = torch.zeros_like(latents)
    return comfy.sample.sample(
        patcher, latents, STEPS, 2.0, "euler", "normal", *conditions, start, disable_pbar=True
    )


def _sample_on_the_double(patcher, latents, prompts):
    import comfy.model_management

    comfy.model_management.load_models_gpu([patcher])
    family, unet, count = patcher.model.family, patcher.model.diffusion_model, 2 * len(latents)
    like = unet.out[2].weight
    options = patcher.model_options["transformer_options"] | {"wrappers": patcher.wrappers, "uuids": [1]}
    named = {"transformer_options": options} | ({"num_video_frames": FRAMES} if family == "svd" else {})
    named["y"] = None if family == "sd15" else noise(1, unets.LABELS).repeat(count, 1).to(like)
    context, latents = prompts[:, 0].repeat_interleave(len(latents), 0).to(like), latents.to(like.device)
    try:
        for step in range(STEPS):
            x = latents.repeat(2, 1 + (family == "svd"), 1, 1).to(like)
            times = torch.full((count,), 900.0 - 200 * step, device=like.device)
            wanted, unwanted = unet(x, times, context, **named).float().chunk(2)
            latents = latents - (2 * wanted - unwanted) / 2
    finally:
        patcher.cleanup()
    return latents.cpu()


def _real_model(family, dtype):
    import comfy.model_base
    import comfy.supported_models

    outer, inner = {"sdxl": (0, 2)}.get(family, (1, 1))
    settings = {
        "image_size": 32,
        "in_channels": 8 if family == "svd" else 4,
        "out_channels": 4,
        "model_channels": unets.WIDTHS[0],
        "channel_mult": [1, 2],
        "num_res_blocks": 1,
        "transformer_depth": [outer, inner],
        "transformer_depth_middle": inner,
        "transformer_depth_output": [outer, outer, inner, inner],
        "use_spatial_transformer": True,
        "use_linear_in_transformer": family != "sd15",
        "context_dim": unets.CONTEXT,
        "legacy": False,
        "dtype": dtype,
    }
    if family != "sd15":
        settings |= {"num_classes": "sequential", "adm_in_channels": unets.LABELS}
    if family == "svd":
        switches = "use_temporal_attention use_temporal_resblock extra_ff_mix_layer use_spatial_context"
        settings |= dict.fromkeys(switches.split(), True)
        settings |= {"merge_strategy": "learned_with_images", "video_kernel_size": [3, 1, 1]}
    config = comfy.supported_models.SD15(settings)
    config.unet_config["num_heads"] = unets.HEADS
    model = (comfy.model_base.SVD_img2vid if family == "svd" else comfy.model_base.BaseModel)(config)
    if family != "sd15":
        model.encode_adm = lambda **_: noise(1, unets.LABELS)
    return model
