import copy
import gc
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from tiny_models import CASES, Twins, add_lora, noise

import surestep
from surestep import ops
from surestep.blocks.call import Call
from surestep.models.registry import spec_of_class
from surestep.runtime.attachment import engine_of
from surestep.runtime.executors.graphs import MOST_GRAPHS
from surestep.runtime.guards.snapshot import Snapshot
from surestep.utils.arguments import map_tensors
from surestep.utils.metrics import distance

pytestmark = pytest.mark.usefixtures("cpu_graphs")
# A VAE whose halves have the specs has none itself.
WITH_GRAPHS = [
    name
    for name, case in CASES.items()
    if getattr(spec_of_class(case.cls), "graph_limit", 0) is not None and name != "z-image-omni"
]


@pytest.mark.gpu
@pytest.mark.parametrize("name", WITH_GRAPHS)
def test_a_replay_follows_its_inputs_and_launches_nothing_from_python(name, launches):
    twins = Twins(name, "cuda", torch.float16, graphs=True)
    twins.agree(calls=2)
    assert twins.report.graphs_captured == 1 and launches
    launches.clear()
    key, latents = next(iter(twins.case.inputs(2, 8, 12).items()))
    twins.agree(**{key: map_tensors(torch.neg, latents)})
    assert launches == []


@pytest.mark.parametrize("timesteps", [(1, 500, 999), (0.5, 20.25, 700.5), tuple(torch.tensor([3, 60, 900]))])
@pytest.mark.parametrize("name", ["ddpm", "sd15"])
def test_one_graph_serves_every_timestep(name, timesteps, device):
    twins = Twins(name, device)
    for timestep in timesteps:
        twins.agree(timestep=timestep)
    assert twins.report.graphs_captured == 1


def test_graphs_are_used_only_where_asked_or_where_launches_dominate(device):
    for twins in (Twins("sd15", device, graphs=False), Twins("vae-decode", device)):
        twins.agree(calls=3)
        assert twins.report.graphs_captured == 0


def test_an_earlier_output_is_not_overwritten(device):
    unet = surestep.accelerate(CASES["ddpm"].build(device), strict=True)
    sample = noise(1, 3, 8, 8).to(device)
    outputs = [unet(sample, 1).sample for _ in range(3)]
    unet(-sample, 1)
    assert torch.equal(outputs[0], outputs[2]) and surestep.report(unet).graphs_captured == 1


def test_graphs_are_bounded_and_old_sizes_still_work(device):
    twins = Twins("ddpm", device)
    for batch in [*range(1, MOST_GRAPHS + 2), 3, 1]:
        twins.agree((batch, 4, 4), calls=2)
    # The first was dropped for the last, and captured again.
    assert twins.report.graphs_captured == MOST_GRAPHS + 2


@pytest.mark.gpu
def test_a_graph_never_reads_freed_weights():
    twins = Twins("sd15", "cuda")
    twins.agree(calls=3)
    twins.fast.cpu()
    torch.cuda.empty_cache()
    twins.fast.cuda()
    twins.agree(calls=3)
    assert twins.report.graphs_captured == 2


@pytest.mark.gpu
def test_restore_frees_the_graphs():
    twins = Twins("sd15", "cuda")
    twins.agree(calls=3)
    held = torch.cuda.memory_allocated()
    surestep.restore(twins.fast)
    assert torch.cuda.memory_allocated() < held


@pytest.mark.gpu
def test_a_new_size_compiles_nothing():
    from surestep import kernels
    from surestep.kernels.launch import Kernel

    modules = [getattr(kernels, name) for name in kernels.__all__]
    every = [value for module in modules for value in vars(module).values() if isinstance(value, Kernel)]

    def count_compiled():
        return sum(len(cache[0]) for kernel in every for cache in kernel.jitted.device_caches.values())

    transformers = (
        "flux",
        "wan",
        "qwen-image",
        "z-image",
        "flux2-klein",
        "wan-vace",
        "hunyuan-video-1.5",
        "ltx2.3",
    )
    for name in ("sdxl", "svd", "video-vae-decode", "wan-vae-decode", "cogvideox-vae-decode", *transformers):
        twins = Twins(name, "cuda", torch.float16)
        twins.agree((2, 16, 16))
        compiled = count_compiled()
        twins.agree((1, 7, 9))
        twins.agree((3, 2, 34))
        assert count_compiled() == compiled > 0


