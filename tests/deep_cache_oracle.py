"""DeepCache the slow way: a plain UNet runs in full, and a hook swaps the stored deep features in."""

import itertools

import torch


def cache_by_hooks(unet, is_full, depth=1):
    """For one generation of one call a step."""
    resnets = [unet.mid_block.resnets[-1], *(resnet for block in unet.up_blocks for resnet in block.resnets)]
    before, first = resnets[-2 - depth], resnets[-1 - depth]
    width = getattr(before, "spatial_res_block", before).out_channels
    steps, kept = itertools.count(), []

    def swap(_, args):
        joined, *rest = args
        if is_full(next(steps)):
            kept[:] = [joined[:, :width]]
        return torch.cat([kept[0], joined[:, width:]], dim=1), *rest

    first.register_forward_pre_hook(swap)


def every(interval):
    return lambda step: step % interval == 0
