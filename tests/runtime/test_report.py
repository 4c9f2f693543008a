"""The report says what really ran, and `accelerate` says at once when it will not help."""

import functools
import warnings
from unittest import mock

import diffusers
import pytest
import tiny_pipelines
import torch
from diffusers.models.attention_processor import AttnProcessor
from tiny_generations import latents_of
from tiny_models import CASES, Twins, noise, seeded

import surestep
from surestep.utils.metrics import distance


def doubled(model, *args, **kwargs):
    return (2 * type(model).forward(model, *args, **kwargs)[0],)


def replace_forward(model):
    model.forward = doubled.__get__(model)


@pytest.mark.parametrize("name", ["flux", "sd15"])
def test_a_forward_that_is_replaced_afterwards_is_reported_and_can_be_accelerated(name, device):
    twins = Twins(name, device)
    twins.follow(replace_forward)
    assert (twins.report.fast_calls, twins.report.blocks_fast) == (3, 0)
    assert "has had its forward replaced" in str(twins.report)
    surestep.accelerate(twins.fast, strict=True)
    twins.agree(calls=3)
    assert (twins.report.fast_calls, twins.report.blocks_fast) == (6, twins.report.blocks_total)
    assert surestep.restore(twins.fast).forward.__func__ is doubled


def test_a_vaes_method_that_is_replaced_afterwards_is_reported():
    vae = surestep.accelerate(CASES["wan-vae-decode"].build())
    vae._decode = type(vae)._decode.__get__(vae)
    assert "has had its _decode replaced" in str(surestep.report(vae))


@pytest.mark.parametrize("is_accelerated_again", [False, True])
def test_a_wrapper_that_calls_us_costs_nothing(is_accelerated_again, device):
    twins = Twins("flux", device)
    twins.fast.forward = functools.partial(lambda own, **kwargs: own(**kwargs), twins.fast.forward)
    if is_accelerated_again:
        surestep.accelerate(twins.fast)
    twins.agree(calls=4)
    report = twins.report
    assert (report.fast_calls, report.blocks_fast, report.graphs_captured) == (4, 4, device.type == "cuda")


class SkippingBlocks(torch.nn.Module):
    def __init__(self, blocks):
        super().__init__()
        self.blocks = blocks

    def forward(self, **kwargs):
        return self.blocks[0](**kwargs)


def enable_cache(model, replaces_forward):
    """What cache-dit does to a model: it swaps the blocks for the length of each call."""
    if replaces_forward:
        replace_forward(model)
    own, blocks = model.forward, torch.nn.ModuleList([SkippingBlocks(model.transformer_blocks)])

    def forward(model, *args, **kwargs):
        with mock.patch.object(model, "transformer_blocks", blocks):
            return own(*args, **kwargs)

    model.forward, model._original_forward, model._is_cached = functools.partial(forward, model), own, True


def disable_cache(model):
    model.forward = model._original_forward.__get__(model)
    del model._original_forward, model._is_cached


@pytest.mark.parametrize(("is_first", "replaces_forward"), [(True, True), (True, False), (False, False)])
def test_cache_dit_can_come_and_go_before_or_after_us(is_first, replaces_forward, device):
    twins = Twins("flux", device, strict=False)
    exact = twins.agree()
    if is_first:
        surestep.restore(twins.fast)
    for model in (twins.plain, twins.fast):
        enable_cache(model, replaces_forward)
    if is_first:
        surestep.accelerate(twins.fast)
    assert distance(twins.agree(calls=3), exact) > 1e-2
    twins.follow(disable_cache)
    assert (twins.report.fast_calls, twins.report.plain_calls) == (9 + (not is_first), 0)
    assert twins.report.blocks_fast == 4 and twins.report.graphs_captured >= (
        device.type == "cuda" and not replaces_forward
    )


@pytest.mark.parametrize("is_first", [True, False])
def test_the_real_cache_dit(is_first):
    cache_dit = pytest.importorskip("cache_dit")
    config = cache_dit.DBCacheConfig(Fn_compute_blocks=1, max_warmup_steps=1, residual_diff_threshold=0.9)
    pipe = tiny_pipelines.flux()
    exact = latents_of(pipe)
    if is_first:
        cache_dit.enable_cache(pipe, cache_config=config)
        expected = latents_of(pipe)
        surestep.accelerate(pipe)
    else:
        cache_dit.enable_cache(plain := tiny_pipelines.flux(), cache_config=config)
        expected = latents_of(plain)
        cache_dit.disable_cache(plain)
        cache_dit.enable_cache(surestep.accelerate(pipe), cache_config=config)
        assert "accelerate it again" in str(surestep.report(pipe))  # It replaces FLUX's forward.
        surestep.accelerate(pipe)
    assert distance(latents_of(pipe), expected) < 1e-5 < 1e-4 < distance(expected, exact)
    cache_dit.disable_cache(pipe)
    assert distance(latents_of(pipe), exact) < 1e-5
    assert surestep.report(pipe).parts["transformer"].fast_calls == 10


