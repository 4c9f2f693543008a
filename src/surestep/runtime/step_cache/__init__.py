"""Skip work in some denoising steps: DeepCache for UNets, TaylorSeer for transformers."""
