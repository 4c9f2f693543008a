"""Seeded inputs and weights. It names no class of diffusers, so it imports beside any release."""

import torch


def noise(*shape, seed=0):
    return torch.randn(shape, generator=torch.Generator().manual_seed(seed + sum(shape)))


def enliven(model):
    """Move every bias, norm and zeroed layer off its initial value, where leaving it out would not show."""
    generator = torch.Generator().manual_seed(1)
    with torch.no_grad():
        for name, weight in model.named_parameters():
            if name.endswith("_pad_token"):  # Before 0.39, diffusers leaves Z-Image's uninitialized.
                weight.zero_()
            if weight.dim() == 1 or not weight.any():
                weight += 0.2 * torch.randn(weight.shape, generator=generator)
    return model.eval()


def seeded(build, *args, **settings):
    with torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(0)
        return enliven(build(*args, **settings))


def vary_gammas(model):
    """Wan's norms, whose weights have more axes than `enliven` looks for."""
    with torch.no_grad():
        for name, weight in model.named_parameters():
            if name.endswith("gamma"):
                weight += 0.2 * noise(*weight.shape)
    return model
