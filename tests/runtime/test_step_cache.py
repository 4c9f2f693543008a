import copy
import gc
import pickle
import weakref
from concurrent.futures import ThreadPoolExecutor

import diffusers
import pytest
import tiny_pipelines
import torch
from deep_cache_oracle import cache_by_hooks, every
from PIL import Image
from tiny_models import CASES, TEXT_UNET, add_lora, noise, seeded, text_inputs

import surestep
from surestep.runtime.attachment import engine_of
from surestep.runtime.step_cache import schedule
from surestep.utils.metrics import distance

CLOSE, MOVED = 2e-5, 5e-4
DEEPER = {
    "block_out_channels": (32, 32, 64),
    "layers_per_block": 2,
    "down_block_types": ("CrossAttnDownBlock2D", "DownBlock2D", "CrossAttnDownBlock2D"),
    "up_block_types": ("CrossAttnUpBlock2D", "UpBlock2D", "CrossAttnUpBlock2D"),
}


class Loop:
    """The least that counts as a pipeline."""

    components = ()

    def __call__(self, *calls):
        return [call() for call in calls]


def steps_of(model, run, timesteps=(900, 600, 300, 100), **changes):
    return torch.stack(Loop()(*(lambda t=t: run(model, timestep=t, **changes) for t in timesteps)))


def draw(pipe, side=16, steps=5, **settings):
    settings |= {"num_inference_steps": steps, "generator": torch.Generator().manual_seed(0)}
    if isinstance(pipe, diffusers.DDPMPipeline):
        return torch.from_numpy(pipe(output_type="np", **settings).images)
    is_video = isinstance(pipe, diffusers.StableVideoDiffusionPipeline)
    subject = Image.radial_gradient("L").convert("RGB") if is_video else settings.pop("prompt", "a cat")
    return pipe(subject, height=side, width=side, output_type="latent", **settings)[0]


def cached_calls(model):
    return engine_of(model).stats.cached_calls


@pytest.mark.parametrize("name", ["ddpm", "sd", "sdxl", "svd"])
def test_a_stock_pipeline_gives_deepcaches_result(name, device):
    plain, fast = (getattr(tiny_pipelines, name)().to(device) for _ in range(2))
    exact = draw(plain)
    cache_by_hooks(plain.unet, every(3))
    expected = draw(plain)
    surestep.accelerate(fast, step_cache=3, strict=True)
    result = draw(fast)
    assert distance(result, expected) < 0.05 * distance(exact, expected) and distance(result, expected) < 1e-4
    assert "calls from the step cache: 3" in str(surestep.report(fast))
    assert surestep.report(fast).parts["unet"].fast_calls == 5


@pytest.mark.parametrize("depth", range(9))
@pytest.mark.parametrize("extra", ["controlnet", "adapter", "freeu"])
def test_every_cut_with_what_enters_between_the_layers(depth, extra, device):
    plain = seeded(diffusers.UNet2DConditionModel, **TEXT_UNET | DEEPER).to(device)
    # Odd sizes, at which the upsamplers are told what to make.
    sizes = [(32, 7, 10)] * 3 + [(32, 4, 5)] * 3 + [(32, 2, 3)] + [(64, 2, 3)] * 2
    changes = {}
    if extra == "controlnet":
        changes["down_block_additional_residuals"] = [noise(1, *size, seed=i) for i, size in enumerate(sizes)]
        changes["mid_block_additional_residual"] = noise(1, *sizes[-1])
    elif extra == "adapter":
        changes["down_intrablock_additional_residuals"] = [noise(1, *sizes[i]) for i in (2, 6, 8, 8)]
    else:
        plain.enable_freeu(0.9, 0.2, 1.3, 1.4)
    fast = surestep.accelerate(copy.deepcopy(plain), strict=True)

    def run(model):
        return steps_of(model, CASES["sd15"].run, (900, 500, 100), size=(1, 7, 10), **changes)

    exact = run(plain)
    cache_by_hooks(plain, every(3), depth)
    expected = run(plain)
    with schedule.planned(schedule.Plan(every(3), depth)):
        result = run(fast)
    assert distance(result, expected) < CLOSE and distance(exact, expected) > 5 * CLOSE
    assert cached_calls(fast) == 2