class Packed(torch.nn.Parameter):
    """As GGUF's weights are."""


def quantize_by_hand(model):
    for layer in model.modules():
        if isinstance(layer, torch.nn.Linear):
            layer.weight = Packed(layer.weight.data)
    return model


def test_blocks_whose_layers_all_fall_back_are_not_fast(device):
    model = quantize_by_hand(CASES["flux"].build(device))
    expected = CASES["flux"].run(model)
    with pytest.warns(UserWarning, match="gets no speed-up.* has quantized or wrapped weights"):
        surestep.accelerate(model)
    assert distance(CASES["flux"].run(model), expected) < 1e-5
    report = surestep.report(model)
    assert (report.blocks_fast, report.blocks_total, report.fast_calls, report.plain_calls) == (0, 4, 0, 1)


def test_a_call_with_no_compiled_block_is_not_fast():
    model = without_rewrites()
    with pytest.warns(UserWarning, match="gets no speed-up.* has quantized or wrapped weights"):
        surestep.accelerate(quantize_by_hand(model))
    model(
        noise(1, 4, 64), noise(1, 3, 8), torch.ones(1), img_ids=torch.zeros(4, 3), txt_ids=torch.zeros(3, 3)
    )
    report = surestep.report(model)
    assert (report.blocks_fast, report.fast_calls, report.plain_calls) == (0, 0, 1)


def test_no_block_is_fast_in_a_call_that_takes_diffusers_code():
    twins = Twins("flux")
    with torch.enable_grad():
        twins.agree()
    assert twins.report.blocks_fast == 0
    twins.agree()
    assert twins.report.blocks_fast == 4


def without_rewrites():
    layers = {"num_layers": 1, "num_single_layers": 0, "joint_attention_dim": 8}
    return seeded(diffusers.OvisImageTransformer2DModel, **layers, num_attention_heads=1)


@pytest.mark.parametrize(
    ("change", "options", "saying"),
    [
        (lambda pipe: setattr(pipe, "transformer", torch.nn.Linear(2, 2)), {}, "transformer .* is a Linear"),
        (lambda pipe: setattr(pipe, "transformer", torch.compile(pipe.transformer)), {}, "torch.compile has"),
        (lambda pipe: pipe.enable_sequential_cpu_offload(device="cpu"), {}, "no speed-up.* offloading"),
        (
            lambda pipe: quantize_by_hand(pipe.transformer),
            {"fp8": True},
            "no speed-up.*fp8.* quantized already",
        ),
        (
            lambda pipe: pipe.transformer.enable_group_offload(torch.device("cpu"), num_blocks_per_group=1),
            {"fp8": True},
            'quantize="fp8" has no effect.* offloaded',
        ),
        (
            lambda pipe: pipe.transformer.enable_cache(diffusers.FirstBlockCacheConfig()),
            {"step_cache": 2},
            "step_cache has no effect: transformer has one of diffusers' caches",
        ),
        (lambda pipe: replace_forward(pipe.transformer), {"step_cache": 2}, "step_cache.* replaced forward"),
        (lambda pipe: None, {"capturable": AttnProcessor}, "capturable has no effect.* AttnProcessor"),
    ],
)
def test_accelerate_warns_once_with_the_real_cause(change, options, saying):
    change(pipe := tiny_pipelines.flux())
    with pytest.warns(UserWarning, match=saying) as caught:
        surestep.accelerate(pipe, **options)
    assert len(caught) == 1 and caught[0].filename == __file__


def test_graphs_that_cannot_be_had_are_named():
    with pytest.warns(UserWarning, match="graphs=True has no effect"):
        surestep.accelerate(CASES["wan-vae-decode"].build(), graphs=True)


@pytest.mark.parametrize("build", [tiny_pipelines.sd, tiny_pipelines.wan])
@pytest.mark.parametrize(
    "options", [{"fp8": True, "step_cache": 2, "graphs": True}, {"ignore": "vae"}], ids=str
)
def test_accelerate_is_quiet_when_all_is_well(build, options):
    pipe = build()
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        surestep.accelerate(pipe, **options)
    assert [str(warning.message) for warning in caught if "surestep" in str(warning.message)] == []
