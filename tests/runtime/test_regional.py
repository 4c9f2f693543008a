"""Models with no rewrites, whose repeated blocks go through torch.compile."""

import copy
import gc
import os
import pickle
import shutil
import weakref

import diffusers
import pytest
import torch
from diffusers.models.transformers import transformer_ovis_image
from tiny_models import CASES, flux_inputs, noise, seeded
from torch import nn

import surestep
from surestep.runtime.executors import compiled
from surestep.utils.metrics import distance


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.norm, self.layer, self.gain = nn.LayerNorm(8), nn.Linear(8, 8), 1

    def forward(self, x, notes=None):
        x += self.gain * self.layer(self.norm(x)).relu()  # In place, as some of diffusers' do.
        return x


class Stack(nn.Module):
    _repeated_blocks = ("Block",)

    def __init__(self):
        super().__init__()
        self.blocks = nn.ModuleList(Block() for _ in range(3))

    def forward(self, x, notes=None, kv_cache=None):
        x = x.clone()
        for block in self.blocks:
            x = block(x, notes)
        if kv_cache is not None:
            kv_cache.append(x)
        return x


class Tracer:
    """A back end for torch.compile that counts, and builds no code."""

    def __init__(self):
        self.graphs, self.runs, self.spoil = 0, 0, lambda outputs: outputs

    def __call__(self, graph, inputs):
        self.graphs += 1

        def run(*args):
            self.runs += 1
            return self.spoil(graph(*args))

        return run


@pytest.fixture(autouse=True)
def fresh_compiler():
    torch.compiler.reset()
    compiled._compiled.cache_clear()
    yield
    compiled._compiled.cache_clear()


@pytest.fixture
def tracer(monkeypatch):
    tracer, compile = Tracer(), torch.compile
    monkeypatch.setattr(
        torch, "compile", lambda function, **options: compile(function, backend=tracer, **options)
    )
    return tracer


def twins(**options):
    return seeded(Stack), surestep.accelerate(seeded(Stack), **options)


def test_inductor_compiles_once_for_all_blocks_and_sizes(device):
    from torch._dynamo.utils import counters

    if device.type == "cpu" and not shutil.which(os.environ.get("CXX", "g++")):
        pytest.skip("compiling for a CPU needs a C++ compiler")
    plain, fast = (model.to(device) for model in twins(strict=True))
    before, random_state = counters["stats"]["unique_graphs"], torch.get_rng_state()
    for shape in ((2, 8, 8), (3, 11, 8), (4, 7, 8)):  # The first length is the width, by chance.
        x = noise(*shape).to(device)
        assert distance(fast(x), plain(x)) < 1e-5
    report = surestep.report(fast)
    assert counters["stats"]["unique_graphs"] == before + 1
    assert (report.fast_calls, report.blocks_fast, report.blocks_total) == (3, 3, 3)
    assert "torch.compile" in str(report) and torch.equal(random_state, torch.get_rng_state())


@pytest.mark.parametrize(
    ("change", "compiled"),
    [
        (lambda model: model.blocks[1].layer.register_forward_hook(lambda *args: 2 * args[2]), 2),
        (lambda model: model.blocks[1].register_forward_hook(lambda *args: 2 * args[2]), 3),
        (lambda model: setattr(model.blocks[1].layer, "forward", torch.sin), 2),
        (lambda model: setattr(model.blocks[1], "gain", 3), 3),
        (lambda model: model.blocks[1].layer.weight.data.mul_(3), 3),
        (lambda model: setattr(model.blocks[1], "norm", nn.Tanh()), 3),
    ],
)
def test_changes_take_effect(change, compiled, tracer):
    (plain, fast), x = twins(), noise(2, 5, 8)
    before = fast(x)
    change(plain)
    change(fast)
    assert distance(fast(x), plain(x)) < 1e-6 and distance(plain(x), before) > 1e-2
    assert tracer.runs == 3 + compiled and surestep.report(fast).blocks_fast == compiled


@pytest.mark.parametrize("fault", ["differs from eager", "failed to compile"])
def test_a_faulty_compiler_costs_only_speed(fault, tracer, monkeypatch):
    if fault == "differs from eager":
        tracer.spoil = lambda outputs: [1.1 * output for output in outputs]
    else:
        monkeypatch.setattr(Tracer, "__call__", lambda *_: 1 / 0)
    (plain, fast), x = twins(), noise(2, 5, 8)
    with pytest.warns(UserWarning, match=fault) as warned:
        assert torch.equal(fast(x), plain(x)) and torch.equal(fast(x), plain(x))
    assert len(warned) == 1 and surestep.report(fast).blocks_fast == 0 and fault in str(surestep.report(fast))
    with pytest.raises(surestep.SurestepError, match=fault), pytest.warns(UserWarning):
        surestep.accelerate(fast, strict=True)(x)


