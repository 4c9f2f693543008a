"""An accelerated module stays itself."""

import copy
import gc
import inspect
import pickle
import pkgutil
import weakref
from concurrent.futures import ThreadPoolExecutor

import accelerate
import pytest
import safetensors.torch
import torch
from diffusers.hooks import HookRegistry, ModelHook
from tiny_models import CASES, Twins, noise

import surestep
from surestep.utils.metrics import distance
from surestep.weights.channels_last import ChannelsLastWeight
from surestep.weights.packing import packed


@pytest.fixture
def twins(device):
    """After a first run, which packs and re-lays weights."""
    twins = Twins("sd15", device)
    twins.agree(calls=3)
    attn = twins.fast.mid_block.attentions[0].transformer_blocks[0].attn1
    assert packed([attn.to_q.weight, attn.to_k.weight, attn.to_v.weight]) is not None
    assert type(twins.fast.conv_in.weight) is ChannelsLastWeight
    return twins


def test_forward_keeps_its_signature():
    twins = Twins("video-vae-decode")
    twins.agree()
    for fast, plain in zip(twins.fast.modules(), twins.plain.modules(), strict=True):
        assert type(fast) is type(plain)
        assert inspect.signature(fast.forward) == inspect.signature(plain.forward)


@pytest.mark.parametrize("way", ["safetensors", "accelerate", "diffusers"])
def test_saving_keeps_every_weight(way, twins, tmp_path):
    if way == "safetensors":
        safetensors.torch.save_file(twins.fast.state_dict(), tmp_path / "model.safetensors")
    elif way == "accelerate":
        accelerate.Accelerator().save_model(twins.fast, tmp_path)
    else:
        twins.fast.save_pretrained(tmp_path)
    saved, expected = (
        safetensors.torch.load_file(next(tmp_path.glob("*.safetensors"))),
        twins.plain.state_dict(),
    )
    assert saved.keys() == expected.keys()
    assert all(torch.equal(saved[name], expected[name].cpu()) for name in saved)
    twins.agree(calls=3)


def test_a_weight_with_a_view_of_it_is_not_moved(device):
    twins = Twins("sd15", device)
    views = [twins.plain.state_dict(), twins.fast.state_dict()]
    twins.follow(lambda model: [weight.mul_(1.1) for weight in views[model is twins.fast].values()])


@pytest.mark.parametrize("duplicate", [copy.deepcopy, lambda model: pickle.loads(pickle.dumps(model))])
def test_a_copy_is_accelerated_and_independent(duplicate, twins):
    original, twins.fast = twins.fast, duplicate(twins.fast)
    for weight in original.parameters():
        weight.zero_()
    twins.agree(calls=3)
    assert (twins.report.fast_calls, twins.report.fallbacks) == (3, [])


def test_a_deleted_model_is_freed_without_the_garbage_collector(twins):
    gc.collect()
    gc.disable()
    try:
        watched = [weakref.ref(twins.fast), *map(weakref.ref, twins.fast.parameters())]
        del twins.fast
        assert not any(watcher() is not None for watcher in watched)
    finally:
        gc.enable()


def test_casting_the_model_takes_effect(twins):
    twins.plain.half()
    twins.fast.half()
    twins.tolerance = 1e-2
    assert twins.agree(calls=3).dtype == torch.float16
    assert twins.report.fast_calls == 6


class Doubling(ModelHook, accelerate.hooks.ModelHook):
    def post_forward(self, module, output):
        return (2 * output[0],)


@pytest.mark.parametrize("hooked_first", [True, False])
@pytest.mark.parametrize(
    "hook",
    [
        lambda model: accelerate.hooks.add_hook_to_module(model, Doubling()),
        lambda model: HookRegistry.check_if_exists_or_initialize(model).register_hook(Doubling(), "doubling"),
    ],
    ids=["accelerate", "diffusers"],
)
def test_library_hooks_stay_outside_through_accelerate_and_restore(hook, hooked_first, device):
    case = CASES["ddpm"]
    model = case.build(device)
    expected = 2 * case.run(model)
    for step in (hook, surestep.accelerate) if hooked_first else (surestep.accelerate, hook):
        step(model)
    assert distance(case.run(model), expected) < 1e-5
    assert surestep.report(model).fast_calls == 1
    assert torch.equal(case.run(surestep.restore(model)), expected)


