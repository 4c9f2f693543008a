"""Each family's files change the weights that diffusers' `load_lora_weights` changes."""

import copy
from functools import cache

import diffusers
import pytest
import safetensors.torch
import tiny_pipelines
import torch
from tiny_case import ltx2_class
from tiny_loras import factors_for, has_weights, kohya_factors_for, noise, pipeline_of, weights_of

import surestep
from surestep import lora
from surestep.utils.metrics import distance

pytestmark = pytest.mark.filterwarnings("error:surestep")

HEADS = {"num_attention_heads": 2, "attention_head_dim": 16, "num_layers": 1}
TEXT, TIME = noise(1, 3, 32), torch.tensor([0.5])


def wan(image_dim=None):
    settings = HEADS | {"text_dim": 32, "ffn_dim": 48, "image_dim": image_dim, "added_kv_proj_dim": image_dim}
    first, second = (diffusers.WanTransformer3DModel(**settings) for _ in range(2))
    inputs = noise(1, 16, 1, 4, 4), TIME, TEXT, image_dim and noise(1, 2, 32)
    if image_dim:  # It takes the last 512 tokens for the text.
        inputs = *inputs[:2], noise(1, 512, 32), inputs[3]
    pipe = pipeline_of(diffusers.WanPipeline, transformer=first, transformer_2=second)
    return pipe, lambda pipe: torch.cat([pipe.transformer(*inputs)[0], pipe.transformer_2(*inputs)[0]])


def wan_i2v():
    return wan(image_dim=32)


def flux():
    def step(pipe):
        pooled = pipe.text_encoder(torch.tensor([[0, 5, 1]])).pooler_output
        return pipe.transformer(noise(1, 4, 16), TEXT, pooled, TIME, noise(4, 3), noise(3, 3), TIME)[0]

    return tiny_pipelines.flux(), step


def sd3():
    def step(pipe):
        encoders = pipe.text_encoder, pipe.text_encoder_2
        pooled = torch.cat([encoder(torch.tensor([[0, 5, 1]]))[0] for encoder in encoders], 1)
        return pipe.transformer(noise(1, 4, 4, 4), noise(1, 3, 64), pooled, TIME)[0]

    return tiny_pipelines.sd3(), step


def sdxl():
    added = {"text_embeds": noise(1, 32), "time_ids": noise(1, 6)}
    inputs = noise(1, 4, 8, 8), 500, noise(1, 3, 64)
    return tiny_pipelines.sdxl(), lambda pipe: pipe.unet(*inputs, added_cond_kwargs=added)[0]


def cogvideox():
    return tiny_pipelines.cogvideox(), lambda pipe: pipe.transformer(noise(1, 1, 16, 4, 4), TEXT, TIME)[0]


def qwen():
    model = diffusers.QwenImageTransformer2DModel(**HEADS, joint_attention_dim=32, axes_dims_rope=(4, 6, 6))
    pipe = pipeline_of(diffusers.QwenImagePipeline, transformer=model)
    return pipe, lambda pipe: pipe.transformer(noise(1, 4, 64), TEXT, None, TIME, [[(1, 2, 2)]])[0]


def z_image():
    sizes = {"dim": 48, "n_layers": 1, "n_refiner_layers": 1, "n_heads": 3, "n_kv_heads": 3}
    model = diffusers.ZImageTransformer2DModel(**sizes, cap_feat_dim=32, axes_dims=[4, 6, 6])
    model.x_pad_token.data, model.cap_pad_token.data = noise(1, 48), noise(1, 48)
    pipe = pipeline_of(diffusers.ZImagePipeline, transformer=model)
    return pipe, lambda pipe: pipe.transformer([noise(16, 1, 4, 4)], TIME, [TEXT[0]])[0][0]


