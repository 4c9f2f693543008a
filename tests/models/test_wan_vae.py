"""Wan 2.2's shortcuts. tests/blocks/test_causal_vaes.py has the rest."""

import pytest
import torch
from tiny_models import Twins
from vae_checks import SMALL, assert_all_fast, twins_with

from surestep.utils.metrics import distance

HALVES = "wan-2.2-vae-decode", "wan-2.2-vae-encode"


def levels_of(vae, name):
    return vae.decoder.up_blocks if name.endswith("decode") else vae.encoder.down_blocks


@pytest.mark.parametrize("widths", [[1, 2, 4, 4], [2, 1, 4, 4]])
@pytest.mark.parametrize("name", HALVES)
def test_the_released_levels_and_others(name, widths, device):
    settings = {"base_dim": 4, "dim_mult": widths, "temperal_downsample": [False, True, True]}
    twins = twins_with(name, settings, device)
    twins.agree((2, 4, 8))
    assert all("forward" in vars(level) for level in levels_of(twins.fast, name))
    assert_all_fast(twins.fast)


@pytest.mark.parametrize("name", HALVES)
def test_a_hook_that_writes_into_a_resnets_input_leaves_the_shortcut_alone(name):
    twins = Twins(name, strict=False)
    before = twins.agree(SMALL)
    for vae in (twins.plain, twins.fast):
        levels_of(vae, name)[0].resnets[0].register_forward_pre_hook(lambda _, args: torch.neg_(args[0]))
    assert distance(twins.agree(SMALL), before) > 1e-2 and twins.report.plain_calls == 0
