"""Compiled blocks that are replayed from CUDA graphs, and on a CPU from their stand-in."""

import copy

import pytest
import torch
from tiny_models import noise, seeded
from torch import nn

import surestep
from surestep.runtime.executors import block_graphs
from surestep.utils.metrics import distance

pytestmark = pytest.mark.usefixtures("cpu_graphs", "traced_graphs")
GAIN = 1.0
host_state = {"shift": 0.0}


@torch.library.custom_op("surestep_tests::shifted", mutates_args=())
def shifted(x: torch.Tensor) -> torch.Tensor:
    return x + host_state["shift"]


shifted.register_fake(torch.empty_like)


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.layer, self.gain = nn.Linear(8, 8), 1
        self.register_buffer("offset", torch.zeros(8))

    def forward(self, x):
        return x + GAIN * self.gain * self.layer(x).relu() + self.offset


class InPlace(Block):
    def forward(self, x):
        return 2 * x.add_(self.layer(x))


class Passing(Block):
    def forward(self, x):
        return x, self.layer(x)


class Custom(Block):
    def forward(self, x):
        return shifted(self.layer(x))


class Stack(nn.Module):
    _repeated_blocks = ("Block", "InPlace", "Passing", "Custom")

    def __init__(self, block=Block):
        super().__init__()
        self.blocks = nn.ModuleList(block() for _ in range(3))

    def forward(self, x):
        """Every block's input and output is read again at the end."""
        kept = [x.clone()]
        for block in self.blocks:
            output = block(kept[-1])
            kept.append(output[0].add_(output[1]) if isinstance(output, tuple) else output)
        return torch.stack(kept)


def twins(device, block=Block, **options):
    plain = seeded(Stack, block=block).to(device)
    return plain, surestep.accelerate(copy.deepcopy(plain), **{"strict": True} | options)


def agree(plain, fast, rows=5):
    """On four inputs: the third is the first to be replayed."""
    for seed in range(4):
        x = noise(2, rows, 8, seed=seed).to(plain.blocks[0].offset.device)
        expected = plain(x)
        assert distance(fast(x), expected) < 1e-5
    return expected


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_each_block_is_replayed_at_each_size(mode, device, monkeypatch):
    plain, fast = twins(device)
    replays, replay = [], block_graphs._Recordings.replay
    monkeypatch.setattr(block_graphs._Recordings, "replay", lambda *args: replays.append(1) or replay(*args))
    with mode():
        for rows in (5, 7, 9, 5):
            agree(plain, fast, rows)
    assert surestep.report(fast).graphs_captured == 9 and len(replays) == 3 * (2 + 2 + 2 + 4)


def rebind(model):
    weight = model.blocks[1].layer.weight
    model.old_weight, weight.data = [weight.data], 3 * weight.data


@pytest.mark.parametrize(
    "change",
    [
        rebind,
        lambda model: model.blocks[1].layer.weight.data.mul_(3),
        lambda model: model.blocks[1].offset.fill_(2),
        lambda model: setattr(model.blocks[1], "gain", 3),
        lambda model: model.blocks[1].layer.register_forward_hook(lambda *args: 2 * args[2]),
        lambda model: model.load_state_dict({k: 2 * v for k, v in model.state_dict().items()}, assign=True),
    ],
)
def test_a_change_takes_effect(change, device):
    plain, fast = twins(device, strict=False)
    before = agree(plain, fast)
    assert surestep.report(fast).graphs_captured == 3
    change(plain)
    change(fast)
    assert distance(agree(plain, fast), before) > 1e-2


def test_a_global_that_a_block_reads_is_followed(device, monkeypatch):
    plain, fast = twins(device)
    before = agree(plain, fast)
    monkeypatch.setitem(globals(), "GAIN", 3.0)
    assert distance(agree(plain, fast), before) > 1e-2 and surestep.report(fast).graphs_captured >= 3


def test_a_custom_op_is_never_replayed(device, monkeypatch):
    plain, fast = twins(device, Custom)
    before = agree(plain, fast)
    monkeypatch.setitem(host_state, "shift", 1.0)
    assert distance(agree(plain, fast), before) > 1e-2
    assert (surestep.report(fast).blocks_fast, surestep.report(fast).graphs_captured) == (3, 0)


@pytest.mark.parametrize(("block", "cause"), [(InPlace, "writes into its arguments"), (Passing, None)])
def test_writes_reach_the_memory_that_they_would_without_a_graph(block, cause, device):
    plain, fast = twins(device, block)
    agree(plain, fast)
    report = surestep.report(fast)
    assert report.blocks_fast == 3 and (
        cause is None or (cause in str(report) and not report.graphs_captured)
    )


@pytest.mark.parametrize(("graphs", "captured"), [("auto", 0), (True, 3), (False, 0)])
def test_large_inputs_take_a_graph_only_on_request(graphs, captured, device, monkeypatch):
    monkeypatch.setattr(block_graphs, "_MOST_ELEMENTS", 64)
    plain, fast = twins(device, graphs=graphs)
    agree(plain, fast)
    assert surestep.report(fast).graphs_captured == captured
