"""What every registered model must do. A new family is tested here as soon as it has a tiny case."""

import copy
import inspect
import pickle
import pkgutil
import sys

import pytest
import torch
from tiny_models import CASES, Twins, add_lora, first_cases
from tiny_text_encoders import PARTS, build_text_encoder

import surestep
from surestep.models import registry, spec_for
from surestep.runtime import quantizing
from surestep.runtime.attachment import engine_of, models_in
from surestep.runtime.executors.lora_scale import applies_lora_scale
from surestep.runtime.step_cache import scope
from surestep.utils.arguments import map_tensors
from surestep.utils.metrics import distance
from surestep.weights.quantize import is_quantized

pytestmark = pytest.mark.usefixtures("cpu_graphs")
SMALL = (2, 4, 4)


def spec_of(name):
    """None for a VAE whose halves have the specs."""
    return registry.spec_of_class(CASES[name].cls)


FIRST = first_cases()
DENOISERS = [name for name in FIRST if spec_of(name) and spec_of(name).is_denoiser]
MASKED = ("chroma", "qwen-image", "qwen-image-controlnet")
GRAPHED = [name for name in DENOISERS if spec_of(name).graph_limit]


@pytest.mark.diffusers("0.38")
def test_every_spec_has_a_tiny_case():
    built = [CASES[name].build("meta") for name in FIRST] + list(map(build_text_encoder, PARTS))
    covered = {spec_for(model).cls.__name__ for each in built for model in models_in(each).values()}
    assert {entry.class_name for entry in registry.ENTRIES} <= covered


@pytest.mark.diffusers("0.37")  # AnimateDiff's forward takes a scale in 0.36, and ignores it.
@pytest.mark.parametrize("name", DENOISERS)
def test_a_spec_names_its_forwards_own_arguments(name):
    spec = spec_of(name)
    parameters = inspect.signature(spec.cls.forward).parameters
    *named, shared = spec.inputs
    assert spec.inputs.latents and spec.inputs.timestep
    assert {*named, *shared} - {""} <= parameters.keys()
    scale_args = [name for name in parameters if name.endswith("attention_kwargs")]
    takes_loras = hasattr(spec.cls, "add_adapter")
    argument = spec.lora_scale_arg if applies_lora_scale(spec.cls) else None
    assert [argument] == (scale_args if scale_args and takes_loras else [None])
    assert spec.parallel != "sequence" or spec.token_plan.output or spec.cls._cp_plan


@pytest.mark.parametrize("name", FIRST)
def test_a_graph_follows_its_inputs(name, device):
    twins = Twins(name, device)
    before = twins.agree(SMALL, calls=2)
    key, latents = next(iter(twins.case.inputs(*SMALL).items()))
    assert distance(twins.agree(SMALL, **{key: map_tensors(torch.neg, latents)}), before) > 1e-3
    assert (twins.report.graphs_captured, twins.report.fallbacks) == (name in GRAPHED, [])


@pytest.mark.parametrize(
    "name",
    [name for name in DENOISERS if spec_of(name).lora_scale_arg and applies_lora_scale(CASES[name].cls)],
)
def test_the_lora_scale_is_followed_by_one_graph(name, device):
    twins, argument = Twins(name, device), spec_of(name).lora_scale_arg
    for model in (twins.plain, twins.fast):
        add_lora(model)
    first, *others = (twins.agree(SMALL, **{argument: {"scale": scale}}) for scale in (1.0, 0.5, 0.0, 2.0))
    assert all(distance(other, first) > 10 * twins.tolerance for other in others)
    assert (twins.report.graphs_captured, twins.report.fallbacks) == (name in GRAPHED, [])


@pytest.mark.parametrize("name", [name for name in DENOISERS if spec_of(name).inputs.prompt])
def test_fp8_quantizes_layers_and_stays_near_the_exact_result(name, monkeypatch):
    monkeypatch.setattr(quantizing, "has_fp8_matmuls", lambda *_: True)
    twins = Twins(name, fp8=True, graphs=False)
    exact = twins.case.run(twins.plain, SMALL)
    assert 1e-4 < distance(twins.case.run(twins.fast, SMALL), exact) < 0.05
    quantized = [name for name, layer in twins.fast.named_modules() if is_quantized(layer)]
    assert quantized and not any("norm_out" in name or "emb" in name for name in quantized)
    assert twins.report.fallbacks == []
    assert torch.equal(twins.case.run(surestep.restore(twins.fast), SMALL), exact)


