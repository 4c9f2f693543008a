"""Models with no rewrites, whose repeated blocks go through torch.compile."""

import copy
import gc
import logging
import os
import pickle
import shutil
import weakref

import diffusers
import pytest
import torch
from diffusers.models.transformers import transformer_ovis_image
from peft import LoraConfig, inject_adapter_in_model
from tiny_loras import pipeline_of
from tiny_models import CASES, flux_inputs, noise, seeded
from torch import nn

import surestep
from surestep.runtime.executors import block_compiler, compiled
from surestep.runtime.step_cache import scope
from surestep.utils import torch_private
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
        self.dynamic_runs = 0

    def __call__(self, graph, inputs):
        self.graphs += 1
        is_dynamic = any(isinstance(value, torch.SymInt) for value in inputs)

        def run(*args):
            self.runs += 1
            self.dynamic_runs += is_dynamic
            return self.spoil(graph(*args))

        return run


@pytest.fixture(autouse=True)
def fresh_compiler():
    torch.compiler.reset()
    block_compiler._compiled.cache_clear()
    yield
    block_compiler._compiled.cache_clear()


@pytest.fixture
def tracer(monkeypatch):
    monkeypatch.setattr(torch_private, "inductor", tracer := Tracer())
    return tracer


def twins(**options):
    return seeded(Stack), surestep.accelerate(seeded(Stack), **options)


def test_inductor_compiles_once_for_the_first_size_and_once_for_the_others(device):
    from torch._dynamo.utils import counters

    if device.type == "cpu" and not shutil.which(os.environ.get("CXX", "g++")):
        pytest.skip("compiling for a CPU needs a C++ compiler")
    plain, fast = (model.to(device) for model in twins(strict=True))
    before, random_state = counters["stats"]["unique_graphs"], torch.get_rng_state()
    for shape in ((2, 8, 8), (3, 11, 8), (4, 7, 8)):  # The first length is the width, by chance.
        x = noise(*shape).to(device)
        assert distance(fast(x), plain(x)) < 1e-5
    report = surestep.report(fast)
    assert counters["stats"]["unique_graphs"] == before + 2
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


def test_the_first_size_keeps_its_static_graph(tracer):
    plain, fast = twins(strict=True)
    for length, dynamic_runs in [(5, 0), (5, 0), (7, 3), (9, 6), (5, 6)]:
        x = noise(2, length, 8)
        assert torch.equal(fast(x), plain(x)) and tracer.dynamic_runs == dynamic_runs
    assert tracer.graphs == 2


def test_the_dynamic_graph_is_checked_too(tracer):
    (plain, fast), x = twins(), noise(2, 7, 8)
    fast(noise(2, 5, 8))
    tracer.spoil = lambda outputs: [1.1 * output for output in outputs]
    with pytest.warns(UserWarning, match="differs from eager"):
        assert torch.equal(fast(x), plain(x))


def test_the_check_of_strided_arguments_needs_no_graph_of_its_own(tracer, monkeypatch):
    monkeypatch.setattr(
        Block, "forward", lambda block, x, notes: block.layer(x) + notes[0] * notes[1] + notes[2]
    )
    (plain, fast), x, row = twins(strict=True), noise(2, 5, 8), noise(2, 1, 16)[..., 8:]
    notes = row, row, noise(8).expand(2, 5, 8)
    assert torch.equal(fast(x, notes), plain(x, notes)) and (tracer.graphs, tracer.runs) == (1, 3)


def test_a_block_with_a_graph_break_is_compiled_in_pieces(tracer, monkeypatch):
    def forward(block, x, notes):
        x += block.layer(x)
        return block.norm(x).sin() if x.sum() > 0 else block.norm(x).cos()

    monkeypatch.setattr(Block, "forward", forward)
    (plain, fast), x = twins(strict=True), noise(2, 5, 8)
    assert torch.equal(fast(x), plain(x)) and tracer.runs == 6


def test_a_setting_that_keeps_changing_stays_compiled(tracer):
    (plain, fast), x = twins(strict=True), noise(2, 5, 8)
    with torch._dynamo.config.patch(recompile_limit=3):
        for gain in (0.1, 0.2, 0.3, 0.4, 0.5):
            for block in (*plain.blocks, *fast.blocks):
                block.gain = gain
            assert distance(fast(x), plain(x)) < 1e-6
    assert tracer.runs == 15


def test_sizes_that_exhaust_the_recompilation_limit_stay_compiled(tracer):
    plain, fast = twins(strict=True)
    with torch._dynamo.config.patch(recompile_limit=1):
        for shape in ((2, 5, 8), (2, 7, 8), (3, 7, 8), (4, 9, 8)):
            assert torch.equal(fast(noise(*shape)), plain(noise(*shape)))
    assert (tracer.graphs, tracer.runs) == (3, 12)


def test_a_steady_call_never_reads_the_whole_model_before_its_first_block(tracer, monkeypatch):
    fast, x = surestep.accelerate(seeded(Stack), strict=True), noise(2, 5, 8)
    fast(x)
    monkeypatch.setattr(compiled.Compiled, "prepare", lambda *_: pytest.fail("it was prepared again"))
    fast(x)
    assert tracer.runs == 6


@pytest.mark.parametrize(("level", "notices"), [(logging.NOTSET, 1), (logging.ERROR, 0)])
def test_it_says_once_that_it_is_compiling(level, notices, tracer, caplog):
    compiled._announce.cache_clear()
    caplog.set_level(level, "surestep")
    caplog.handler.setLevel(logging.NOTSET)
    _, fast = twins()
    for length in (5, 5, 7):
        fast(noise(2, length, 8))
    assert caplog.text.count("compiling the blocks of Stack") == notices


