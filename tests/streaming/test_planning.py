"""Which weights are on the GPU, and when the others are copied."""

import copy
import ctypes
import re
import sys
import weakref
from itertools import pairwise
from pathlib import Path

import diffusers
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from seeding import seeded
from tiny_generations import latents_of
from tiny_models import CASES
from tiny_pipelines import draw
from tiny_streaming import SMALL, Pair, component_of, deep, deep_flux, deep_wan, place

import surestep
from surestep.utils.sizes import parse_size
from surestep.weights.streaming import gpu
from surestep.weights.streaming.spread import SLOTS, spread
from surestep.weights.tensor import QuantizedWeight

MIB = 2**20
FLUX_BLOCKS = [648 * MIB] * 19 + [270 * MIB] * 38


@settings(derandomize=True, max_examples=100, database=None)
@given(st.lists(st.integers(1, 1000), max_size=40), st.integers(0, 20_000), st.integers(0, 5000))
def test_a_spread_fits_and_more_room_only_adds_blocks(sizes, room, more):
    plan = spread(sizes, room)
    streamed = [size for index, size in enumerate(sizes) if index not in plan.resident]
    assert plan.nbytes == sum(sizes) - sum(streamed) + SLOTS * plan.slot and plan.slot == max(
        streamed, default=0
    )
    assert plan.nbytes <= max(room, spread(sizes, 0).nbytes)
    assert plan.resident <= spread(sizes, room + more).resident


@pytest.mark.parametrize("gib", [14, 17, 19, 21])
def test_the_bytes_to_copy_are_spread_evenly_over_a_step(gib):
    plan = spread(FLUX_BLOCKS, gib * 2**30)
    copied = [size * (index not in plan.resident) for index, size in enumerate(FLUX_BLOCKS)]
    assert gib * 2**30 - plan.nbytes < max(FLUX_BLOCKS)
    for count in range(len(copied)):
        assert abs(sum(copied[:count]) - sum(copied) * count / len(copied)) < SLOTS * max(FLUX_BLOCKS)


def test_the_simulated_gpu_shows_a_read_before_arrival_and_after_eviction(simulated_gpu):
    memory, host = simulated_gpu.empty(4), torch.ones(1)
    event = simulated_gpu.upload(memory, host.view(torch.uint8))
    assert memory.view(torch.float32).isnan().all()
    simulated_gpu.wait(event)
    assert memory.view(torch.float32).item() == 1
    stale = torch.frombuffer((ctypes.c_float * 1).from_address(memory.data_ptr()), dtype=torch.float32)
    del memory
    assert stale.isnan().all()


def test_a_model_that_did_not_wait_for_its_weights_would_fail(simulated_gpu, monkeypatch):
    pair = Pair("flux")
    pair.agree()
    monkeypatch.setattr(simulated_gpu, "wait", lambda event: None)
    with pytest.raises(surestep.SurestepError, match="NaN"):
        pair.agree()


