"""What the rewrites of diffusion transformers share."""
