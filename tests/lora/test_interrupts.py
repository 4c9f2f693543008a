"""Whenever a call is cut short, the weights are those that `lora.active` says, and later calls work."""

import signal

import diffusers
import pytest
import torch
from interrupting import interrupt_at_each_step
from tiny_loras import factors_for, has_weights, noise, pipeline_of, weights_of
from torch import nn
from torch.utils._python_dispatch import TorchDispatchMode

from surestep import lora

pytestmark = pytest.mark.filterwarnings("error:surestep")

FILES = {
    "a": factors_for({"0": (4, 4), "1": (4, 4)}) | {"1.diff_b": noise(4)},
    "b": factors_for({"1": (4, 4), "2": (4, 4)}, seed=1),
    "c": factors_for({"0": (4, 4), "2": (4, 4)}, seed=2) | {"2.diff_b": noise(4)},
}
ACTIONS = {
    "load": lambda pipe: lora.load(pipe, FILES["c"], "c"),
    "only load": lambda pipe: lora.load(pipe, FILES["c"], "c", scale=None),
    "activate": lambda pipe: lora.activate(pipe, {"b": 0.5}),
    "delete": lambda pipe: lora.delete(pipe, "a"),
}


def bare():
    layers = nn.Sequential(*(nn.Linear(4, 4) for _ in range(3)))
    for seed, tensor in enumerate(layers.parameters()):
        tensor.copy_(noise(*tensor.shape, seed=seed))
    pipe = pipeline_of(diffusers.WanPipeline)
    pipe.transformer = layers
    return pipe


def prepared():
    pipe = bare()
    lora.load(pipe, FILES["a"], "a")
    lora.load(pipe, FILES["b"], "b", scale=None)
    return pipe


def state_of(pipe):
    weights = [weight.tolist() for weight in pipe.transformer.parameters()]
    return weights, lora.active(pipe), lora.loaded(pipe)


def assert_recovers(pipe):
    lora.activate(pipe, "b")
    assert not has_weights(pipe, base := weights_of(bare()))
    lora.activate(pipe, [])
    assert has_weights(pipe, base)
    lora.delete(pipe)
    assert lora.loaded(pipe) == []


class BeforeEachOp(TorchDispatchMode):
    def __init__(self, act):
        super().__init__()
        self.act = act

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        self.act(op)
        return op(*args, **(kwargs or {}))


def failing(op, at, error):
    """The calls of `op` with these numbers raise."""
    calls = []

    def act(called):
        if called is op:
            calls.append(op)
            if len(calls) in at:
                raise error

    return BeforeEachOp(act)


@pytest.mark.parametrize("action", ACTIONS)
def test_an_interrupt_at_any_step_leaves_the_old_state_or_the_new(action):
    ACTIONS[action](done := prepared())
    allowed, seen = [state_of(prepared()), state_of(done)], set()

    def check(pipe):
        seen.add(allowed.index(state_of(pipe)))
        assert_recovers(pipe)

    files = ("lora/api.py", "lora/merging.py", "lora/state.py", "lora/deltas.py")
    assert interrupt_at_each_step(prepared, ACTIONS[action], check, files) > 50
    assert 0 in seen and allowed[0] != allowed[1]


def test_ctrl_c_waits_for_the_switch():
    def press(op):
        if op is torch.ops.aten.addmm_.default:
            signal.raise_signal(signal.SIGINT)

    ACTIONS["activate"](done := prepared())
    pipe, handler = prepared(), signal.signal(signal.SIGINT, signal.default_int_handler)
    try:
        with pytest.raises(KeyboardInterrupt), BeforeEachOp(press):
            ACTIONS["activate"](pipe)
    finally:
        signal.signal(signal.SIGINT, handler)
    assert state_of(pipe) == state_of(done)


@pytest.mark.parametrize("at", [[2], range(2, 100)], ids=["once", "from then on"])
def test_an_oom_leaves_the_old_weights_or_else_the_base(at):
    pipe = prepared()
    with (
        pytest.raises(torch.OutOfMemoryError),
        failing(torch.ops.aten.addmm_.default, at, torch.OutOfMemoryError),
    ):
        ACTIONS["load"](pipe)
    expected = prepared()
    lora.activate(expected, "a" if len(at) == 1 else [])
    assert state_of(pipe) == state_of(expected)
    assert_recovers(pipe)


def test_a_rollback_that_cannot_write_is_finished_by_the_next_call():
    pipe = prepared()
    with (
        pytest.raises(KeyboardInterrupt),
        failing(torch.ops.aten.copy_.default, range(2, 100), KeyboardInterrupt),
    ):
        ACTIONS["activate"](pipe)
    assert lora.active(pipe) == {} and has_weights(pipe, weights_of(bare()))
    assert_recovers(pipe)
