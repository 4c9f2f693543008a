"""The ComfyUI that the tests run on: the checkout that `COMFYUI_PATH` names, or else our double."""

import copy
import json
import os
from functools import cache, partial
from pathlib import Path
from unittest.mock import patch

import torch
from comfyui_nodes.double.comfy import models

CHECKOUT = os.environ.get("COMFYUI_PATH")
DOUBLE = Path(__file__).parent / "double"
PACK = Path(__file__).resolve().parents[2] / "comfyui"
FAMILIES = {
    "sd": models.Sd,
    "flux1": models.Flux1,
    "flux2": models.Flux2,
    "svd": models.Svd,
    "wan-2.1": models.Wan21,
    "wan-2.2": models.Wan22,
    "ltx2": models.Ltx2,
    "ltx2-noisy": models.NoisyLtx2,
    "hunyuan-video15": models.HunyuanVideo15,
}
CPU = torch.device("cpu")


@cache
def tiny_model(family):
    return FAMILIES[family]()


def load_vae(family, device=CPU, dtype=torch.float32):
    import comfy.sd

    model = tiny_model(family)
    if not CHECKOUT:
        return comfy.sd.VAE(copy.deepcopy(model), device, dtype)
    weights = model.state_dict()
    with _narrow_image_vaes(), _narrow_wan22():
        vae = comfy.sd.VAE(dict(weights), device, dtype=dtype, metadata=_ltx2_metadata(family))
    assert not [name for name in vae.get_sd().keys() ^ weights.keys() if "statistics" not in name]
    return vae


def _narrow_image_vaes():
    """ComfyUI tells the family from the weights, but takes the widths for granted."""
    from comfy.ldm.models import autoencoder

    build = autoencoder.instantiate_from_config

    def build_narrow(config):
        if "ch" in config.get("params", ()):
            config["params"].update(ch=32, ch_mult=[1, 1, 2, 2])
        elif "params" in config:
            config["params"].update(block_out_channels=[8, 16, 32, 64, 64], num_res_blocks=1)
        return build(config)

    return patch.object(autoencoder, "instantiate_from_config", build_narrow)


def _narrow_wan22():
    from comfy.ldm.wan import vae2_2

    build = partial(vae2_2.WanVAE, dec_dim=16)
    return patch.object(vae2_2, "WanVAE", lambda **settings: build(**settings | {"dim": 8}))


def _ltx2_metadata(family):
    """LTX's files describe their own architecture."""
    down = [["res_x", 1]]
    for way, layers in (("space", 2), ("time", 1), ("all", 1), ("all", 1)):
        down += [f"compress_{way}_res", {"multiplier": 1}], ["res_x", layers]
    up = [["res_x", 2]]
    for factor in (1, 1, 2):
        up += ["compress_all", {"residual": True, "multiplier": factor}], ["res_x", 1]
    config = {"dims": 3, "latent_channels": 128, "patch_size": 4, "norm_layer": "pixel_norm"}
    config |= {"latent_log_var": "uniform", "timestep_conditioning": family == "ltx2-noisy"}
    return {"config": json.dumps({"vae": config | {"encoder_blocks": down, "decoder_blocks": up}})}
