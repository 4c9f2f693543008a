"""A streamed model gives the resident one's bits, whatever is done to it."""

import copy
import gc
import pickle
import weakref

import diffusers
import pytest
import torch
from interrupting import interrupt_at_each_step
from tiny_loras import factors_for, pipeline_of
from tiny_models import add_lora, first_cases
from tiny_streaming import SMALL, Pair, component_of, deep, place

import surestep
from surestep.runtime import quantizing
from surestep.runtime.step_cache import scope
from surestep.utils.metrics import distance
from surestep.weights.host import OffloadedWeight


@pytest.fixture
def flux(streaming_device):
    return Pair("flux", streaming_device)


@pytest.mark.parametrize("name", first_cases())
def test_every_model_gives_the_same_bits(name, streaming_device, monkeypatch):
    read_one_by_one = []
    monkeypatch.setattr(
        "surestep.weights.host.HostValues.exact",
        lambda self: read_one_by_one.append(self) or self.original.to(self.device, copy=True),
    )
    pair = Pair(name, streaming_device, share=0.2, graphs=False)
    pair.agree()
    report = surestep.report(pair.streamed)
    assert (report.fast_calls, report.fallbacks) == (2, [])
    assert all(type(weight) is OffloadedWeight for weight in pair.streamed.parameters())
    assert len(read_one_by_one) <= 4
    assert pair.blocks.streamed or component_of(pair.streamed).least == component_of(pair.streamed).total


@pytest.mark.parametrize(
    "change",
    [
        lambda weight: weight.mul_(2),
        lambda weight: weight.data.mul_(2),
        lambda weight: weight[:3].zero_(),
        lambda weight: setattr(weight, "data", weight.data * 2),
    ],
    ids=["in place", "through data", "through a view", "new data"],
)
@pytest.mark.parametrize("share", [0, 3])
def test_a_change_to_any_weight_is_followed(streaming_device, cpu_graphs, share, change):
    pair = Pair("flux", streaming_device, share, graphs=True)
    pair.follow(lambda model: [change(block.attn.to_v.weight) for block in model.transformer_blocks])
    pair.follow(lambda model: change(model.proj_out.weight))
    assert surestep.report(pair.streamed).graphs_captured and bool(pair.blocks.streamed) != bool(share)


@pytest.mark.parametrize("assign", [False, True])
def test_a_checkpoint_loads(flux, assign):
    def load(model):
        device = model.device
        model.load_state_dict({k: (1.1 * v).to(device) for k, v in model.state_dict().items()}, assign=assign)

    flux.follow(load)
    assert all(type(weight) is OffloadedWeight for weight in flux.streamed.parameters())


def test_writes_through_a_state_dict_that_is_kept_are_followed(streaming_device):
    pair = Pair("flux", streaming_device, share=3)
    pair.agree()  # A state dict that is older than the first call keeps q, k and v from being packed.
    states = {model: model.state_dict() for model in (pair.resident, pair.streamed)}
    for name in ("transformer_blocks.1.ff.net.2.weight", "proj_out.weight"):
        pair.follow(lambda model, name=name: states[model][name].data.mul_(2))
    pair.require_same_matmuls()


def test_what_a_hook_writes_during_a_call_lasts(flux):
    def scale_once(model):
        def hook(block, _):
            block.ff.net[2].weight.mul_(3)
            block.ff.net[2].bias.data = block.ff.net[2].bias + 1
            handles.pop(0).remove()

        handles = [block.register_forward_pre_hook(hook) for block in model.transformer_blocks]

    flux.follow(scale_once)
    assert all(map(torch.equal, flux.resident.parameters(), flux.streamed.parameters()))


def test_a_copy_of_a_weight_does_not_follow_it(flux):
    weight = flux.streamed.proj_out.weight
    copies = [
        weight.cpu(),
        weight.detach().clone(),
        copy.deepcopy(weight),
        weight.to(torch.float32, copy=True),
    ]
    weight.zero_()
    assert all(each.any() for each in copies if each is not weight)


def test_an_unmerged_lora_and_its_scale(flux):
    flux.follow(add_lora)
    flux.require_same_matmuls()
    assert not torch.equal(flux.agree(joint_attention_kwargs={"scale": 0.5}), flux.agree())
    flux.follow(lambda model: model.fuse_lora(lora_scale=3))
    flux.require_same_matmuls()


@pytest.mark.parametrize("fp8", [False, True])
def test_a_merged_lora_comes_and_goes(streaming_device, cpu_graphs, fp8):
    pair = Pair("flux", streaming_device, fp8=fp8, graphs=True)
    before, width = pair.agree(), pair.resident.inner_dim
    tensors = factors_for({f"transformer.transformer_blocks.{i}.attn.to_v": (width, width) for i in range(6)})
    pipes = {
        model: pipeline_of(diffusers.FluxPipeline, transformer=model)
        for model in (pair.resident, pair.streamed)
    }
    pair.follow(lambda model: surestep.lora.load(pipes[model], dict(tensors), name="a"))
    pair.follow(lambda model: surestep.lora.activate(pipes[model], []))
    assert torch.equal(pair.agree(), before)


@pytest.mark.parametrize(("name", "quantize"), [("flux", "fp8"), ("sdxl", "fp8"), ("flux", "int8")])
@pytest.mark.parametrize("share", [0, 3])
def test_quantized_weights_stream_in_eight_bits(
    streaming_device, cpu_graphs, monkeypatch, name, quantize, share
):
    if streaming_device.type == "cpu":
        monkeypatch.setattr(quantizing, f"has_{quantize}_matmuls", lambda *_: True)
    pair = Pair(name, streaming_device, share, torch.bfloat16, quantize=quantize, graphs=True)
    pair.agree(calls=4)
    assert f"multiplied in {quantize.upper()}" in str(surestep.report(pair.streamed))
    assert sum(pair.blocks.sizes) < sum(Pair(name, streaming_device, dtype=torch.bfloat16).blocks.sizes)
    assert surestep.report(pair.streamed).graphs_captured and bool(pair.blocks.streamed) != bool(share)


