"""The UNets of SD 1.5, SDXL and SVD, as diffusers' classes that read ComfyUI's own weights."""
