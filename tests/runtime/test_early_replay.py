"""A graph starts before the engine has looked at the call. That must never change a result or run twice."""

import weakref

import pytest
import torch
from tiny_models import Twins, add_lora

from surestep.runtime.engine import Engine
from surestep.runtime.executors.graphs import Graph
from surestep.runtime.executors.rewritten import Rewritten

pytestmark = pytest.mark.usefixtures("cpu_graphs")
TIMESTEP = torch.tensor(500)


@pytest.fixture
def events(monkeypatch):
    found = []

    def record(cls, name):
        own = getattr(cls, name)
        monkeypatch.setattr(cls, name, lambda *args: found.append(name) or own(*args))

    record(Graph, "replay")
    record(Engine, "guard")
    return found


@pytest.fixture
def twins(device, events):
    twins = Twins("sd15", device)
    twins.agree(calls=2, timestep=TIMESTEP)
    events.clear()
    return twins


def test_the_replay_comes_first_and_only_once(twins, events):
    twins.agree(timestep=TIMESTEP + 1)
    assert events == ["replay", "guard"]


def test_its_result_is_dropped_after_a_change(twins, events):
    before = twins.agree(timestep=TIMESTEP)
    for model in (twins.fast, twins.plain):
        model.mid_block.resnets[0].output_scale_factor = 4
    assert not torch.allclose(twins.agree(timestep=TIMESTEP), before)
    assert events == ["replay", "guard"] * 2


def test_it_waits_for_a_loras_strength(device, events):
    twins = Twins("sd15", device)
    for model in (twins.fast, twins.plain):
        add_lora(model)
    before = twins.agree(calls=2, timestep=TIMESTEP)
    events.clear()
    for model in (twins.fast, twins.plain):
        model.set_adapters(list(model.peft_config), [0.25])
    assert not torch.allclose(twins.agree(timestep=TIMESTEP), before)
    assert events == ["guard", "replay"]


def test_nothing_is_replayed_under_autocast(twins, events, device):
    with torch.autocast(device.type), pytest.raises(Exception, match="autocast"):
        twins.agree(timestep=TIMESTEP)
    assert events == ["guard"]


def test_no_graph_is_alive_during_the_retry_after_an_oom(twins, monkeypatch):
    run, graphs = Rewritten.run, []

    def run_out_once(executor, *args):
        if not graphs:
            graphs.extend(map(weakref.ref, executor._graphs.captured()))
            raise torch.OutOfMemoryError("no room")
        assert [graph() for graph in graphs] == [None]
        return run(executor, *args)

    monkeypatch.setattr(Rewritten, "run", run_out_once)
    twins.agree(timestep=TIMESTEP)
    assert graphs