def test_each_streamed_block_is_copied_once_a_step_and_two_blocks_ahead(simulated_gpu):
    pair = Pair("flux", share=0.4)
    pair.agree(calls=3)
    simulated_gpu.log.clear()
    pair.agree(calls=2)
    indices = {group.host.data_ptr(): index for index, group in enumerate(pair.blocks.groups)}
    log, order = [(what, indices[address]) for what, address in simulated_gpu.log], pair.blocks.streamed * 3
    assert 3 <= len(pair.blocks.streamed) < len(pair.blocks.groups) - 1
    # The first two of a step were started in the step before.
    expected = [
        each for i in range(len(order) * 2 // 3) for each in (("wait", order[i]), ("upload", order[i + 2]))
    ]
    assert log == expected


def test_blocks_that_run_in_another_order_than_they_are_declared_are_copied_once(simulated_gpu):
    pair = Pair("flux", share=0)
    for model in (pair.resident, pair.streamed):
        model.transformer_blocks = torch.nn.ModuleList(model.transformer_blocks[::-1])
    pair.agree()
    before = simulated_gpu.uploaded
    pair.agree(calls=1)
    assert simulated_gpu.uploaded - before == sum(pair.blocks.sizes[index] for index in pair.blocks.streamed)


def with_activations(pair, gpu, bytes_per_token):
    def work(layer, inputs):
        gpu.work(bytes_per_token * inputs[0].shape[1])

    pair.streamed.proj_out.register_forward_pre_hook(work)
    gpu.size = component_of(pair.streamed).planner.budget


def test_a_larger_size_evicts_more_and_a_smaller_one_takes_the_room_back(simulated_gpu):
    pair, resident = Pair("flux", share=0.9, strict=False), []
    with_activations(pair, simulated_gpu, max(pair.blocks.sizes) // 16)
    for side in (4, 8, 4):
        pair.agree((2, side, side), calls=3)
        resident.append(len(pair.blocks.groups) - len(pair.blocks.streamed))
    assert resident[0] == resident[2] > resident[1] > 0
    assert not any("memory" in reason for *_, reason in surestep.report(pair.streamed).fallbacks)


def test_a_call_that_runs_out_of_memory_is_given_more_room_from_then_on(simulated_gpu):
    pair, attempts = Pair("flux", share=0.9, strict=False), []
    pair.agree()
    with_activations(pair, simulated_gpu, max(pair.blocks.sizes) // 4)
    pair.streamed.x_embedder.register_forward_pre_hook(lambda *_: attempts.append(None))
    pair.agree(calls=4)
    assert len(attempts) == 5 and 0 < len(pair.blocks.streamed) < len(pair.blocks.groups)


def test_what_other_code_allocates_is_made_room_for(simulated_gpu):
    pair = Pair("flux", share=0.8)
    pair.agree()
    theirs = simulated_gpu.empty(3 * max(pair.blocks.sizes))
    pair.agree(calls=1)
    assert simulated_gpu.reserved() <= component_of(pair.streamed).planner.budget > theirs.nbytes


@pytest.mark.parametrize("share", [0.05, 0.6, 1.1])
@pytest.mark.parametrize("build", [deep_flux, deep_wan])
def test_a_pipeline_keeps_its_images_and_its_budget(streaming_device, simulated_gpu, build, share):
    def generate(pipe):
        generator = torch.Generator().manual_seed(0)
        frames = {"num_frames": 5} if build is deep_wan else {}
        return pipe(
            "a cat",
            height=16,
            width=16,
            num_inference_steps=4,
            max_sequence_length=8,
            generator=generator,
            output_type="pt",
            **frames,
        )[0]

    pipe = build()
    expected = generate(surestep.accelerate(copy.deepcopy(pipe), graphs=False).to(streaming_device))
    place(pipe, share, strict=True, graphs=False)
    assert pipe.device == streaming_device
    assert torch.equal(generate(pipe), expected) and torch.equal(generate(pipe), expected)
    before = simulated_gpu.uploaded
    assert torch.equal(generate(pipe), expected)
    assert simulated_gpu.peak <= component_of(pipe.transformer).planner.budget
    assert streaming_device.type == "cuda" or (simulated_gpu.uploaded == before) == (share > 1)


def test_a_text_encoder_streams_through_the_free_room_and_evicts_no_more(simulated_gpu):
    pipe = place(deep_flux(), 0.5)
    denoiser, encoder = map(component_of, (pipe.transformer, pipe.text_encoder_2))
    denoiser.planner.budget = int(1.02 * (denoiser.total + encoder.least))
    for _ in range(2):
        latents_of(pipe, steps=2)
    pipe.text_encoder_2(torch.zeros(1, 512, dtype=torch.long))
    assert denoiser.held == denoiser.total and encoder.blocks.streamed and encoder.held


def test_the_second_expert_takes_the_place_of_the_first(simulated_gpu):
    pipe = place(deep_wan(), 0.5)
    first, second = map(component_of, (pipe.transformer, pipe.transformer_2))
    first.planner.budget, held = int(1.3 * first.total), []

    def note(pipe, step, timestep, tensors):
        held.append((first.held, second.held))
        return tensors

    for _ in range(2):
        pipe(
            "a",
            height=16,
            width=16,
            num_frames=1,
            num_inference_steps=12,
            max_sequence_length=8,
            output_type="latent",
            callback_on_step_end=note,
        )
    assert held[12][0] == first.total and held[-1][1] == second.total and 0 < held[-1][0] < 0.3 * first.total


def test_a_controlnet_and_its_denoiser_share_the_room(simulated_gpu):
    base = deep_flux()
    config = {k: v for k, v in base.transformer.config.items() if k not in ("out_channels",) and k[0] != "_"}
    controlnet = seeded(diffusers.FluxControlNetModel, **config | {"num_layers": 2})
    for weight in controlnet.parameters():
        weight.add_(0.02)
    pipe, copied = diffusers.FluxControlNetPipeline(**base.components, controlnet=controlnet), []
    pipe.set_progress_bar_config(disable=True)

    def note(pipe, step, timestep, tensors):
        copied.append(simulated_gpu.uploaded)
        return tensors

    def generate(pipe):
        image = torch.rand(1, 3, 16, 16, generator=torch.Generator().manual_seed(0))
        torch.manual_seed(0)
        return pipe(
            "a cat",
            control_image=image,
            height=16,
            width=16,
            num_inference_steps=6,
            max_sequence_length=8,
            output_type="latent",
            callback_on_step_end=note,
        )[0]

    expected = generate(surestep.accelerate(copy.deepcopy(pipe)))
    both = [component_of(model) for model in (place(pipe, 0.5, strict=True).transformer, pipe.controlnet)]
    both[0].planner.budget = int(0.85 * sum(own.total for own in both))
    assert torch.equal(generate(pipe), expected)
    blocks = [own.blocks for own in both]
    assert all(0 < len(own.streamed) < len(own.groups) for own in blocks)
    each_step = sum(own.sizes[index] for own in blocks for index in own.streamed)
    assert [after - before for before, after in pairwise(copied[-3:])] == [each_step] * 2


def test_the_report_shows_where_the_vram_goes(simulated_gpu):
    pipe = place(deep_flux(), 0.5, ignore="vae")
    latents_of(pipe, steps=2)
    text, blocks = str(surestep.report(pipe)), component_of(pipe.transformer).blocks
    assert "VRAM: a budget of" in text and "vae: stays on the GPU" in text
    assert f"{12 - len(blocks.streamed)} of 12 blocks are resident" in text


def test_without_pinned_memory_it_goes_on_and_says_so(simulated_gpu):
    simulated_gpu.can_pin = False
    with pytest.warns(UserWarning, match="could not be pinned"):
        pair = Pair("flux")
    pair.agree()
    assert "not pinned" in str(surestep.report(pair.streamed))


def test_the_host_holds_each_weight_once(simulated_gpu):
    model = deep("flux").build()
    before = [weakref.ref(weight.untyped_storage()) for weight in model.parameters()]
    component = component_of(place(model, 0.5))
    assert not any(storage() for storage in before)
    padding = 512 * len(before)
    assert component.total <= sum(weight.nbytes for weight in model.parameters()) + padding


def test_a_budget_that_cannot_work_is_refused_with_the_least_that_does(simulated_gpu):
    pipe = deep_flux()
    with pytest.raises(surestep.SurestepError, match=r"too little: this needs at least") as refusal:
        surestep.accelerate(pipe, vram=1000)
    assert all(type(weight) is torch.nn.Parameter for weight in pipe.transformer.parameters())
    draw(surestep.accelerate(pipe, vram=re.search(r"at least (\S+ .iB)", str(refusal.value))[1]))
    assert surestep.report(pipe).parts["transformer"].fast_calls == 2


def test_auto_takes_what_is_free(simulated_gpu):
    case = deep("flux")
    model = case.build()
    simulated_gpu.size = sum(weight.nbytes for weight in model.parameters())
    surestep.accelerate(model, vram="auto")
    for _ in range(2):
        case.run(model, SMALL)
    assert 0.8 * simulated_gpu.size < simulated_gpu.peak <= simulated_gpu.size


@pytest.mark.parametrize("vram", ["lots", "22", "", 0, -1, 2.5, True, "-1GiB"])
def test_a_budget_that_is_no_size_is_refused(vram):
    with pytest.raises(surestep.SurestepError, match="vram must be"):
        surestep.accelerate(torch.nn.Linear(1, 1), vram=vram)


def test_sizes_are_read_as_people_write_them():
    sizes = {"22GiB": 22 * 2**30, " 1.5 gib ": 3 * 2**29, "24GB": 24 * 10**9, "512MiB": 2**29, "7 B": 7}
    assert {text: parse_size(text) for text in sizes} == sizes


def test_with_no_gpu_it_does_nothing(monkeypatch):
    monkeypatch.setattr(gpu, "default_gpu", lambda: None)
    model = surestep.accelerate(deep("flux", 1).build(), vram="1MiB", strict=True)
    assert all(type(weight) is torch.nn.Parameter for weight in model.parameters())


def test_when_surestep_is_disabled_diffusers_places_the_pipeline(monkeypatch):
    pipe, offloaded = deep_flux(), []
    monkeypatch.setenv("SURESTEP_DISABLE", "1")
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(torch.cuda, "current_device", lambda: 1)
    monkeypatch.setattr(type(pipe), "enable_model_cpu_offload", lambda _, gpu_id: offloaded.append(gpu_id))
    assert surestep.accelerate(pipe, vram="auto") is pipe and offloaded == [1]


def test_diffusers_own_offloading_is_refused(simulated_gpu):
    model = deep("flux", 1).build()
    model.enable_group_offload(torch.device("cpu"), num_blocks_per_group=1)
    with pytest.raises(surestep.SurestepError, match="offloaded by diffusers"):
        surestep.accelerate(model, vram="auto")


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
def test_exact_weights_stay_in_the_checkpoints_file_while_their_8_bit_forms_stream(simulated_gpu, tmp_path):
    """The system can drop those pages, so only the 8-bit forms take RAM."""
    saved = CASES["flux"].build()
    saved.save_pretrained(tmp_path)
    model = place(type(saved).from_pretrained(tmp_path), 0.5, quantize="fp8")
    CASES["flux"].run(model)
    maps = (
        line.split()[0] for line in Path("/proc/self/maps").read_text().splitlines() if str(tmp_path) in line
    )
    mapped = [range(*(int(end, 16) for end in span.split("-"))) for span in maps]
    exact = [weight.stored.original for weight in model.parameters() if type(weight) is QuantizedWeight]
    assert exact and all(any(each.data_ptr() in span for span in mapped) for each in exact)
