"""Tiny pipelines with the real block types and seeded random weights, built without a download.

Every call returns a new pipeline with the same weights. Their VAEs scale by 2, or by 8 if causal.
"""

from __future__ import annotations  # The old stacks lack some of the classes.

import json
import string
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import diffusers
import tokenizers
import torch
import transformers
from PIL import Image

TEXT_WIDTH = 32
WIDTHS = (32, 64)
BETAS = {"beta_start": 0.00085, "beta_end": 0.012, "beta_schedule": "scaled_linear", "steps_offset": 1}
T5 = {"vocab_size": 32, "d_model": TEXT_WIDTH, "d_kv": 8, "d_ff": 32, "num_layers": 1, "num_heads": 2}
VOCABULARY = [
    "<|startoftext|>",
    "<|endoftext|>",
    *(letter + ending for letter in string.ascii_lowercase for ending in ("", "</w>")),
]


def ddpm() -> diffusers.DDPMPipeline:
    with _seeded():
        unet = diffusers.UNet2DModel(
            sample_size=32,
            block_out_channels=WIDTHS,
            layers_per_block=1,
            down_block_types=("DownBlock2D", "AttnDownBlock2D"),
            up_block_types=("AttnUpBlock2D", "UpBlock2D"),
        )
    return _ready(diffusers.DDPMPipeline(unet=unet, scheduler=diffusers.DDPMScheduler()))


def sd() -> diffusers.StableDiffusionPipeline:
    with _seeded():
        pipe = diffusers.StableDiffusionPipeline(
            unet=_text_unet(cross_attention_dim=TEXT_WIDTH, attention_head_dim=2),
            vae=_image_vae(),
            text_encoder=transformers.CLIPTextModel(_text_config()),
            tokenizer=_tokenizer(),
            scheduler=diffusers.DDIMScheduler(**BETAS, clip_sample=False, set_alpha_to_one=False),
            safety_checker=None,
            feature_extractor=None,
            requires_safety_checker=False,
        )
    return _ready(pipe)


def sdxl() -> diffusers.StableDiffusionXLPipeline:
    with _seeded():
        pipe = diffusers.StableDiffusionXLPipeline(
            unet=_text_unet(
                cross_attention_dim=2 * TEXT_WIDTH,
                attention_head_dim=(2, 4),
                use_linear_projection=True,
                transformer_layers_per_block=(1, 2),
                addition_embed_type="text_time",
                addition_time_embed_dim=8,
                projection_class_embeddings_input_dim=6 * 8 + TEXT_WIDTH,  # six time ids and the pooled text
            ),
            vae=_image_vae(),
            text_encoder=transformers.CLIPTextModel(_text_config()),
            text_encoder_2=transformers.CLIPTextModelWithProjection(_text_config()),
            tokenizer=_tokenizer(),
            tokenizer_2=_tokenizer(),
            scheduler=diffusers.EulerDiscreteScheduler(**BETAS, timestep_spacing="leading"),
            add_watermarker=False,
        )
    return _ready(pipe)


def svd() -> diffusers.StableVideoDiffusionPipeline:
    """Makes 3 frames. Pass `height` and `width`: the pipeline's default is 576×1024 for any model."""
    with _seeded():
        unet = diffusers.UNetSpatioTemporalConditionModel(
            sample_size=16,
            num_frames=3,
            block_out_channels=WIDTHS,
            layers_per_block=1,
            down_block_types=("CrossAttnDownBlockSpatioTemporal", "DownBlockSpatioTemporal"),
            up_block_types=("UpBlockSpatioTemporal", "CrossAttnUpBlockSpatioTemporal"),
            cross_attention_dim=32,
            num_attention_heads=(2, 4),
            addition_time_embed_dim=8,
            projection_class_embeddings_input_dim=3 * 8,
        )
        vae = diffusers.AutoencoderKLTemporalDecoder(
            block_out_channels=WIDTHS, down_block_types=("DownEncoderBlock2D",) * 2, layers_per_block=2
        )
        vision = transformers.CLIPVisionConfig(
            hidden_size=32,
            projection_dim=32,
            intermediate_size=32,
            num_hidden_layers=1,
            num_attention_heads=2,
            image_size=224,  # the pipeline always resizes to this
            patch_size=56,
        )
        image_encoder = transformers.CLIPVisionModelWithProjection(vision)
    scheduler = diffusers.EulerDiscreteScheduler(
        **BETAS,
        prediction_type="v_prediction",
        use_karras_sigmas=True,
        sigma_min=0.002,
        sigma_max=700.0,
        timestep_spacing="leading",
        timestep_type="continuous",
    )
    return _ready(
        diffusers.StableVideoDiffusionPipeline(
            unet=unet,
            vae=vae,
            image_encoder=image_encoder,
            scheduler=scheduler,
            feature_extractor=transformers.CLIPImageProcessor(),
        )
    )


