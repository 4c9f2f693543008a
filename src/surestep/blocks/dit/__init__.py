"""The blocks of diffusion transformers, one file for each model."""

from surestep.blocks.dit import cogvideox, flux, sd3, wan

REWRITES = {**cogvideox.REWRITES, **flux.REWRITES, **sd3.REWRITES, **wan.REWRITES}
