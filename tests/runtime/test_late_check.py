"""A transformer without a graph starts before its later blocks have been checked for changes."""

import pytest
import torch
from tiny_models import CASES, Twins
from tiny_streaming import place

import surestep
from surestep.runtime import dispatch
from surestep.runtime.executors.base import Executor
from surestep.utils.metrics import distance


def last_layer(model):
    return model.transformer_blocks[-1].img_mlp.net[2]


@pytest.fixture
def twins(device):
    return Twins("qwen-image", device, graphs=False, strict=False)


def test_a_steady_call_starts_without_reading_the_whole_model(twins, monkeypatch):
    twins.agree(calls=2)
    monkeypatch.setattr(Executor, "prepare", None)
    twins.agree()
    monkeypatch.undo()
    assert (twins.report.fast_calls, twins.report.fallbacks) == (3, [])


@pytest.mark.parametrize(
    "change",
    [
        lambda model: last_layer(model).register_forward_hook(lambda *args: 3 * args[2]),
        lambda model: setattr(last_layer(model), "forward", lambda x: x[..., : model.inner_dim]),
        lambda model: model.transformer_blocks[-1].img_mod.__setitem__(0, torch.nn.Tanh()),
    ],
)
def test_a_change_within_the_last_block_takes_effect(change, twins):
    twins.follow(change)


def test_a_new_hook_fires_once_and_its_block_never_runs_without_it(twins, monkeypatch):
    twins.agree(calls=2)
    events, run = [], dispatch._run_rewrite
    monkeypatch.setattr(dispatch, "_run_rewrite", lambda *args: events.append(args[1]) or run(*args))
    last_layer(twins.fast).register_forward_hook(lambda *_: events.append("hook"))
    twins.agree()
    first, *_, last = twins.fast.transformer_blocks
    assert [events.count(each) for each in (first, last, "hook")] == [2, 1, 1]


def test_a_streamed_model_is_checked_late_too(streaming_device, monkeypatch):
    plain, streamed = CASES["qwen-image"].build(streaming_device), CASES["qwen-image"].build()
    place(streamed, 0.8, graphs=False)
    before = [CASES["qwen-image"].run(streamed) for _ in range(2)][1]
    with monkeypatch.context() as patch:
        patch.setattr(Executor, "prepare", None)
        assert torch.equal(CASES["qwen-image"].run(streamed), before)
    assert surestep.report(streamed).plain_calls == 0
    for model in (plain, streamed):
        last_layer(model).register_forward_hook(lambda *args: 3 * args[2])
    expected = CASES["qwen-image"].run(plain)
    assert distance(CASES["qwen-image"].run(streamed), expected) < 1e-5 < 1e-4 < distance(expected, before)