def flux2():
    model = diffusers.Flux2Transformer2DModel(
        **HEADS, in_channels=16, num_single_layers=1, joint_attention_dim=32, axes_dims_rope=(4, 4, 4, 4)
    )
    inputs = noise(1, 4, 16), TEXT, TIME, noise(4, 4), noise(3, 4), TIME
    return pipeline_of(diffusers.Flux2Pipeline, transformer=model), lambda pipe: pipe.transformer(*inputs)[0]


def hunyuan():
    sizes = {
        "num_single_layers": 1,
        "num_refiner_layers": 1,
        "text_embed_dim": 32,
        "rope_axes_dim": (4, 6, 6),
    }
    model = diffusers.HunyuanVideoTransformer3DModel(**HEADS, **sizes, pooled_projection_dim=32)
    inputs = noise(1, 16, 1, 4, 4), TIME, TEXT, torch.ones(1, 3), noise(1, 32), TIME
    pipe = pipeline_of(diffusers.HunyuanVideoPipeline, transformer=model)
    return pipe, lambda pipe: pipe.transformer(*inputs)[0]


def ltx2():
    sizes = {"num_attention_heads": 2, "attention_head_dim": 16, "cross_attention_dim": 32, "in_channels": 8}
    sizes |= {f"audio_{name}": size for name, size in sizes.items()}
    model = diffusers.LTX2VideoTransformer3DModel(**sizes, num_layers=1, caption_channels=32)
    each = HEADS | {"num_learnable_registers": None}
    sizes = {
        f"{modality}_connector_{name}": size for modality in ("video", "audio") for name, size in each.items()
    }
    connectors = ltx2_class("LTX2TextConnectors")(caption_channels=32, text_proj_in_factor=2, **sizes)

    def step(pipe):
        video, audio, _ = pipe.connectors(noise(1, 3, 64), torch.ones(1, 3, dtype=torch.long))
        sizes = {"num_frames": 1, "height": 2, "width": 2, "audio_num_frames": 2}
        return pipe.transformer(noise(1, 4, 8), noise(1, 2, 8), video, audio, TIME, **sizes)[0]

    return pipeline_of(diffusers.LTX2Pipeline, transformer=model, connectors=connectors), step


@cache
def built(family):
    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(0)
        pipe, step = family()
    for part in pipe.components.values():
        if isinstance(part, torch.nn.Module):
            part.eval()
    return pipe, step


def fresh(family):
    pipe, step = built(family)
    return copy.deepcopy(pipe), step


def under(prefix, shapes, dot="."):
    return {prefix + name.replace(".", dot): shape for name, shape in shapes.items()}


def vectors(ending, shapes):
    return {f"{name}.{ending}": 0.3 * noise(rows, seed=rows) for name, (rows, _) in shapes.items()}