def test_the_deep_layers_rest_between_whole_steps():
    pipe, runs = surestep.accelerate(tiny_pipelines.sd(), step_cache=2), []
    for name in ("down_blocks.0", "down_blocks.1", "mid_block", "up_blocks.0", "up_blocks.1"):
        pipe.unet.get_submodule(name).register_forward_hook(lambda *_, name=name: runs.append(name))
    draw(pipe)
    assert [runs.count(name) for name in dict.fromkeys(runs)] == [5, 3, 3, 3, 5]


@pytest.mark.gpu
def test_our_kernels_and_graphs_do_not_overwrite_the_kept_features(launches):
    case = CASES["sd15"]
    plain = case.build("cuda")
    fast = surestep.accelerate(copy.deepcopy(plain), step_cache=3, strict=True)
    cache_by_hooks(plain, every(3))
    result, expected = (steps_of(model, case.run, range(9, 0, -1)) for model in (fast, plain))
    assert distance(result, expected) < 1e-4 and cached_calls(fast) == 6 and launches
    assert surestep.report(fast).graphs_captured == 2  # One for whole steps, and one for the others.


@pytest.mark.parametrize("place", ["up_blocks.1.resnets.1", "mid_block.resnets.0"])
def test_a_change_between_two_cached_steps_is_followed_above_the_cut_and_below(place, device, cpu_graphs):
    case = CASES["sd15"]
    plain = case.build(device)
    fast = surestep.accelerate(copy.deepcopy(plain), step_cache=6, strict=True)
    cache_by_hooks(plain, every(6))

    def run(model, timestep):
        if timestep == 4:  # By then the cached steps have been replayed twice.
            model.get_submodule(place).output_scale_factor = 3.0
        return case.run(model, timestep=timestep)

    result, expected = (steps_of(model, run, range(9, 0, -1)) for model in (fast, plain))
    assert all(distance(*pair) < 1e-4 for pair in zip(result, expected, strict=True))
    assert distance(expected[6], expected[4]) > 1e-2


@pytest.mark.parametrize("nets", [1, 2])
def test_controlnets_are_cut_too_at_no_further_cost_in_quality(nets, device):
    def build():
        pipe = tiny_pipelines.sd()
        settings = {"conditioning_embedding_out_channels": (8, 16)}
        controlnets = [
            seeded(diffusers.ControlNetModel.from_unet, pipe.unet, **settings) for _ in range(nets)
        ]
        both = diffusers.StableDiffusionControlNetPipeline(
            **pipe.components, controlnet=controlnets, requires_safety_checker=False
        )
        both.set_progress_bar_config(disable=True)
        return both.to(device)

    plain, fast = build(), surestep.accelerate(build(), step_cache=3, strict=True)
    settings = {"image": [noise(1, 3, 16, 16).sigmoid()] * nets, "control_guidance_end": 0.5}
    exact = draw(plain, **settings)
    cache_by_hooks(plain.unet, every(3))
    expected = draw(plain, **settings)
    assert distance(draw(fast, **settings), expected) < CLOSE < MOVED < distance(exact, expected)
    assert [cached_calls(net) for net in fast.controlnet.nets] == [3] * nets


@pytest.mark.parametrize("name", ["sd", "svd", "sd3"])
def test_no_generation_draws_on_an_earlier_one(name, device):
    def build():
        return surestep.accelerate(getattr(tiny_pipelines, name)().to(device), step_cache=3)

    def abort(pipe, step, timestep, tensors):
        if step == 1:
            raise KeyboardInterrupt
        return tensors

    used, fresh = build(), draw(build())
    with pytest.raises(KeyboardInterrupt) as held:
        draw(used, callback_on_step_end=abort)
    assert torch.equal(draw(used), fresh) and held
    draw(used, side=24, steps=4)
    assert torch.equal(draw(used), fresh)