@pytest.mark.parametrize("name", ["flux", "qwen-image", "sdxl"])
def test_a_graph_streams_the_blocks_itself_between_calls_that_have_none(name, streaming_device, cpu_graphs):
    pair = Pair(name, streaming_device, share=0.3, graphs=True)
    pair.agree(calls=4)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(pair.blocks, "lend", None)
        pair.agree()
    for size in ((1, *SMALL[1:]), SMALL):
        pair.agree(size, calls=1)
    assert pair.blocks.streamed and surestep.report(pair.streamed).graphs_captured


@pytest.mark.parametrize("is_fast_gpu", [False, True])
def test_only_a_gpu_that_outruns_the_host_streams_in_a_graph(
    is_fast_gpu, simulated_gpu, cpu_graphs, monkeypatch
):
    monkeypatch.setattr("surestep.runtime.executors.rewritten.outruns_host", lambda device: is_fast_gpu)
    pair = Pair("flux")
    pair.agree(calls=4)
    assert bool(surestep.report(pair.streamed).graphs_captured) == is_fast_gpu


@pytest.mark.parametrize("graphs", [False, True])
@pytest.mark.parametrize(("name", "start"), [("flux", 1), ("sdxl", 900)])
def test_the_step_cache_serves_a_streamed_model(streaming_device, cpu_graphs, name, start, graphs):
    pair, outputs = Pair(name, streaming_device, share=0, step_cache=2, graphs=graphs), []
    for model in (pair.resident, pair.streamed):
        with scope.generation():
            steps = [torch.full((2,), start * (1 - step / 10)) for step in range(8)]
            outputs.append(torch.stack([pair.case.run(model, SMALL, timestep=step) for step in steps]))
    assert torch.equal(*outputs) and "calls from the step cache" in str(surestep.report(pair.streamed))


def test_gradients_are_those_of_the_resident_model(flux):
    for model in (flux.resident, flux.streamed):
        with torch.enable_grad():
            flux.case.run(model.requires_grad_(), SMALL).square().sum().backward()
    pairs = zip(flux.resident.parameters(), flux.streamed.parameters(), strict=True)
    assert all(
        distance(ours.grad, theirs.grad) < 1e-4 for theirs, ours in pairs if theirs.grad.abs().max() > 1e-4
    )


def test_inference_mode(flux):
    with torch.inference_mode():
        flux.agree()
        flux.follow(lambda model: model.transformer_blocks[0].ff.net[2].weight.mul_(2))
    flux.agree()


def test_a_cast_and_a_trip_to_the_cpu(flux, streaming_device):
    flux.agree()
    for model in (flux.resident, flux.streamed):
        model.to("cpu", torch.bfloat16)
    assert component_of(flux.streamed).held == 0
    for model in (flux.resident, flux.streamed):
        model.to(streaming_device)
    flux.agree()
    assert component_of(flux.streamed).held > 0 and all(map(len, flux.blocks.groups))


def test_it_saves_pickles_and_copies(flux, streaming_device, tmp_path):
    expected = flux.agree()
    flux.streamed.save_pretrained(tmp_path)
    loaded = type(flux.streamed).from_pretrained(tmp_path)
    for other in (loaded, pickle.loads(pickle.dumps(flux.streamed)), copy.deepcopy(flux.streamed)):
        assert distance(flux.case.run(other.to(streaming_device), SMALL), expected) < 1e-5
    flux.agree()


@pytest.mark.parametrize("fp8", [False, True])
def test_restore_leaves_a_plain_model_on_the_cpu(streaming_device, simulated_gpu, fp8):
    pair = Pair("flux", streaming_device, fp8=fp8)
    weights, plain = list(pair.streamed.parameters()), pair.case.build()
    pair.agree()
    with pytest.warns(UserWarning, match="back on the CPU"):
        surestep.restore(pair.streamed)
    assert all(type(weight) is torch.nn.Parameter and weight.is_cpu for weight in weights)
    for ours, theirs in zip(pair.streamed.modules(), plain.modules(), strict=True):
        assert vars(ours).keys() == vars(theirs).keys() and not ours._state_dict_hooks
    assert torch.equal(pair.case.run(pair.streamed, SMALL), pair.case.run(plain, SMALL))
    assert simulated_gpu.allocated() == 0


def test_deleting_the_model_frees_its_vram_at_once(simulated_gpu):
    pair = Pair("flux")
    pair.agree()
    gc.collect()
    gc.disable()
    try:
        model = weakref.ref(pair.streamed)
        del pair
        assert model() is None and simulated_gpu.allocated() == 0
    finally:
        gc.enable()


def test_an_interrupt_at_any_step_of_a_call_leaves_the_model_right(simulated_gpu):
    case = deep("wan", 4)
    plain, model = surestep.accelerate(case.build()), case.build()
    place(model, 0.5, strict=True)
    expected = case.run(plain, SMALL)
    case.run(model, SMALL)

    def evicted():
        component_of(model).release()
        return model

    def check(model):
        assert not component_of(model).is_running
        assert torch.equal(case.run(model, SMALL), expected)

    files = tuple(f"weights/streaming/{name}" for name in ("component", "blocks", "outer"))
    assert interrupt_at_each_step(evicted, lambda model: case.run(model, SMALL), check, files) > 100
