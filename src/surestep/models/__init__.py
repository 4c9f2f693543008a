"""One file for each model family, with its specs and rewrites. CONTRIBUTING.md says how to add one."""

from surestep.models.registry import find_spec, register, spec_for
from surestep.models.spec import ModelSpec

__all__ = ["ModelSpec", "find_spec", "register", "spec_for"]

# Each line ends with the oldest release of diffusers that the family runs on.
register("diffusers", "UNet2DModel", "surestep.models.unet.UNCONDITIONAL", "0.36")
register("diffusers", "UNet2DConditionModel", "surestep.models.unet.CONDITIONAL", "0.36")
register("diffusers", "ControlNetModel", "surestep.models.unet.CONTROLNET", "0.36")
register("diffusers", "ControlNetUnionModel", "surestep.models.controlnet_union.CONTROLNET", "0.36")
register("diffusers", "UNetMotionModel", "surestep.models.animatediff.UNET", "0.36")
register("diffusers", "UNetSpatioTemporalConditionModel", "surestep.models.svd.UNET", "0.36")

register("diffusers", "SD3Transformer2DModel", "surestep.models.sd3.TRANSFORMER", "0.36")
register("diffusers", "FluxTransformer2DModel", "surestep.models.flux.TRANSFORMER", "0.36")
register("diffusers", "ChromaTransformer2DModel", "surestep.models.chroma.TRANSFORMER", "0.36")
register("diffusers", "CogVideoXTransformer3DModel", "surestep.models.cogvideox.TRANSFORMER", "0.36")
register("diffusers", "WanTransformer3DModel", "surestep.models.wan.TRANSFORMER", "0.36")
register("diffusers", "SD3ControlNetModel", "surestep.models.sd3.CONTROLNET", "0.36")
register("diffusers", "FluxControlNetModel", "surestep.models.flux.CONTROLNET", "0.36")
register("diffusers", "Flux2Transformer2DModel", "surestep.models.flux2.TRANSFORMER", "0.36")
register("diffusers", "QwenImageTransformer2DModel", "surestep.models.qwen_image.TRANSFORMER", "0.36")
register("diffusers", "QwenImageControlNetModel", "surestep.models.qwen_image.CONTROLNET", "0.36")
register("diffusers", "ZImageTransformer2DModel", "surestep.models.z_image.TRANSFORMER", "0.36")
register("diffusers", "WanVACETransformer3DModel", "surestep.models.wan_vace.TRANSFORMER", "0.36")
register("diffusers", "WanAnimateTransformer3DModel", "surestep.models.wan_animate.TRANSFORMER", "0.37")
register(
    "diffusers", "HunyuanVideo15Transformer3DModel", "surestep.models.hunyuan_video15.TRANSFORMER", "0.36"
)
register("diffusers", "LTX2VideoTransformer3DModel", "surestep.models.ltx2.TRANSFORMER", "0.38")

register("diffusers.models.autoencoders.vae", "Encoder", "surestep.models.autoencoder_kl.ENCODER", "0.36")
register("diffusers.models.autoencoders.vae", "Decoder", "surestep.models.autoencoder_kl.DECODER", "0.36")
register(
    "diffusers.models.autoencoders.autoencoder_kl_temporal_decoder",
    "TemporalDecoder",
    "surestep.models.svd.DECODER",
    "0.36",
)
register("diffusers", "AutoencoderKLCogVideoX", "surestep.models.cogvideox_vae.VAE", "0.36")
register("diffusers", "AutoencoderKLWan", "surestep.models.wan_vae.WAN", "0.36")
register("diffusers", "AutoencoderKLQwenImage", "surestep.models.wan_vae.QWEN_IMAGE", "0.36")
register("diffusers", "AutoencoderKLLTX2Video", "surestep.models.ltx2_vae.VAE", "0.37")
register("diffusers", "AutoencoderKLHunyuanVideo15", "surestep.models.hunyuan_video15_vae.VAE", "0.36")

for _name in ("CLIPTextModel", "CLIPTextModelWithProjection", "T5EncoderModel", "UMT5EncoderModel"):
    register("transformers", _name, "surestep.models.text_encoders.TEXT_ENCODER", "0.36")
for _name in ("Qwen3Model", "Qwen3ForCausalLM"):
    register("transformers", _name, "surestep.models.text_encoders.LANGUAGE_MODEL", "0.36")

for _family in ("Gemma2", "Gemma3Text", "Glm", "Llama", "Mistral", "Qwen2_5_VLText", "Qwen3VLText"):
    register("transformers", f"{_family}Model", "surestep.models.text_encoders.WITHOUT_GRAPH", "0.36")
