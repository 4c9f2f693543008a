"""One file for each model family, with its specs and rewrites. CONTRIBUTING.md says how to add one."""

from surestep.models.registry import find_spec, register, spec_for
from surestep.models.spec import ModelSpec

__all__ = ["ModelSpec", "find_spec", "register", "spec_for"]

register("diffusers", "UNet2DModel", "surestep.models.unet.UNCONDITIONAL")
register("diffusers", "UNet2DConditionModel", "surestep.models.unet.CONDITIONAL")
register("diffusers", "ControlNetModel", "surestep.models.unet.CONTROLNET")
register("diffusers", "ControlNetUnionModel", "surestep.models.controlnet_union.CONTROLNET")
register("diffusers", "UNetMotionModel", "surestep.models.animatediff.UNET")
register("diffusers", "UNetSpatioTemporalConditionModel", "surestep.models.svd.UNET")

register("diffusers", "SD3Transformer2DModel", "surestep.models.sd3.TRANSFORMER")
register("diffusers", "FluxTransformer2DModel", "surestep.models.flux.TRANSFORMER")
register("diffusers", "ChromaTransformer2DModel", "surestep.models.chroma.TRANSFORMER")
register("diffusers", "CogVideoXTransformer3DModel", "surestep.models.cogvideox.TRANSFORMER")
register("diffusers", "WanTransformer3DModel", "surestep.models.wan.TRANSFORMER")
register("diffusers", "SD3ControlNetModel", "surestep.models.sd3.CONTROLNET")
register("diffusers", "FluxControlNetModel", "surestep.models.flux.CONTROLNET")
register("diffusers", "Flux2Transformer2DModel", "surestep.models.flux2.TRANSFORMER")
register("diffusers", "QwenImageTransformer2DModel", "surestep.models.qwen_image.TRANSFORMER")
register("diffusers", "QwenImageControlNetModel", "surestep.models.qwen_image.CONTROLNET")
register("diffusers", "ZImageTransformer2DModel", "surestep.models.z_image.TRANSFORMER")
register("diffusers", "WanVACETransformer3DModel", "surestep.models.wan_vace.TRANSFORMER")
register("diffusers", "WanAnimateTransformer3DModel", "surestep.models.wan_animate.TRANSFORMER")
register("diffusers", "HunyuanVideo15Transformer3DModel", "surestep.models.hunyuan_video15.TRANSFORMER")
register("diffusers", "LTX2VideoTransformer3DModel", "surestep.models.ltx2.TRANSFORMER")

register("diffusers.models.autoencoders.vae", "Encoder", "surestep.models.autoencoder_kl.ENCODER")
register("diffusers.models.autoencoders.vae", "Decoder", "surestep.models.autoencoder_kl.DECODER")
register(
    "diffusers.models.autoencoders.autoencoder_kl_temporal_decoder",
    "TemporalDecoder",
    "surestep.models.svd.DECODER",
)
register("diffusers", "AutoencoderKLCogVideoX", "surestep.models.cogvideox_vae.VAE")
register("diffusers", "AutoencoderKLWan", "surestep.models.wan_vae.WAN")
register("diffusers", "AutoencoderKLQwenImage", "surestep.models.wan_vae.QWEN_IMAGE")
register("diffusers", "AutoencoderKLLTX2Video", "surestep.models.ltx2_vae.VAE")
register("diffusers", "AutoencoderKLHunyuanVideo15", "surestep.models.hunyuan_video15_vae.VAE")

for _name in ("CLIPTextModel", "CLIPTextModelWithProjection", "T5EncoderModel", "UMT5EncoderModel"):
    register("transformers", _name, "surestep.models.text_encoders.TEXT_ENCODER")
for _name in ("Qwen3Model", "Qwen3ForCausalLM"):
    register("transformers", _name, "surestep.models.text_encoders.LANGUAGE_MODEL")

for _family in ("Gemma2", "Gemma3Text", "Glm", "Llama", "Mistral", "Qwen2_5_VLText", "Qwen3VLText"):
    register("transformers", f"{_family}Model", "surestep.models.text_encoders.WITHOUT_GRAPH")