def kronecker(shapes):
    tensors = {}
    for name, (rows, columns) in shapes.items():
        tensors |= {f"{name}.lokr_w1": noise(4, 4), f"{name}.alpha": torch.tensor(0.5)}
        tensors |= {f"{name}.lokr_w2_a": noise(rows // 4, 2), f"{name}.lokr_w2_b": noise(2, columns // 4)}
    return tensors


SQUARE = 32, 32
WAN = {f"blocks.0.{attention}_attn.{letter}": SQUARE for attention in ("self", "cross") for letter in "qkvo"}
WAN |= {"blocks.0.ffn.0": (48, 32), "blocks.0.ffn.2": (32, 48)}
COMFY_WAN = under("diffusion_model.", WAN)
WAN_ENDS = under("diffusion_model.", {"text_embedding.0": SQUARE, "time_projection.1": (192, 32)})
WAN_IMAGE = under("diffusion_model.blocks.0.cross_attn.", {"k_img": SQUARE, "v_img": SQUARE})
LIGHTX2V = (
    kohya_factors_for(COMFY_WAN | WAN_ENDS)
    | vectors("diff_b", COMFY_WAN | WAN_ENDS | {"diffusion_model.head.head": (64, 32)})
    | {"diffusion_model.head.head.diff": 0.1 * noise(64, 32)}
)
LIGHTX2V = {key: LIGHTX2V[key] for key in LIGHTX2V if key not in {f"{name}.alpha" for name in WAN_ENDS}}
BFL = {"double_blocks.0.img_attn.qkv": (96, 32), "double_blocks.0.txt_attn.qkv": (96, 32)}
BFL |= {"double_blocks.0.img_attn.proj": SQUARE}
ATTENTION = {"transformer_blocks.0.attn.to_v": SQUARE, "transformer_blocks.0.attn.to_out.0": SQUARE}
PLAIN = under("transformer.", ATTENTION)
CLIP = {"text_model.encoder.layers.0.self_attn.out_proj": SQUARE}
NORMS = {
    f"transformer.transformer_blocks.0.attn.norm_{end}.weight": 3 * noise(16) for end in ("q", "added_k")
}
XLABS = {"double_blocks.0.processor.qkv_lora1": (96, 32), "double_blocks.0.processor.proj_lora2": SQUARE}
XLABS |= {"single_blocks.0.processor.proj_lora": SQUARE}
Z_IMAGE = {"layers.0.attention.to_v": (48, 48), "layers.0.feed_forward.w1": (128, 48)}
SGM = {"input_blocks_3_1_transformer_blocks_0_attn1_to_v": (64, 64), "middle_block_1_proj_out": (64, 64)}
FILES = {
    "SDXL, Kohya with Stability's names": (sdxl, kohya_factors_for(under("lora_unet_", SGM))),
    "SD3 with a text encoder": (sd3, factors_for(PLAIN | under("text_encoder_2.", CLIP))),
    "FLUX, Kohya": (flux, kohya_factors_for(under("lora_unet_", BFL, "_") | under("lora_te1_", CLIP, "_"))),
    "FLUX, ComfyUI": (flux, kohya_factors_for(under("diffusion_model.", BFL))),
    "FLUX, OneTrainer": (flux, kohya_factors_for(under("lora_transformer_", ATTENTION, "_"))),
    "FLUX, XLabs": (flux, factors_for(XLABS, "down", "up")),
    "FLUX with biases and alphas": (flux, factors_for(PLAIN, alpha=5.0) | vectors("lora_B.bias", PLAIN)),
    "FLUX with norms": (flux, factors_for(PLAIN) | NORMS),
    "FLUX with fewer inputs": (flux, factors_for({"transformer.x_embedder": (32, 8)})),
    "Wan, lightx2v": (wan, LIGHTX2V),
    "Wan, Musubi": (wan, kohya_factors_for(under("lora_unet_", WAN, "_"))),
    "Wan I2V": (wan_i2v, factors_for(COMFY_WAN | WAN_IMAGE)),
    "Wan I2V with a T2V LoRA": (wan_i2v, LIGHTX2V),
    "CogVideoX": (cogvideox, factors_for({"transformer.transformer_blocks.0.attn1.to_v": SQUARE})),
    "Qwen-Image, Kohya": (qwen, kohya_factors_for(under("lora_unet_", ATTENTION, "_"))),
    "Qwen-Image, ComfyUI": (qwen, kohya_factors_for(under("diffusion_model.", ATTENTION))),
    "Qwen-Image, DiffSynth": (qwen, factors_for(ATTENTION, "lora_A.default", "lora_B.default")),
    "Z-Image, ai-toolkit": (z_image, factors_for(under("diffusion_model.", Z_IMAGE))),
    "Z-Image, Kohya": (z_image, kohya_factors_for({"lora_unet_layers_0_attention_qkv": (144, 48)})),
    "Z-Image, LoKr": (z_image, kronecker(under("diffusion_model.", Z_IMAGE))),
    "FLUX.2, ai-toolkit": (flux2, factors_for(under("diffusion_model.", BFL))),
    "FLUX.2, fal": (flux2, factors_for(under("base_model.model.", BFL))),
    "FLUX.2, Kohya": (flux2, kohya_factors_for(under("lora_unet_", BFL, "_"))),
    "FLUX.2, LoKr": (flux2, kronecker(under("diffusion_model.", BFL))),
    "FLUX.2, LoKr of LyCORIS": (flux2, kronecker(under("lycoris_", ATTENTION, "_"))),
    "HunyuanVideo": (hunyuan, factors_for({"transformer.double_blocks.0.img_attn_qkv": (96, 32)})),
    "LTX-2": (ltx2, factors_for({"diffusion_model.patchify_proj": (32, 8)})),
    "LTX-2's connectors": (ltx2, factors_for({"text_embedding_projection.aggregate_embed": (32, 64)})),
}


def assert_agrees(family, ours, tensors, scale=0.7, **options):
    """`ours` has the adapter merged, and diffusers gets `tensors`."""
    plain, step = fresh(family)
    bare, base = step(plain), weights_of(plain)
    plain.load_lora_weights(copy.deepcopy(tensors), adapter_name="a", **options)
    plain.set_adapters("a", scale)
    assert distance(step(ours), expected := step(plain)) < 1e-5 and distance(expected, bare) > 1e-3
    lora.delete(ours)
    assert has_weights(ours, base)


@pytest.mark.parametrize("case", FILES)
def test_a_file_gives_diffusers_output(case, tmp_path):
    family, tensors = FILES[case]
    safetensors.torch.save_file(tensors, tmp_path / "a.safetensors")
    lora.load(ours := fresh(family)[0], tmp_path, scale=0.7)
    assert_agrees(family, ours, tensors)


def test_a_lora_for_wans_second_expert_leaves_the_first_alone():
    ours, tensors = fresh(wan)[0], copy.deepcopy(LIGHTX2V)
    lora.load(ours, tensors, scale=0.7, load_into_transformer_2=True)
    assert all(map(torch.equal, ours.transformer.parameters(), built(wan)[0].transformer.parameters()))
    assert_agrees(wan, ours, LIGHTX2V, load_into_transformer_2=True)
    # diffusers' converter scales some factors in place.
    assert all(tensors[key].equal(tensor) for key, tensor in LIGHTX2V.items())


def test_biases_and_norms_reach_an_accelerated_model(device):
    tensors = factors_for(PLAIN) | vectors("lora_B.bias", PLAIN) | NORMS
    ours, plain = surestep.accelerate(fresh(flux)[0].to(device), strict=True), fresh(flux)[0].to(device)
    bare = tiny_pipelines.draw(ours)
    lora.load(ours, tensors)
    plain.load_lora_weights(dict(tensors))
    expected = tiny_pipelines.draw(plain)
    assert distance(tiny_pipelines.draw(ours), expected) < 1e-5 and distance(expected, bare) > 1e-3
    lora.activate(ours, [])
    assert torch.equal(tiny_pipelines.draw(ours), bare) and not surestep.report(ours).plain_calls


@pytest.mark.parametrize(
    ("case", "extra"),
    [
        ("Wan, lightx2v", {"diffusion_model.blocks.0.self_attn.norm_q.diff": noise(32)}),
        ("Wan, lightx2v", {"diffusion_model.patch_embedding.diff": noise(32, 16, 1, 2, 2)}),
        ("Wan, lightx2v", kohya_factors_for(WAN_IMAGE)),
        ("FLUX, Kohya", kohya_factors_for({"lora_te3_encoder_block_0_layer_0_SelfAttention_q": (16, 32)})),
        ("FLUX, Kohya", {"bundle_emb.cat": noise(1, 32)}),
        ("FLUX.2, Kohya", kohya_factors_for({"lora_unet_single_stream_modulation_lin": (96, 32)})),
    ],
)
def test_what_diffusers_leaves_out_is_named(case, extra):
    family, tensors = FILES[case]
    ours, name = fresh(family)[0], min(extra).removesuffix(".diff").removesuffix(".alpha")
    with pytest.warns(UserWarning, match=f"only in part.*{name}"):
        lora.load(ours, tensors | extra, scale=0.7)
    assert_agrees(family, ours, tensors | extra)


def test_what_diffusers_loses_from_a_kohya_file_for_flux_is_merged():
    """The last layer, whose halves diffusers' model has the other way round, its alpha, and `diff_b`."""
    name, ours = "lora_unet_final_layer_adaLN_modulation_1", fresh(flux)[0]
    tensors = kohya_factors_for({name: (64, 32)}, alpha=4.0) | vectors("diff_b", {name: (64, 32)})
    lora.load(ours, tensors, scale=0.7)
    same = {
        "lora_A.weight": tensors[f"{name}.lora_down.weight"],
        "lora_B.weight": 2 * tensors[f"{name}.lora_up.weight"].roll(32, 0),
        "lora_B.bias": tensors[f"{name}.diff_b"].roll(32, 0),
    }
    assert_agrees(flux, ours, {f"transformer.norm_out.linear.{key}": same[key] for key in same})


def test_a_lokr_for_fused_projections_is_split():
    ours, tensors = fresh(flux2)[0], kronecker({"transformer.transformer_blocks.0.attn.to_qkv": (96, 32)})
    tensors = {key: tensor for key, tensor in tensors.items() if not key.endswith(".alpha")}
    lora.load(ours, tensors, scale=0.7)
    assert_agrees(flux2, ours, tensors)


def test_a_dora_is_split_with_its_layer():
    ours, name = fresh(flux)[0], "lora_unet_double_blocks_0_img_attn_qkv"
    tensors, magnitude = kohya_factors_for({name: (96, 32)}, alpha=2.0), 1 + noise(96, 1).abs()
    lora.load(ours, tensors | {f"{name}.dora_scale": magnitude}, scale=0.7)
    same, ups = {}, tensors[f"{name}.lora_up.weight"].chunk(3)
    for letter, up, own in zip("qkv", ups, magnitude.flatten().chunk(3), strict=True):
        layer = f"transformer.transformer_blocks.0.attn.to_{letter}"
        same[f"{layer}.lora_A.weight"] = tensors[f"{name}.lora_down.weight"]
        same |= {f"{layer}.lora_B.weight": up, f"{layer}.lora_magnitude_vector": own}
    assert_agrees(flux, ours, same)


@pytest.mark.parametrize(
    ("family", "tensors", "saying"),
    [
        (flux, factors_for(PLAIN | {"transformer.x_embedder": (32, 32)}), "enlarge transformer.x_embedder"),
        (
            flux,
            FILES["FLUX, Kohya"][1] | {"lora_unet_double_blocks_0_img_attn_qkv.dora_scale": noise(1, 32)},
            "magnitude for each input",
        ),
        (wan, FILES["FLUX, Kohya"][1], "cannot convert its layout for a WanPipeline"),
    ],
)
def test_what_cannot_be_merged_is_refused(family, tensors, saying):
    ours = fresh(family)[0]
    with pytest.raises(surestep.SurestepError, match=saying):
        lora.load(ours, tensors)
    assert has_weights(ours, weights_of(built(family)[0])) and lora.loaded(ours) == []


def test_a_transformer_with_fused_projections_is_refused_until_it_is_unfused():
    ours = fresh(wan)[0]
    ours.transformer.fuse_qkv_projections()
    with pytest.raises(surestep.SurestepError, match="unfuse_qkv_projections"):
        lora.load(ours, LIGHTX2V)
    ours.transformer.unfuse_qkv_projections()
    lora.load(ours, LIGHTX2V, scale=0.7)
    assert_agrees(wan, ours, LIGHTX2V)