def flux() -> diffusers.FluxPipeline:
    with _seeded():
        transformer = diffusers.FluxTransformer2DModel(
            in_channels=16,
            num_layers=1,
            num_single_layers=1,
            attention_head_dim=16,
            num_attention_heads=2,
            joint_attention_dim=TEXT_WIDTH,
            pooled_projection_dim=TEXT_WIDTH,
            axes_dims_rope=(4, 6, 6),
            guidance_embeds=True,
        )
        pipe = diffusers.FluxPipeline(
            transformer=transformer,
            vae=_image_vae(shift_factor=0.1),
            text_encoder=transformers.CLIPTextModel(_text_config()),
            text_encoder_2=transformers.T5EncoderModel(transformers.T5Config(**T5)),
            tokenizer=_tokenizer(),
            tokenizer_2=_t5_tokenizer(),
            scheduler=diffusers.FlowMatchEulerDiscreteScheduler(),
        )
    return _ready(pipe)


def sd3() -> diffusers.StableDiffusion3Pipeline:
    with _seeded():
        transformer = diffusers.SD3Transformer2DModel(
            sample_size=16,
            in_channels=4,
            out_channels=4,
            num_layers=2,
            attention_head_dim=16,
            num_attention_heads=2,
            joint_attention_dim=2 * TEXT_WIDTH,
            caption_projection_dim=32,
            pooled_projection_dim=2 * TEXT_WIDTH,
        )
        pipe = diffusers.StableDiffusion3Pipeline(
            transformer=transformer,
            vae=_image_vae(shift_factor=0.1),
            text_encoder=transformers.CLIPTextModelWithProjection(_text_config()),
            text_encoder_2=transformers.CLIPTextModelWithProjection(_text_config()),
            text_encoder_3=transformers.T5EncoderModel(
                transformers.T5Config(**T5 | {"d_model": 2 * TEXT_WIDTH})
            ),
            tokenizer=_tokenizer(),
            tokenizer_2=_tokenizer(),
            tokenizer_3=_t5_tokenizer(),
            scheduler=diffusers.FlowMatchEulerDiscreteScheduler(),
        )
    return _ready(pipe)


def wan() -> diffusers.WanPipeline:
    """As 2.2, with one transformer for high noise and one for low."""
    settings = {"num_attention_heads": 2, "attention_head_dim": 12, "num_layers": 2}
    with _seeded():
        first, second = (
            diffusers.WanTransformer3DModel(**settings, text_dim=TEXT_WIDTH, ffn_dim=32) for _ in range(2)
        )
        pipe = diffusers.WanPipeline(
            transformer=first,
            transformer_2=second,
            boundary_ratio=0.875,
            vae=diffusers.AutoencoderKLWan(base_dim=4, dim_mult=[1, 2, 2, 2], num_res_blocks=1),
            text_encoder=transformers.UMT5EncoderModel(transformers.UMT5Config(**T5)),
            tokenizer=_t5_tokenizer(),
            scheduler=diffusers.FlowMatchEulerDiscreteScheduler(),
        )
    return _ready(pipe)