def test_a_class_that_stops_compiling_runs_eagerly(tracer, monkeypatch):
    plain, fast = twins()
    fast(noise(2, 5, 8))
    monkeypatch.setattr(Tracer, "__call__", lambda *_: 1 / 0)
    with pytest.warns(UserWarning, match="failed to compile"):
        assert torch.equal(fast(noise(1, 5, 8)), plain(noise(1, 5, 8)))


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
    fast.blocks[1].compile(backend="eager")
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


UNDECLARED = {
    "sana": (
        diffusers.SanaTransformer2DModel,
        {
            "in_channels": 4,
            "out_channels": 4,
            "num_attention_heads": 2,
            "attention_head_dim": 4,
            "num_cross_attention_heads": 2,
            "cross_attention_head_dim": 4,
            "cross_attention_dim": 8,
            "caption_channels": 8,
        },
        2,
    ),
    "pixart": (
        diffusers.PixArtTransformer2DModel,
        {
            "sample_size": 8,
            "num_attention_heads": 2,
            "attention_head_dim": 4,
            "cross_attention_dim": 8,
            "caption_channels": 8,
        },
        2,
    ),
    "lumina2": (
        diffusers.Lumina2Transformer2DModel,
        {
            "in_channels": 4,
            "hidden_size": 24,
            "num_refiner_layers": 1,
            "num_attention_heads": 2,
            "num_kv_heads": 1,
            "multiple_of": 8,
            "axes_dim_rope": (4, 4, 4),
            "cap_feat_dim": 8,
        },
        4,
    ),
}


@pytest.mark.parametrize("name", UNDECLARED)
def test_blocks_that_a_class_does_not_declare_are_compiled_and_cached(name, tracer, device):
    cls, settings, blocks = UNDECLARED[name]
    plain = seeded(cls, num_layers=2, **settings).to(device)
    fast = surestep.accelerate(copy.deepcopy(plain), step_cache=2, graphs=False, strict=True)
    latents, prompt = noise(2, 4, 4, 6).to(device), noise(2, 5, 8).to(device)
    mask = (torch.arange(5) < torch.tensor([[5], [3]])).to(device, torch.int64)

    def step(model, time):
        timestep = torch.full((2,), time, device=device)
        return model(latents, timestep=timestep, encoder_hidden_states=prompt, encoder_attention_mask=mask)[0]

    with scope.generation():
        outputs = [step(fast, time) for time in (0.9, 0.8, 0.7)]
    assert distance(outputs[0], step(plain, 0.9)) < 1e-5 and distance(outputs[2], step(plain, 0.7)) < 1e-5
    report = surestep.report(fast)
    assert (report.blocks_fast, tracer.runs, tracer.dynamic_runs) == (blocks, 2 * blocks, 0)
    assert not report.fallbacks and "calls from the step cache: 1" in str(report)


@pytest.mark.parametrize(
    ("name", "cls"),
    [
        ("sana", diffusers.SanaPipeline),
        ("pixart", diffusers.PixArtSigmaPipeline),
        ("lumina2", diffusers.Lumina2Pipeline),
    ],
)
def test_a_whole_pipeline_with_padded_prompts_and_cfg(name, cls, tracer, device, caplog, cpu_graphs):
    def generate(pipe):
        prompts = {"negative_prompt": None}
        for prefix, words in (("", [[5], [3]]), ("negative_", [[1], [2]])):
            prompts[f"{prefix}prompt_embeds"] = noise(2, 5, 8, seed=len(prefix)).to(device)
            prompts[f"{prefix}prompt_attention_mask"] = (torch.arange(5) < torch.tensor(words)).to(
                device, torch.int64
            )
        if name != "lumina2":
            prompts["use_resolution_binning"] = False
        settings = {"height": 64, "width": 64, "num_inference_steps": 2, "output_type": "latent"}
        pipe.set_progress_bar_config(disable=True)
        return pipe(**prompts, **settings, generator=torch.Generator().manual_seed(0)).images

    model_cls, settings, blocks = UNDECLARED[name]
    scheduler = diffusers.FlowMatchEulerDiscreteScheduler if name == "lumina2" else diffusers.DDIMScheduler
    plain = pipeline_of(
        cls, scheduler=scheduler(), transformer=seeded(model_cls, num_layers=2, **settings)
    ).to(device)
    fast = surestep.accelerate(copy.deepcopy(plain), strict=True)
    compiled._announce.cache_clear()
    for _ in range(2):
        assert distance(generate(fast), generate(plain)) < 1e-5
    report = surestep.report(fast)
    assert (report.blocks_fast, report.plain_calls, report.fallbacks) == (blocks, 0, [])
    assert report.graphs_captured and blocks <= tracer.runs < blocks * report.fast_calls
    assert f"compiling the blocks of {model_cls.__name__}" in caplog.text


def test_a_third_lora_scale_compiles_nothing(tracer):
    plain, x = seeded(Stack), noise(2, 5, 8)
    inject_adapter_in_model(LoraConfig(r=2, target_modules=["layer"], init_lora_weights=False), plain).eval()
    fast, outputs = surestep.accelerate(copy.deepcopy(plain), strict=True), []
    for scale in (1.0, 0.5, 0.3, 0.2):
        for block in (*plain.blocks, *fast.blocks):
            block.layer.set_scale("default", scale)
        outputs.append(plain(x))
        assert distance(fast(x), outputs[-1]) < 1e-6
    assert (tracer.graphs, tracer.runs) == (2, 12) and distance(outputs[3], outputs[2]) > 1e-3
