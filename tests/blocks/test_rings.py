"""Caches of frames that share a buffer, and Wan's decoder on them."""

import random

import pytest
import torch
from diffusers.models.autoencoders.vae import DecoderOutput
from tiny_models import Twins, noise
from vae_checks import assert_all_fast

from surestep.blocks.vae import rings
from surestep.blocks.vae.clips import as_clip, from_clip


def play(count, turns):
    """Checks every cache after each (place, frames) of `turns`. Returns which of them used the ring."""
    clips = [torch.cat([torch.zeros(1, 1, 1, 2, 3), torch.randn(1, 1, 1, 2, 3)], 1) for _ in range(count)]
    places, used = [from_clip(clip[:, 1:]) for clip in clips], []
    assert rings.gather(places)
    for place, frames in turns:
        new = torch.randn(1, frames, 1, 2, 3)
        clips[place] = torch.cat([clips[place][:, -2:], new], 1)
        if room := rings.extend(places[place], new, new.dtype):
            padded, places[place] = room
            padded[:, 2:] = new
            assert padded.is_contiguous() and torch.equal(padded, clips[place])
        else:
            places[place] = from_clip(clips[place][:, -2:])
        assert all(
            torch.equal(as_clip(cache), clip[:, -2:]) for cache, clip in zip(places, clips, strict=True)
        )
        used.append(bool(room))
    return used


@pytest.mark.parametrize("frames", [1, 2])
@pytest.mark.parametrize("count", [3, 4, 7])
def test_caches_go_around_the_ring_intact(count, frames):
    assert all(play(count, [(place, frames) for place in range(count)] * (4 * count + 4)))


def test_a_turn_out_of_order_or_of_another_length_spoils_no_cache():
    draw = random.Random(0)
    for _ in range(40):
        turns = [(place, draw.choice([2] * 20 + [1, 3])) for place in [0, 1, 2] * 6 if draw.random() > 0.05]
        play(3, turns)
    assert play(3, [(0, 2), (2, 2), (1, 2), (0, 2)]) == [True, False, True, False]


@pytest.fixture
def extended(monkeypatch):
    """The number of new frames of each convolution that used a ring."""
    counts, extend = [], rings.extend

    def record(cache, like, dtype):
        room = extend(cache, like, dtype)
        counts.extend([like.shape[1]] if room else [])
        return room

    monkeypatch.setattr(rings, "extend", record)
    return counts


@pytest.mark.parametrize("name", ["wan-vae-decode", "wan-2.2-vae-decode"])
def test_a_long_video_is_decoded_in_rings(name, device, extended):
    twins = Twins(name, device)
    twins.agree(z=noise(1, twins.plain.config.z_dim, 14, 2, 3))
    assert set(extended) == {1, 2} and len(extended) > 13 * 10
    assert_all_fast(twins.fast)


def test_a_loop_that_may_go_back_to_a_cache_gets_no_ring(device, extended, monkeypatch):
    def branch(vae, z, return_dict=True):
        places, outputs = [None] * 64, []
        for frame in z[:, :, :2].split(1, 2):
            vae.decoder(frame, feat_cache=places, feat_idx=[0])
        for sign in (1, -1):
            outputs.append(vae.decoder(sign * z[:, :, 2:], feat_cache=list(places), feat_idx=[0]))
        return DecoderOutput(torch.cat(outputs))

    twins = Twins("wan-vae-decode", device)
    monkeypatch.setattr(twins.case.cls, "_decode", branch)
    twins.agree(z=noise(1, 4, 3, 2, 3))
    assert not extended and twins.report.fast_calls == 1