@pytest.mark.parametrize("name", [name for name in DENOISERS if spec_of(name).inputs.prompt])
def test_8_bit_attention_moves_the_result_a_little_or_says_why_not(name, recwarn):
    twins = Twins(name, attention="8bit")
    apart = distance(twins.case.run(twins.fast, SMALL), twins.case.run(twins.plain, SMALL))
    if name in MASKED:
        assert apart < 1e-5 and any("its attention has a mask" in str(each.message) for each in recwarn)
    else:
        assert 1e-5 < apart < 0.03 and "attention runs in FP8" in str(twins.report)


@pytest.mark.parametrize("name", [name for name in DENOISERS if spec_of(name).step_cache])
def test_the_step_cache_serves_the_steps_between_full_ones(name, device):
    twins, argument = Twins(name, device, step_cache=2), spec_of(name).inputs.timestep
    start = twins.case.inputs(*SMALL)[argument]
    steps = [{argument: start * factor} for factor in (4, 3, 2, 1)]
    with scope.generation():
        cached = [twins.case.run(twins.fast, SMALL, **step) for step in steps]
    apart = [
        distance(ours, twins.case.run(twins.plain, SMALL, **step))
        for ours, step in zip(cached, steps, strict=True)
    ]
    assert max(apart[::2]) < 1e-4 < min(apart[1::2])
    assert (engine_of(twins.fast).stats.cached_calls, twins.report.fallbacks) == (2, [])


@pytest.mark.parametrize("name", FIRST)
def test_a_pickle_is_fast_and_restore_is_exact(name):
    twins = Twins(name, graphs=False)
    expected, original = twins.agree(SMALL), twins.fast
    twins.fast = pickle.loads(pickle.dumps(original))
    twins.agree(SMALL)
    assert (twins.report.fast_calls, twins.report.fallbacks) == (1, [])
    surestep.restore(original)
    assert torch.equal(twins.case.run(original, SMALL), expected)
    assert b"surestep" not in pickle.dumps(original)


@pytest.mark.parametrize("name", ["sd15", "wan", "wan-vae-decode"])
def test_a_report_changes_nothing(name):
    def state(model):
        weights = [(type(weight), weight.untyped_storage().data_ptr()) for weight in model.parameters()]
        return weights, [list(vars(module)) for module in model.modules()]

    twins = Twins(name)
    for _ in range(2):  # Before any call, and after other code has undone the layout.
        twins.fast.state_dict()
        before = state(twins.fast)
        assert twins.report.blocks_fast == twins.report.blocks_total > 0
        assert state(twins.fast) == before
        twins.agree(SMALL)
        assert state(twins.fast) != before


@pytest.fixture
def no_flux_block(monkeypatch):
    """As in a release of diffusers that has renamed it."""
    twins = Twins("flux", strict=False)
    monkeypatch.delattr(
        pkgutil.resolve_name("diffusers.models.transformers.transformer_flux"), "FluxSingleTransformerBlock"
    )
    monkeypatch.delitem(sys.modules, "surestep.models.flux")
    registry.forget_specs()
    yield twins.plain, twins.fast
    registry.forget_specs()


def test_a_missing_class_disables_only_its_family(no_flux_block):
    plain, accelerated = no_flux_block
    models = torch.nn.ModuleDict({"flux": copy.deepcopy(plain), "sd3": CASES["sd3"].build()})
    with pytest.warns(UserWarning, match="flux gets no speed-up, since .*FluxSingleTransformerBlock"):
        surestep.accelerate(models)
    for model in (models["flux"], accelerated):
        assert torch.equal(CASES["flux"].run(model), CASES["flux"].run(plain))
    CASES["sd3"].run(models["sd3"])
    report = surestep.report(models)
    assert (report.fast_calls, report.plain_calls) == (1, 1)
    assert [(block, "FluxSingleTransformerBlock" in why) for _, block, why in report.fallbacks] == [
        ("flux", True)
    ]