def test_a_pipeline_that_shares_the_unet_starts_afresh_where_another_broke_off():
    def redraw(pipe):
        other = diffusers.StableDiffusionImg2ImgPipeline(**pipe.components, requires_safety_checker=False)
        settings = {"strength": 0.6, "num_inference_steps": 5, "output_type": "pt"}
        return other("a cat", noise(1, 3, 16, 16).sigmoid(), generator=torch.manual_seed(0), **settings)[0]

    def interrupt(pipe, step, timestep, tensors):
        pipe._interrupt = step == 1
        return tensors

    used, fresh = (surestep.accelerate(tiny_pipelines.sd(), step_cache=3) for _ in range(2))
    draw(used, callback_on_step_end=interrupt)
    with torch.random.fork_rng(devices=[]):
        assert torch.equal(redraw(used), redraw(fresh)) and cached_calls(fresh.unet) == 2


def test_the_features_are_freed_with_the_generation(monkeypatch):
    made, strategy_for = [], schedule.strategy_for

    def watch(*args):
        made.append(weakref.ref(strategy := strategy_for(*args)))
        return strategy

    monkeypatch.setattr(schedule, "strategy_for", watch)
    pipe = surestep.accelerate(tiny_pipelines.sd(), step_cache=3)
    gc.disable()
    try:
        draw(pipe)
        assert [strategy() for strategy in made] == [None]
    finally:
        gc.enable()


def test_threads_keep_their_own_features():
    case = CASES["sd15"]
    unet = surestep.accelerate(case.build(), step_cache=2, strict=True)

    def run(seed):
        with torch.no_grad():
            return steps_of(unet, case.run, sample=noise(2, 4, 8, 12, seed=seed))

    with ThreadPoolExecutor(3) as pool:
        together = list(pool.map(run, range(3)))
    assert all(distance(result, run(seed)) < CLOSE for seed, result in enumerate(together))
    assert cached_calls(unet) == 12


@pytest.mark.parametrize(
    ("calls", "reused"),
    [
        pytest.param([(9, "a"), (9, "b"), (8, "a"), (8, "b")], [2, 3], id="guidance in two calls"),
        pytest.param([(9, "a"), (9, "b"), (8, "b"), (7, "b")], [3], id="one of them dropped"),
        pytest.param(
            [(9, "a"), (9, "b"), (8, "a"), (7, "a"), (6, "a"), (5, "a"), (5, "b")], [2, 3, 5], id="stale"
        ),
        pytest.param([(9, "a"), (8, "half"), (7, "half")], [2], id="guidance switched off"),
        pytest.param([(9, "a"), (8, "a"), (9, "a"), (8, "a")], [1, 3], id="a second pass"),
        pytest.param([(1, "a"), (2, "a"), (3, "a"), (4, "a")], [1, 2], id="rising timesteps"),
    ],
)
def test_a_call_draws_only_on_its_own_kind(calls, reused):
    unet = surestep.accelerate(CASES["sd15"].build(), step_cache=3, strict=True)

    def call(timestep, kind):
        before, inputs = cached_calls(unet), text_inputs(1 if kind == "half" else 2, 4, 4)
        inputs["encoder_hidden_states"] += kind == "b"
        unet(**inputs | {"timestep": timestep})
        return cached_calls(unet) - before

    counts = Loop()(*(lambda pair=pair: call(*pair) for pair in calls))
    assert [index for index, count in enumerate(counts) if count] == reused