def test_gradients_come_from_the_original_forward(device):
    twins = Twins("ddpm", device)
    twins.agree()
    with torch.enable_grad():
        for model in (twins.plain, twins.fast):
            twins.case.run(model).square().sum().backward()
    assert distance(twins.fast.conv_in.weight.grad, twins.plain.conv_in.weight.grad) < 1e-5
    assert (twins.report.fast_calls, twins.report.plain_calls) == (1, 1)


def test_inference_mode_may_come_and_go(device):
    twins = Twins("sd15", device)
    with torch.inference_mode():
        twins.agree(calls=3)
    twins.follow(lambda model: model.conv_in.weight.mul_(2))
    assert twins.report.plain_calls == 0


def test_calls_repeat_exactly_and_leave_the_random_state_alone(device):
    twins = Twins("svd", device, torch.float16)
    state = torch.get_rng_state()
    first, *later = (twins.case.run(twins.fast) for _ in range(5))
    assert all(torch.equal(first, output) for output in later)
    assert torch.equal(torch.get_rng_state(), state)


def test_threads_may_share_a_model(device):
    twins = Twins("sd15", device)

    def run(model, seed):
        with torch.no_grad():
            return twins.case.run(model, sample=noise(2, 4, 8, 12, seed=seed))

    with ThreadPoolExecutor(4) as pool:
        outputs = list(pool.map(lambda seed: run(twins.fast, seed), range(12)))
    assert all(distance(output, run(twins.plain, seed)) < 1e-5 for seed, output in enumerate(outputs))
    assert twins.report.fast_calls == 12


OPTIONS = {"ignored": ("a",), "graphs": "auto", "strict": True}


@pytest.mark.parametrize(
    ("path", "version", "arguments"),
    [
        ("surestep.runtime.dispatch:BlockForward", 1, ()),
        ("surestep.runtime.attachment:ModelForward", 1, (OPTIONS,)),
        ("surestep.runtime.attachment:ModelForward", 2, (OPTIONS | {"capturable": (object,)},)),
        ("surestep.runtime.attachment:ModelForward", 3, (OPTIONS | {"capturable": (), "step_cache": 3},)),
        ("surestep.runtime.attachment:ModelForward", 4, (OPTIONS | {"fp8": True},)),
        ("surestep.runtime.attachment:GuardedMethod", 4, ("_decode",)),
    ],
)
def test_what_pickles_of_each_format_hold_can_still_be_built(path, version, arguments):
    layer = torch.nn.Identity()
    forward = pkgutil.resolve_name(path)(layer, version, *arguments)
    defaults = {"capturable": (), "step_cache": None, "quantize": None}
    defaults |= {"full_steps": None, "tuned_steps": (None, 0), "attention": "exact"}
    renamed = (
        OPTIONS | {"quantize": "fp8"} if value == OPTIONS | {"fp8": True} else value for value in arguments
    )
    completed = (defaults | value if isinstance(value, dict) else value for value in renamed)
    assert forward.__reduce__()[1] == (layer, 5, *completed)


def test_the_first_format_of_a_low_memory_patch_gets_no_limit_on_vram():
    layer, arguments = torch.nn.Identity(), (torch.nn.Identity, "decoder.forward")
    forward = pkgutil.resolve_name("surestep.sliced.patches:SlicedMethod")(layer, 1, *arguments)
    *stored, offloading = forward.__reduce__()[1]
    assert stored == [layer, 5, *arguments] and offloading.__reduce__()[1] == (None,)


def test_torch_compile_traces_the_original_forward():
    encoder, image = surestep.accelerate(CASES["vae-encode"].build().encoder, strict=True), noise(1, 3, 4, 4)
    expected = encoder(image)
    assert distance(torch.compile(encoder, backend="eager")(image), expected) < 1e-5
    assert surestep.report(encoder).fast_calls == 1