def cogvideox() -> diffusers.CogVideoXPipeline:
    with _seeded():
        transformer = diffusers.CogVideoXTransformer3DModel(
            num_attention_heads=2,
            attention_head_dim=16,
            time_embed_dim=8,
            text_embed_dim=TEXT_WIDTH,
            num_layers=1,
            sample_width=4,
            sample_height=4,
            sample_frames=9,
            use_rotary_positional_embeddings=True,
        )
        pipe = diffusers.CogVideoXPipeline(
            transformer=transformer,
            vae=diffusers.AutoencoderKLCogVideoX(
                block_out_channels=(8,) * 4, layers_per_block=1, norm_num_groups=2
            ),
            text_encoder=transformers.T5EncoderModel(transformers.T5Config(**T5)),
            tokenizer=_t5_tokenizer(),
            scheduler=diffusers.CogVideoXDDIMScheduler(),
        )
    return _ready(pipe)


def draw(pipe: diffusers.DiffusionPipeline, side: int = 16) -> torch.Tensor:
    """From a prompt, or for a video from an image, in two steps."""
    settings = {"height": side, "width": side, "num_inference_steps": 2, "output_type": "pt"}
    is_video = isinstance(pipe, diffusers.StableVideoDiffusionPipeline)
    subject = Image.radial_gradient("L").convert("RGB") if is_video else "a cat"
    return pipe(subject, generator=torch.Generator().manual_seed(0), **settings)[0]


@contextmanager
def _seeded() -> Iterator[None]:
    with torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(0)
        yield


def _ready(pipe: diffusers.DiffusionPipeline) -> diffusers.DiffusionPipeline:
    """As `from_pretrained` leaves it, without the progress bar."""
    for part in pipe.components.values():
        if isinstance(part, torch.nn.Module):
            part.eval()
    pipe.set_progress_bar_config(disable=True)
    return pipe


def _text_unet(**settings: object) -> diffusers.UNet2DConditionModel:
    return diffusers.UNet2DConditionModel(
        sample_size=16,
        block_out_channels=WIDTHS,
        layers_per_block=1,
        down_block_types=("DownBlock2D", "CrossAttnDownBlock2D"),
        up_block_types=("CrossAttnUpBlock2D", "UpBlock2D"),
        **settings,
    )


def _image_vae(**settings: object) -> diffusers.AutoencoderKL:
    return diffusers.AutoencoderKL(
        block_out_channels=WIDTHS,
        down_block_types=("DownEncoderBlock2D",) * 2,
        up_block_types=("UpDecoderBlock2D",) * 2,
        **settings,
    )


def _t5_tokenizer() -> object:
    """One token a letter."""
    pieces = ["<pad>", "</s>", "<unk>", "▁", *string.ascii_lowercase]
    vocab = [(piece, 0.0) for piece in pieces]
    if not transformers.__version__.startswith("4."):
        return transformers.T5Tokenizer(vocab=vocab, extra_ids=0)
    inner = tokenizers.Tokenizer(tokenizers.models.Unigram(vocab, unk_id=2))
    inner.pre_tokenizer = tokenizers.pre_tokenizers.Metaspace()
    inner.post_processor = tokenizers.processors.TemplateProcessing("$A </s>", special_tokens=[("</s>", 1)])
    return transformers.T5TokenizerFast(tokenizer_object=inner, extra_ids=0)


def _text_config() -> transformers.CLIPTextConfig:
    return transformers.CLIPTextConfig(
        vocab_size=len(VOCABULARY),
        hidden_size=TEXT_WIDTH,
        projection_dim=TEXT_WIDTH,
        intermediate_size=32,
        num_hidden_layers=2,
        num_attention_heads=2,
        bos_token_id=0,
        eos_token_id=1,
        pad_token_id=1,
    )


def _tokenizer() -> transformers.CLIPTokenizer:
    """One token a letter. Read from files, since the constructor differs between transformers 4 and 5."""
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "vocab.json").write_text(json.dumps({token: i for i, token in enumerate(VOCABULARY)}))
        Path(folder, "merges.txt").write_text("#version: 0.2\n")
        return transformers.CLIPTokenizer.from_pretrained(folder, model_max_length=77)