@pytest.mark.parametrize("change", ["lora", "autocast", "sequential offload", "group offload"])
def test_it_goes_with(change):
    case, settings = CASES["sd15"], {}
    plain = case.build()
    if change == "lora":
        add_lora(plain)
        settings["cross_attention_kwargs"] = {"scale": 0.3}
    fast = surestep.accelerate(copy.deepcopy(plain), step_cache=3)
    cache_by_hooks(plain, every(3))
    if change == "group offload":
        fast.enable_group_offload(torch.device("cpu"), num_blocks_per_group=1)
    elif change == "sequential offload":
        pytest.importorskip("accelerate").cpu_offload(fast, torch.device("cpu"))

    def run(model, timestep):
        with torch.autocast("cpu", enabled=change == "autocast"):
            return model(**text_inputs(2, 8, 8) | settings | {"timestep": timestep}).sample

    assert distance(steps_of(fast, run), steps_of(plain, run)) < (2e-2 if change == "autocast" else CLOSE)
    assert cached_calls(fast) == 2


def test_an_overflow_is_rescued_with_the_cache_on():
    case = CASES["sd15"]
    half = case.build(dtype=torch.float16)
    half.down_blocks[1].resnets[0].conv1.weight *= 2e5
    plain = copy.deepcopy(half).float()
    cache_by_hooks(plain, every(3))
    surestep.accelerate(half, step_cache=3)
    with pytest.warns(UserWarning, match="fp32"):
        result = steps_of(half, case.run)
    assert distance(result, steps_of(plain, case.run)) < 3e-3 and cached_calls(half) == 2


@pytest.mark.parametrize("cause", ["outside a pipeline", "up_blocks.1, which is ignored", "SkipDownBlock2D"])
def test_where_it_cannot_work_the_result_is_exact_and_the_report_says_why(cause):
    case = CASES["ddpm"]
    if cause == "SkipDownBlock2D":
        blocks = {"down_block_types": (cause,) * 2, "up_block_types": ("SkipUpBlock2D",) * 2}
        case = case._replace(settings=case.settings | blocks)
    ignored = ["up_blocks.1"] * ("ignored" in cause)
    fast = surestep.accelerate(case.build(), step_cache=2, ignore=ignored)

    def run(model):
        if cause == "outside a pipeline":
            return torch.stack([case.run(model, timestep=timestep) for timestep in (9, 5)])
        return steps_of(model, case.run)

    assert distance(run(fast), run(case.build())) < CLOSE
    assert cause in str(surestep.report(fast))
    with pytest.raises(surestep.SurestepError, match="no step cache"):
        run(surestep.accelerate(fast, step_cache=2, ignore=ignored, strict=True))


@pytest.mark.parametrize(
    "undo", [surestep.accelerate, surestep.restore, lambda p: surestep.accelerate(p, step_cache=1)]
)
def test_switching_it_off_brings_the_exact_image_back(undo):
    exact, pipe = draw(tiny_pipelines.sd()), surestep.accelerate(tiny_pipelines.sd(), step_cache=3)
    assert distance(draw(pipe), exact) > MOVED
    assert distance(draw(undo(pipe)), exact) < CLOSE


def test_it_warns_where_there_is_nothing_to_cache():
    with pytest.warns(UserWarning, match="step_cache has no effect"):
        surestep.accelerate(tiny_pipelines.sd(), step_cache=2, ignore="unet")


def test_a_pickled_model_keeps_the_option():
    pipe = surestep.accelerate(tiny_pipelines.sd(), step_cache=3)
    expected = draw(pipe)
    pipe.unet = pickle.loads(pickle.dumps(pipe.unet))
    assert distance(draw(pipe), expected) < CLOSE and cached_calls(pipe.unet) == 3


def test_calls_that_need_gradients_run_whole():
    unet = surestep.accelerate(CASES["sd15"].build(), step_cache=2, strict=True)
    with torch.enable_grad():
        outputs = steps_of(unet, CASES["sd15"].run)
    assert outputs.requires_grad and cached_calls(unet) == 0