def test_a_users_mistake_is_not_held_against_the_compiler(tracer):
    _, fast = twins()
    with pytest.raises(RuntimeError, match="normalized_shape"):
        fast(noise(2, 5, 9))
    fast(noise(2, 5, 8))
    assert tracer.runs == 3 and not surestep.report(fast).fallbacks


@pytest.mark.parametrize("kept_in", ["attribute", "list", "buffer"])
def test_a_block_with_state_of_its_own_runs_once_a_call(kept_in, tracer, monkeypatch):
    def forward(block, x, notes):
        if kept_in == "attribute":
            block.gain += 1
        elif kept_in == "list":
            block.seen.append(x)
        else:
            block.count.add_(1)
        return x * (block.gain + len(block.seen) + block.count)

    monkeypatch.setattr(Block, "forward", forward)
    (plain, fast), x = twins(), noise(2, 5, 8)
    for block in (*plain.blocks, *fast.blocks):
        block.seen = []
        block.register_buffer("count", torch.zeros(()))
    with pytest.warns(UserWarning, match="changes its own state"):
        assert all(torch.equal(fast(x), plain(x)) for _ in range(3))


def test_a_kind_that_stops_compiling_runs_eagerly(tracer, monkeypatch):
    plain, fast = twins()
    fast(noise(2, 5, 8))
    monkeypatch.setattr(Tracer, "__call__", lambda *_: 1 / 0)
    with pytest.warns(UserWarning, match="failed to compile"):
        assert torch.equal(fast(noise(1, 5, 8)), plain(noise(1, 5, 8)))  # torch compiles a size of 1 apart.


def test_arguments_that_may_hold_state_pass_through_once(tracer):
    (plain, fast), x, cache = twins(), noise(2, 5, 8), []
    assert torch.equal(fast(x, object(), kv_cache=cache), plain(x)) and len(cache) == 1
    assert tracer.runs == 0 and "was given a object" in str(surestep.report(fast))


@pytest.mark.parametrize("cache", [None, []])
def test_an_overflow_is_rescued_unless_the_call_cannot_be_repeated(cache, tracer):
    fast, x = surestep.accelerate(seeded(Stack).half()), noise(2, 5, 8).half()
    fast.blocks[0].gain, fast.blocks[2].gain = 100_000, 0
    fast.blocks[2].register_forward_hook(lambda *args: args[2] / 1000)
    if cache is None:
        expected = surestep.restore(copy.deepcopy(fast)).float()(x.float())
        with pytest.warns(UserWarning, match="fp32"):
            assert distance(fast(x), expected) < 1e-3
    else:
        with pytest.raises(surestep.NonFiniteError, match="kv_cache"):
            fast(x, kv_cache=cache)
        assert len(cache) == 1


def test_ignored_and_already_compiled_blocks_are_left_alone(tracer):
    (plain, fast), x = twins(ignore="blocks.0.norm", strict=True), noise(2, 5, 8)
    fast.blocks[1].compile()
    assert torch.equal(fast(x), plain(x))
    assert ["forward" in vars(block) for block in fast.blocks] == [False, False, True]


def test_the_model_stays_itself(tracer):
    (plain, fast), x = twins(strict=True), noise(2, 5, 8)
    fast(x)
    for other in (copy.deepcopy(fast), pickle.loads(pickle.dumps(fast))):
        assert torch.equal(other(x), plain(x)) and surestep.report(other).fast_calls == 1
    assert (tracer.graphs, tracer.runs) == (1, 9)
    assert torch.equal(surestep.restore(fast)(x), plain(x)) and tracer.runs == 9
    assert not any("forward" in vars(module) for module in fast.modules())


def test_the_compiler_does_not_keep_a_model_alive(tracer):
    fast = surestep.accelerate(seeded(Stack), strict=True)
    fast(noise(2, 5, 8))
    weight = weakref.ref(fast.blocks[0].layer.weight)
    del fast
    gc.collect()
    assert weight() is None and tracer.runs == 3


def test_a_diffusers_model_without_rewrites_follows_its_processors(tracer):
    class Halving(transformer_ovis_image.OvisImageAttnProcessor):
        def __call__(self, *args, **kwargs):
            return super().__call__(*args, **kwargs) / 2

    def without_guidance(named):
        return {key: value for key, value in named.items() if not key.startswith(("pool", "guid"))}

    settings = without_guidance(CASES["flux"].settings)
    plain = seeded(diffusers.OvisImageTransformer2DModel, **settings)
    fast, inputs = surestep.accelerate(copy.deepcopy(plain)), without_guidance(flux_inputs(2, 3, 4))
    before = fast(**inputs).sample
    assert distance(before, plain(**inputs).sample) < 1e-5 and tracer.runs == 4
    for model in (plain, fast):
        model.single_transformer_blocks[0].attn.set_processor(Halving())
    expected = plain(**inputs).sample
    assert distance(fast(**inputs).sample, expected) < 1e-5 < distance(expected, before)
    assert "Halving" in str(surestep.report(fast)) and surestep.report(fast).blocks_fast == 3