def test_graphs_are_dropped_to_make_room(monkeypatch, device):
    twins = Twins("sd15", device)
    twins.agree(calls=3)
    upsample, failures = ops.upsample_conv, [torch.OutOfMemoryError("no room")]

    def fail_once(*args):
        if failures:
            raise failures.pop()
        return upsample(*args)

    monkeypatch.setattr(ops, "upsample_conv", fail_once)
    twins.agree((1, 4, 4))
    twins.agree(calls=2)
    assert (failures, twins.report.graphs_captured, twins.report.plain_calls) == ([], 2, 0)


@pytest.mark.gpu
def test_garbage_that_holds_an_old_graph_does_not_break_a_capture(monkeypatch):
    earlier = Twins("sd15", "cuda")
    earlier.agree(calls=2)
    old_graphs = engine_of(earlier.fast)._executors["rewritten"]._graphs.captured()
    surestep.restore(earlier.fast)
    assert old_graphs
    upsample = ops.upsample_conv

    def litter(*args):
        if old_graphs and torch.cuda.is_current_stream_capturing():
            cycle = [old_graphs.pop()]
            cycle.append(cycle)
            del cycle
            _enough_to_start_a_collection = [[] for _ in range(10 * gc.get_threshold()[0])]
        return upsample(*args)

    monkeypatch.setattr(ops, "upsample_conv", litter)
    twins = Twins("sd15", "cuda")
    twins.agree(calls=3)
    assert (old_graphs, twins.report.graphs_captured, gc.isenabled()) == ([], 1, True)


@pytest.mark.gpu
def test_models_accelerated_together_share_a_pool_even_from_two_threads():
    plain = torch.nn.ModuleDict({name: CASES[name].build("cuda") for name in ("sd15", "controlnet")})
    fast = surestep.accelerate(copy.deepcopy(plain), strict=True)
    expected = {name: CASES[name].run(model) for name, model in plain.items()}

    @torch.no_grad()
    def distances(name):
        with torch.cuda.stream(torch.cuda.Stream()):
            return [distance(CASES[name].run(fast[name]), expected[name]) for _ in range(30)]

    for name in plain:
        distances(name)
    with ThreadPoolExecutor(2) as threads:
        assert max(map(max, threads.map(distances, plain))) < 1e-5
    graphs = [
        graph
        for model in fast.values()
        for graph in engine_of(model)._executors["rewritten"]._graphs.captured()
    ]
    assert len(graphs) == 2 and graphs[0].recording.graph.pool() == graphs[1].recording.graph.pool()


def test_a_scale_that_is_read_in_python_freezes(device, monkeypatch):
    """As it must, or the tests of changing state would prove nothing about graphs."""
    monkeypatch.setattr(Call, "scale", lambda call, key, value: value)
    twins = Twins("sd15", device)
    twins.follow(add_lora)
    before = twins.agree()
    for model in (twins.plain, twins.fast):
        model.set_adapters("default", 0.5)
    assert distance(twins.case.run(twins.fast), before) < 1e-5 < distance(twins.case.run(twins.plain), before)


def test_a_weight_that_is_rebound_unnoticed_goes_stale(device, monkeypatch):
    twins = Twins("sd15", device)
    before = twins.agree(calls=3)
    monkeypatch.setattr(Snapshot, "holds", lambda *args, **kwargs: True)
    old = [model.conv_out.bias.data for model in (twins.plain, twins.fast)]
    for model, bias in zip((twins.plain, twins.fast), old, strict=True):
        model.conv_out.bias.data = bias + 1
    assert distance(twins.case.run(twins.fast), before) < 1e-5 < distance(twins.case.run(twins.plain), before)
